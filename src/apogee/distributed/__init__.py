"""Training on many devices, on `torch.distributed`."""

from apogee.distributed._groups import create_syncbn_process_group
from apogee.distributed._zero import DistributedFusedAdam
from apogee.distributed.ddp import DistributedDataParallel
from apogee.nn.sync_batch_norm import SyncBatchNorm, convert_syncbn_model

__all__ = [
    "DistributedDataParallel",
    "DistributedFusedAdam",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
]
