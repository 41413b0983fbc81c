"""Apex's extension for index_mul_2d. Both prefixes take every float dtype."""

from fused_index_mul_2d import _passes

float_forward = half_forward = _passes.forward_into
float_backward = half_backward = _passes.backward_into
float_backward_backward = half_backward_backward = _passes.double_backward_into
