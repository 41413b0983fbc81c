"""The O1 rules for `torch.Tensor`. Edit the lists in place before `amp.initialize`."""

from apogee.amp._casts.table import TENSOR_METHODS as _overrides

MODULE = _overrides.owner
FP16_FUNCS = _overrides.to_half
FP32_FUNCS = _overrides.to_float
CASTS = _overrides.promote
SEQUENCE_CASTS = _overrides.promote_sequence
