"""The O1 rules for `torch.nn.functional`. Edit the lists in place before `amp.initialize`."""

from apogee.amp._casts.table import FUNCTIONAL as _overrides

MODULE = _overrides.owner
FP16_FUNCS = _overrides.to_half
FP32_FUNCS = _overrides.to_float
BANNED_FUNCS = _overrides.banned
