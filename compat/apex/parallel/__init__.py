import torch

from apex.parallel import LARC, distributed, optimized_sync_batchnorm, optimized_sync_batchnorm_kernel
from apex.parallel.distributed import Reducer
from apogee.distributed import DistributedDataParallel, SyncBatchNorm, convert_syncbn_model, create_syncbn_process_group

if torch.distributed.is_available():
    from torch.distributed import ReduceOp
