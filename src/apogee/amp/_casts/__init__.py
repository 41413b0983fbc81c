"""The casts of O1: one reversible layer of wrappers round torch's functions."""

from apogee.amp._casts.layer import (
    install,
    register_float_function,
    register_half_function,
    register_promote_function,
    uninstall,
)
from apogee.amp._casts.rules import float_function, half_function, promote_function
from apogee.amp._casts.suspension import disable_casts, is_active

__all__ = [
    "disable_casts",
    "float_function",
    "half_function",
    "install",
    "is_active",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "uninstall",
]
