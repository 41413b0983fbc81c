from apogee.ops.sync_batch_norm import sync_batch_norm


class SyncBatchnormFunction:
    apply = staticmethod(sync_batch_norm)
