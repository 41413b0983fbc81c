"""Automatic mixed precision with Apex's interface. `docs/amp.md` describes it."""

from apogee.amp._casts import (
    disable_casts,
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from apogee.amp._checkpoint import load_state_dict, state_dict
from apogee.amp._initialize import deinitialize, initialize
from apogee.amp._optimizer import master_params
from apogee.amp._scale_loss import scale_loss

__all__ = [
    "deinitialize",
    "disable_casts",
    "float_function",
    "half_function",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]
