"""Apex's extension for index_mul_2d. Both prefixes take every float dtype."""

from apogee.ops import index_mul as _ops

float_forward = half_forward = _ops.forward_into
float_backward = half_backward = _ops.backward_into
float_backward_backward = half_backward_backward = _ops.double_backward_into
