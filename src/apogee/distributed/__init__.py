"""Training on many devices, on `torch.distributed`."""

from apogee.distributed._groups import create_syncbn_process_group
from apogee.distributed._zero import DistributedFusedAdam
from apogee.distributed.ddp import DistributedDataParallel
from apogee.distributed.flat import flat_dist_call
from apogee.distributed.reducer import Reducer
from apogee.nn.sync_batch_norm import SyncBatchNorm, convert_syncbn_model

__all__ = [
    "DistributedDataParallel",
    "DistributedFusedAdam",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
    "flat_dist_call",
]
