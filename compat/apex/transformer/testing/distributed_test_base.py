from apex.distributed_testing.distributed_test_base import (
    HAS_TORCH_UCC_COMPAT_NVIDIA_DRIVER,
    HAS_UCC,
    DistributedTestBase,
    NcclDistributedTestBase,
    UccDistributedTestBase,
)
