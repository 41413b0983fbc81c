"""Every private torch function that this package uses, each with a public stand-in."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch
from torch import Tensor
from torch.autograd import forward_ad

from apogee._runtime.versions import TORCH, is_transforming

# Each is None where this torch lacks it.
_det_with_lu = getattr(torch, "_linalg_det" if TORCH >= (1, 13) else "_det_lu_based_helper", None)
_set_forward_mode = getattr(forward_ad, "_set_fwd_grad_enabled", None)
_is_legacy_batched = getattr(getattr(torch._C, "_functorch", None), "is_legacy_batchedtensor", None)
_sees_func = TORCH < (2, 0) or hasattr(torch._C, "_are_functorch_transforms_active")
_is_transforming = is_transforming if _sees_func and hasattr(forward_ad, "_current_level") else None


def factor_transpose(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The determinant, and the factors and pivots of the transpose that it was computed from."""
    # Torch may transpose a row-major input before it factors it. It takes a column-major one as it is.
    transposed = matrix.contiguous().transpose(-2, -1)
    if _det_with_lu is not None:
        return _det_with_lu(transposed)
    if TORCH >= (1, 13):
        lu, pivots, _ = torch.linalg.lu_factor_ex(transposed)
    else:
        lu, pivots, _ = torch.lu(transposed, get_infos=True)
    swaps = (pivots != torch.arange(1, lu.shape[-1] + 1, device=lu.device)).sum(-1)
    return lu.diagonal(0, -2, -1).prod(-1) * (1 - 2 * (swaps % 2)), lu, pivots


def may_be_transformed() -> bool:
    """False only if neither forward-mode AD nor a transform of torch.func is under way."""
    return _is_transforming is None or _is_transforming()


@contextlib.contextmanager
def forward_mode() -> Iterator[None]:
    """Turn forward-mode AD on inside a `jvp`. Without it, an outer `jvp` silently sees a constant."""
    if _set_forward_mode is not None:
        with _set_forward_mode(True):
            yield
    else:
        recording = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(recording):  # the first turns both modes on
            yield


def is_vectorized(tensor: Tensor) -> bool:
    """Whether `tensor` has the hidden batch dimension of autograd's `vectorize=True` or `is_grads_batched=True`."""
    if _is_legacy_batched is not None:
        return _is_legacy_batched(tensor)
    if _is_func_wrapper(tensor):
        return False  # those have no memory either
    try:
        tensor.data_ptr()
    except RuntimeError:  # it has no memory of its own
        return True
    return False


def _is_func_wrapper(tensor: Tensor) -> bool:
    if TORCH >= (2, 7):
        return torch.func.debug_unwrap(tensor) is not tensor
    return TORCH >= (2, 0) and torch._C._functorch.is_functorch_wrapped_tensor(tensor)
