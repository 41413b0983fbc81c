from apogee.distributed import DistributedDataParallel, Reducer
from apogee.distributed.flat import (
    apply_flat_dist_call,
    extract_tensors,
    flat_dist_call,
    flatten,
    split_by_type,
    split_half_float_double,
    unflatten,
)


def import_flatten_impl() -> None:
    """Apex looks for its extension here. `flatten` needs none."""
