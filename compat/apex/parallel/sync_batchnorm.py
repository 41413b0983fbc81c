from apogee.distributed import SyncBatchNorm
