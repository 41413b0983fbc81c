"""Makes Triton's interpreter behave as a GPU does, and run faster."""

import inspect

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def round_bfloat16_to_nearest():
    """The interpreter truncates on the way to bfloat16, and gets its subnormals wrong on the way back."""
    builder = interpreter.InterpreterBuilder
    stock_cast = builder.cast_impl

    def cast(self, source, target):
        if target.scalar == tl.bfloat16 and source.dtype.scalar in (tl.float32, tl.float64):
            bits = torch.from_numpy(source.data.copy()).bfloat16().view(torch.int16).numpy()
            return interpreter.TensorHandle(bits.view(np.uint16), tl.bfloat16)
        if source.dtype.scalar == tl.bfloat16 and target.scalar == tl.float32:
            return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return stock_cast(self, source, target)

    builder.cast_impl = cast
    np.seterr(all="ignore")  # a GPU makes inf and NaN in silence


def keep_masks_boolean():
    """The interpreter broadcasts a scalar comparison in its operands' dtype, and Triton 3.9 refuses that as a mask."""
    builder = interpreter.InterpreterBuilder
    stock_splat = builder.create_splat

    def splat(self, result_type, scalar):
        if scalar.data.dtype == np.bool_:
            scalar = interpreter.TensorHandle(scalar.data, tl.int1)
        return stock_splat(self, result_type, scalar)

    if "shape" not in inspect.signature(stock_splat).parameters:  # before Triton 3.4 it has other parameters
        builder.create_splat = splat


def patch_the_language_once_a_launch():
    """The interpreter patches triton.language again at each call of a device function, which is most of its time."""
    stock_launch, stock_patch = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched = set()

    def launch(self, *args, **kwargs):
        patched.clear()
        return stock_launch(self, *args, **kwargs)

    def patch(function):
        if function.__module__ in patched:
            return None  # only a launch's first call uses the result
        patched.add(function.__module__)
        return stock_patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch, patch
