"""ResNet's bottleneck block with frozen batch norms, as Mask R-CNN has it."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from apogee._runtime.tensors import compute_dtype


class FrozenBatchNorm2d(nn.Module):
    """x * scale + shift, from fixed statistics. It adds no eps to the variance."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, n: int) -> None:
        super().__init__()
        for name, value in (("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)):
            self.register_buffer(name, torch.full((n,), value))

    def _scale_and_shift(self) -> tuple[Tensor, Tensor]:
        scale = self.weight * self.running_var.to(compute_dtype([self.running_var.dtype])).rsqrt()
        return scale, torch.addcmul(self.bias.to(scale.dtype), self.running_mean.to(scale.dtype), scale, value=-1)

    def get_scale_bias(self, nhwc: bool = False) -> tuple[Tensor, Tensor]:
        shape = (1, 1, 1, -1) if nhwc else (1, -1, 1, 1)
        scale, shift = self._scale_and_shift()
        return scale.to(self.weight.dtype).view(shape), shift.to(self.weight.dtype).view(shape)

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = self.get_scale_bias()
        return x * scale + shift


def _is_plain(module: nn.Module, kind: type) -> bool:
    """Whether nobody would miss the call of this module."""
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks)
    return type(module) is kind and not any(hooks) and "forward" not in vars(module)


class Bottleneck(nn.Module):
    """relu(bn3(conv3(relu(bn2(conv2(relu(bn1(conv1(x)))))))) + (downsample(x) or x)), with the stride in `conv1`.

    Each norm is folded into its convolution's weight and bias, whatever `use_cudnn` is.

    Args:
        explicit_nhwc: the input and the result have the shape [N, H, W, C], and the weights [K, R, S, C].
    """

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm_func: None = None,
        use_cudnn: bool = False,
        explicit_nhwc: bool = False,
    ) -> None:
        super().__init__()
        if groups != 1 or dilation != 1 or norm_func is not None:
            raise RuntimeError("Bottleneck takes only groups=1, dilation=1 and norm_func=None.")
        self.downsample: nn.Sequential | None = None
        if stride != 1 or in_channels != out_channels:
            shortcut = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, FrozenBatchNorm2d(out_channels))
        self.conv1 = nn.Conv2d(in_channels, bottleneck_channels, 1, stride, bias=False)
        self.conv2 = nn.Conv2d(bottleneck_channels, bottleneck_channels, 3, padding=1, bias=False)
        self.conv3 = nn.Conv2d(bottleneck_channels, out_channels, 1, bias=False)
        self.relu = nn.ReLU(inplace=True)
        self.bn1, self.bn2, self.bn3 = map(FrozenBatchNorm2d, (bottleneck_channels, bottleneck_channels, out_channels))
        self.stride, self.use_cudnn, self.explicit_nhwc = stride, use_cudnn, explicit_nhwc
        self.w_scale: list[Tensor] | None = None
        self.w_bias: list[Tensor] | None = None
        for weight in self.w_conv:
            nn.init.kaiming_uniform_(weight, a=1)
            if explicit_nhwc:
                weight.data = weight.data.permute(0, 2, 3, 1).contiguous()

    def _stages(self) -> list[tuple[Any, Any]]:
        shortcut = [] if self.downsample is None else [(self.downsample[0], self.downsample[1])]
        return [(self.conv1, self.bn1), (self.conv2, self.bn2), (self.conv3, self.bn3), *shortcut]

    @property
    def w_conv(self) -> list[Tensor]:
        return [conv.weight for conv, _ in self._stages()]

    def get_scale_bias_callable(self) -> Callable[[], None]:
        """Fill `w_scale` and `w_bias`, and return what refills them in place. With `use_cudnn`, forward reads them."""
        pairs = [norm.get_scale_bias(self.explicit_nhwc) for _, norm in self._stages()]
        self.w_scale, self.w_bias = [scale for scale, _ in pairs], [shift for _, shift in pairs]

        def refill() -> None:
            for kept, (_, norm) in zip(pairs, self._stages()):
                for target, source in zip(kept, norm.get_scale_bias(self.explicit_nhwc)):
                    target.copy_(source)

        return refill

    def _stage(self, index: int, x: Tensor, has_halos: bool = False) -> Tensor:
        """One convolution and its norm, on [N, C, H, W]."""
        conv, norm = self._stages()[index]
        if not (self.explicit_nhwc or _is_plain(conv, nn.Conv2d)):
            return norm(conv(x)[:, :, 1:-1] if has_halos else conv(x))
        weight = conv.weight.permute(0, 3, 1, 2) if self.explicit_nhwc else conv.weight
        geometry = (conv.stride, (0, conv.padding[1]) if has_halos else conv.padding, conv.dilation, conv.groups)
        if conv.bias is not None or not _is_plain(norm, FrozenBatchNorm2d):
            return norm(functional.conv2d(x, weight, conv.bias, *geometry))
        if self.use_cudnn and self.w_scale is not None and self.w_bias is not None:
            scale, shift = self.w_scale[index], self.w_bias[index]
        else:
            scale, shift = norm._scale_and_shift()
        folded = (weight * scale.view(-1, 1, 1, 1)).to(weight.dtype)
        return functional.conv2d(x, folded, shift.view(-1).to(weight.dtype), *geometry)

    def _middle(self, x: Tensor) -> Tensor:
        return self._stage(1, x)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 4:
            raise RuntimeError(f"The input must have four dimensions, not the shape {tuple(x.shape)}.")
        x = x.permute(0, 3, 1, 2) if self.explicit_nhwc else x
        y = self._stage(2, self.relu(self._middle(self.relu(self._stage(0, x)))))
        y = self.relu(y.add_(x if self.downsample is None else self._stage(3, x)))
        return y.permute(0, 2, 3, 1).contiguous() if self.explicit_nhwc else y


class _Halos(torch.autograd.Function):
    """The neighbours' edge rows for ours. The exchange is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, top: Tensor, bottom: Tensor, block: SpatialBottleneck) -> tuple[Tensor, Tensor]:
        ctx.block = block
        size, rank, _, exchanger, *_ = block.spatial_parallel_args
        inward, outward = ((0, 2, 3, 1), (0, 3, 1, 2)) if block.explicit_nhwc else ((0, 1, 2, 3),) * 2
        halos = exchanger.left_right_halo_exchange(top.permute(inward), bottom.permute(inward))
        above, below = (halo.permute(outward).clone() for halo in halos)
        return above.zero_() if rank == 0 else above, below.zero_() if rank == size - 1 else below

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return (*_Halos.apply(*grads, ctx.block), None)


class SpatialBottleneck(Bottleneck):
    """A `Bottleneck` on one slice of the images' height. The weights' gradients are those of this slice.

    Args:
        spatial_parallel_args: (group size, rank in it, communicator, halo exchanger, method, use_delay_kernel).
            Only the size, the rank and the exchanger have an effect.
    """

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm_func: None = None,
        use_cudnn: bool = False,
        explicit_nhwc: bool = False,
        spatial_parallel_args: Sequence[Any] | None = None,
    ) -> None:
        options = (stride, groups, dilation, norm_func, use_cudnn, explicit_nhwc)
        super().__init__(in_channels, bottleneck_channels, out_channels, *options)
        self.spatial_parallel_args: Sequence[Any] = spatial_parallel_args or (1, 0, None, None, 0, False)
        size, rank, _, exchanger, *_ = self.spatial_parallel_args
        if not 0 <= rank < size:
            raise ValueError(f"spatial_parallel_args has the rank {rank} in a group of {size}.")
        if size > 1 and exchanger is None:
            raise ValueError(f"spatial_parallel_args needs a halo exchanger for its group of {size}.")

    def _middle(self, x: Tensor) -> Tensor:
        if self.spatial_parallel_args[0] == 1:
            return super()._middle(x)
        above, below = _Halos.apply(x[:, :, :1], x[:, :, -1:], self)
        return self._stage(1, torch.cat([above, x, below], 2), has_halos=True)

    def forward(self, x: Tensor) -> Tensor:
        size, height = self.spatial_parallel_args[0], x.shape[-3 if self.explicit_nhwc else -2]
        if size > 1 and height % self.stride:
            raise RuntimeError(
                f"Each of the {size} slices needs a height that the stride of {self.stride} divides, not {height}."
            )
        return super().forward(x)
