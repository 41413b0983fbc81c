"""Apex's GroupNorm. It has a function for each of its kernels; here they are all the same op."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from apex import _function
from apex.contrib.group_norm import _explicit
from apogee import nn as _nn
from apogee._ops import group_norm as _op
from apogee._runtime import versions as _versions
from apogee._runtime.tensors import HALVES as _HALVES

_V2_CHANNELS_BY_AREA = {
    64: (1280, 2560),
    256: (640, 1280, 1920, 2560),
    1024: (320, 640, 960, 1280, 1920),
    4096: (320, 640, 960),
}


def get_cc_and_sm_count(device_index: int) -> tuple[tuple[int, int], int]:
    """A GPU's compute capability, and its number of multiprocessors."""
    properties = torch.cuda.get_device_properties(device_index)
    return (properties.major, properties.minor), properties.multi_processor_count


class GroupNorm(_nn.GroupNorm):
    """With what Apex's kernels take. Clients read these tables and predicates; they steer nothing here."""

    __jit_unused_properties__ = ("sm",)

    SUPPORTED_GROUPS = frozenset({16, 32})
    SUPPORTED_CHANNELS = frozenset({
        128, 256, 320, 384, 448, 512, 640, 768, 896, 960, 1024, 1280,
        1344, 1536, 1792, 1920, 2048, 2240, 2560, 2688, 3072, 3136, 3584, 4096,
    })  # fmt: skip
    SUPPORTED_DTYPES = frozenset(itertools.product((*_HALVES, torch.float32), repeat=2))
    GN_V2_SUPPORTED_CHANNELS = frozenset((area, c) for area, channels in _V2_CHANNELS_BY_AREA.items() for c in channels)
    GN_V2_SUPPORTED_DTYPES = frozenset(zip(_HALVES, _HALVES))
    GN_V2_SUPPORTED_GROUPS_SWISH = frozenset({(16, True), (32, False)})
    GN_V2_SUPPORTED_LOWER_BOUND_SM_COUNT = {(10, 0): 148}  # noqa: RUF012 (old TorchScript fails on an annotation)

    def _check_legality(self, input: Tensor) -> bool:
        return (
            input.is_contiguous(memory_format=torch.channels_last)
            and self.weight is not None
            and self.num_groups in self.SUPPORTED_GROUPS
            and self.num_channels in self.SUPPORTED_CHANNELS
            and (input.dtype, self.weight.dtype) in self.SUPPORTED_DTYPES
        )

    def _check_v2_legality(self, input: Tensor) -> bool:
        if not input.is_cuda or self.weight is None:
            return False
        capability, multiprocessors = get_cc_and_sm_count(input.device.index)
        return (
            (input.shape[2:].numel(), self.num_channels) in self.GN_V2_SUPPORTED_CHANNELS
            and (input.dtype, self.weight.dtype) in self.GN_V2_SUPPORTED_DTYPES
            and (self.num_groups, _op.is_silu(self.act)) in self.GN_V2_SUPPORTED_GROUPS_SWISH
            and multiprocessors >= self.GN_V2_SUPPORTED_LOWER_BOUND_SM_COUNT.get(capability, float("inf"))
        )

    @property
    def sm(self) -> int:
        """The current GPU's generation, such as 90; 0 without a GPU."""
        major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
        return 10 * major + minor


def _checked_silu(x: Tensor, G: int, weight: Tensor, bias: Tensor, act: str | None, passes: int = 1) -> bool:
    """Whether `act` is SiLU. Apex's functions answer bad arguments with an AssertionError."""
    try:
        _op.check(x, weight, bias, G)
        silu = _op.is_silu(act)
    except (RuntimeError, ValueError) as error:
        raise AssertionError(str(error)) from None
    if passes not in (1, 2):
        raise AssertionError(f"passes is {passes}; it must be 1 or 2.")
    return silu


def cuda_group_norm_nhwc(
    x: Tensor, G: int, weight: Tensor, bias: Tensor, eps: float, act: str | None = None, algo: Any = None
) -> Tensor:
    return _op.normalize(x, G, weight, bias, eps, _checked_silu(x, G, weight, bias, act))


cuda_group_norm_nhwc_one_pass = cuda_group_norm_nhwc_two_pass = cuda_group_norm_v2_nhwc = cuda_group_norm_nhwc


def torch_group_norm(x: Tensor, g: int, w: Tensor | None, b: Tensor | None, eps: float, act: str | None = "") -> Tensor:
    """Torch's own operators, evaluated in the weight's dtype."""
    y = torch.group_norm(x if w is None else x.to(w.dtype), g, w, b, eps)
    return (torch.nn.functional.silu(y) if _op.is_silu(act) else y).to(x.dtype)


def group_norm_nhwc_fprop(
    x: Tensor,
    G: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    act: str | None = None,
    passes: int = 1,
    use_group_norm_v2: bool = False,
) -> tuple[Tensor, Tensor]:
    """The differentiable result, and the statistics that `group_norm_nhwc_bprop` takes."""
    return _explicit.forward(x, G, weight, bias, eps, _checked_silu(x, G, weight, bias, act, passes))


def group_norm_nhwc_bprop(
    grad_output: Tensor,
    sums: Tensor,
    x: Tensor,
    G: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    act: str | None = None,
    passes: int = 1,
    use_group_norm_v2: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `x`, `weight` and `bias`."""
    silu = _checked_silu(x, G, weight, bias, act, passes)
    return _explicit.backward(grad_output, sums, x, G, weight, bias, silu)


if _versions.HAS_CUSTOM_OPS:
    _ARGUMENTS = (
        "Tensor x, int G, Tensor weight, Tensor bias, float eps, str? act=None, int passes=1, "
        "bool use_group_norm_v2=False"
    )
    _library = torch.library.Library("apex", "FRAGMENT")
    _library.define(f"group_norm_nhwc_fprop({_ARGUMENTS}) -> (Tensor, Tensor)")
    _library.define(f"group_norm_nhwc_bprop(Tensor grad_output, Tensor sums, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
    _library.impl("group_norm_nhwc_fprop", group_norm_nhwc_fprop, "CompositeImplicitAutograd")
    _library.impl("group_norm_nhwc_bprop", group_norm_nhwc_bprop, "CompositeImplicitAutograd")


class GroupNormNHWC(_function.ApexFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, G: int, weight: Tensor, bias: Tensor, eps: float, act: str | None = "", algo: Any = None
    ) -> Tensor:
        return _op.norm.record(ctx, x, weight, bias, int(G), float(eps), _checked_silu(x, G, weight, bias, act))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        dx, dweight, dbias = ctx.op.gradients(ctx, grads)
        return _function.padded(ctx, dx, None, dweight, dbias)


class GroupNormOnePass(GroupNormNHWC):
    pass


class GroupNormTwoPass(GroupNormNHWC):
    pass
