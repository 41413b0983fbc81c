"""GroupNorm with an optional SiLU."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from apogee._runtime.tensors import HALVES
from apogee.ops.group_norm import group_norm, is_silu
from apogee.portable.group_norm import composite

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


class _ApexLimits:
    """What Apex's kernels take. Clients read these tables and predicates; they steer nothing here."""

    SUPPORTED_GROUPS = frozenset({16, 32})
    SUPPORTED_CHANNELS = frozenset({
        128, 256, 320, 384, 448, 512, 640, 768, 896, 960, 1024, 1280,
        1344, 1536, 1792, 1920, 2048, 2240, 2560, 2688, 3072, 3136, 3584, 4096,
    })  # fmt: skip
    SUPPORTED_DTYPES = frozenset(itertools.product((*HALVES, torch.float32), repeat=2))
    GN_V2_SUPPORTED_CHANNELS = frozenset((area, c) for area, channels in _V2_CHANNELS_BY_AREA.items() for c in channels)
    GN_V2_SUPPORTED_DTYPES = frozenset(zip(HALVES, HALVES))
    GN_V2_SUPPORTED_GROUPS_SWISH = frozenset({(16, True), (32, False)})
    GN_V2_SUPPORTED_LOWER_BOUND_SM_COUNT = {(10, 0): 148}  # noqa: RUF012 (old TorchScript fails on an annotation)

    def _check_legality(self: Any, input: Tensor) -> bool:
        return (
            input.is_contiguous(memory_format=torch.channels_last)
            and self.affine
            and self.num_groups in self.SUPPORTED_GROUPS
            and self.num_channels in self.SUPPORTED_CHANNELS
            and (input.dtype, self.weight.dtype) in self.SUPPORTED_DTYPES
        )

    def _check_v2_legality(self: Any, input: Tensor) -> bool:
        if not (input.is_cuda and self.affine):
            return False
        capability, multiprocessors = get_cc_and_sm_count(input.device.index)
        return (
            (input.shape[2:].numel(), self.num_channels) in self.GN_V2_SUPPORTED_CHANNELS
            and (input.dtype, self.weight.dtype) in self.GN_V2_SUPPORTED_DTYPES
            and (self.num_groups, is_silu(self.act)) in self.GN_V2_SUPPORTED_GROUPS_SWISH
            and multiprocessors >= self.GN_V2_SUPPORTED_LOWER_BOUND_SM_COUNT.get(capability, float("inf"))
        )

    @property
    def sm(self) -> int:
        """The current GPU's generation, such as 90; 0 without a GPU."""
        major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
        return 10 * major + minor


class GroupNorm(_ApexLimits, nn.Module):
    """`torch.nn.GroupNorm`, followed by SiLU if `act` is "silu" or "swish". Fastest on channels-last input."""

    __jit_unused_properties__ = ("sm",)

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        act: str | None = None,
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups != 0:
            raise ValueError(f"num_channels ({num_channels}) must be divisible by num_groups ({num_groups}).")
        is_silu(act)
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps
        self.affine = affine
        self.act = act and act.lower()
        self.weight: Tensor | None
        self.bias: Tensor | None
        for name in ("weight", "bias"):
            parameter = nn.Parameter(torch.empty(num_channels, device=device, dtype=dtype)) if affine else None
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            silu = self.act is not None and self.act != ""
            return composite(input, self.weight, self.bias, self.num_groups, float(self.eps), silu)
        else:  # TorchScript skips only an explicit branch
            return group_norm(input, self.num_groups, self.weight, self.bias, self.eps, is_silu(self.act))

    def extra_repr(self) -> str:
        text = f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"
        return f"{text}, act={self.act}" if self.act else text
