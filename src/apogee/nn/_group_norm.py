"""GroupNorm with an optional SiLU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from apogee._ops.group_norm import is_silu, normalize
from apogee._ops.group_norm.reference import by_operator


class GroupNorm(nn.Module):
    """`torch.nn.GroupNorm` with an optional SiLU. `functional.group_norm` gives the formula, layouts and dtypes.

    Unlike Apex's, it takes any number of channels and groups, and its variance stays accurate beside a large mean.

    Args:
        eps: None stands for float32's machine epsilon, or float64's for a float64 input.
        affine: whether each channel has a weight and a bias. They start at one and at zero.
        act: "silu", its other name "swish", or None. Any other raises `ValueError`, where Apex ignores it.
        bias: False leaves out the bias.

    Example:
        >>> GroupNorm(1, 2, act="silu")(torch.tensor([[[1.0], [3.0]]])).detach().flatten()
        tensor([-0.2689,  0.7311])
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float | None = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        act: str | None = None,
        *,
        bias: bool = True,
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
        for name, present in (("weight", affine), ("bias", affine and bias)):
            parameter = nn.Parameter(torch.empty(num_channels, device=device, dtype=dtype)) if present else None
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            silu = False
            if self.act is not None:  # as a statement, which TorchScript decides while it compiles
                silu = self.act != ""
            if self.eps is None:
                eps = 2.0**-52 if input.dtype == torch.float64 else 2.0**-23
            else:
                eps = float(self.eps)
            return by_operator(input, self.weight, self.bias, self.num_groups, eps, silu)
        else:  # TorchScript skips only an explicit branch
            return normalize(input, self.num_groups, self.weight, self.bias, self.eps, is_silu(self.act))

    def extra_repr(self) -> str:
        text = f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"
        text = f"{text}, bias=False" if self.affine and self.bias is None else text
        return f"{text}, act={self.act}" if self.act else text
