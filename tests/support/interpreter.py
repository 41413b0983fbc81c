"""Makes Triton's interpreter round as a GPU does."""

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
