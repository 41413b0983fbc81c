from apogee.ops.sync_batch_norm import normalize_with_statistics


class SyncBatchnormFunction:
    apply = staticmethod(normalize_with_statistics)
