import torch
import torch.distributed as dist

from apex.transformer import parallel_state
from apex.transformer._device import current_device
from apex.transformer.pipeline_parallel.utils import _reconfigure_microbatch_calculator
from support.compare import F64, assert_rounded, exact


def start(*sizes, **options):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(*sizes, **options)


def start_two_shards():
    """Two tensor groups, so that a collective on the wrong ranks shows. Alone, one shard. Returns (rank, size)."""
    start(2)
    return dist.get_rank() % 2, min(dist.get_world_size(), 2)


def use_microbatches(count, size):
    replicas = parallel_state.get_data_parallel_world_size()
    _reconfigure_microbatch_calculator(0, None, count * size * replicas, size, replicas)


def drawn(seed, *shape, dtype=F64):
    """The same on every rank."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=F64).to(current_device(), dtype)


def drawn_in_group(seed, *shape, **options):
    """The same within a tensor group."""
    return drawn(seed + 1000 * parallel_state.get_data_parallel_rank(), *shape, **options)


def assert_close(got, want, operations=64):
    assert_rounded(got.detach(), exact(want), operations=operations)
