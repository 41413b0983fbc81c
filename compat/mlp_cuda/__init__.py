"""Apex's extension for the MLP."""

from apogee.ops import mlp as _mlp

forward = _mlp.explicit_forward
backward = _mlp.explicit_backward
