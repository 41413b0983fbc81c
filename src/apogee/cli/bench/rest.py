"""The older optimizers, and the attention, norms and bottleneck of `apex.contrib`, beside torch's modules."""

from __future__ import annotations

import functools
import importlib
import itertools
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from apogee._runtime.versions import TORCH
from apogee.cli.bench.job import Call, Job
from apogee.cli.bench.models import PARAMETER_LISTS, Shapes

Layer = Callable[[], Callable[..., Tensor]]  # builds a module, or returns a function


def _apex(name: str) -> Any:
    module, _, member = f"apex.{name}".rpartition(".")
    return getattr(importlib.import_module(module), member)


def _with_grads(shapes: Shapes, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    params = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def _wrapped(package: str, inner: str, options: dict[str, Any], shapes: Shapes, device: torch.device) -> Call:
    optimizer = _apex(f"{package}.{inner}")(_with_grads(shapes, torch.float16, device), lr=1e-4, **options)
    return _apex(f"{package}.FP16_Optimizer")(optimizer, 128.0).step


def _bare(shapes: Shapes, device: torch.device) -> Call:
    return _apex("contrib.optimizers.FusedAdam")(_with_grads(shapes, torch.float32, device), weight_decay=0.1).step


def _tensor_by_tensor(shapes: Shapes, device: torch.device) -> Call:
    """As fairseq steps."""
    adam, params = importlib.import_module("fused_adam_cuda").adam, _with_grads(shapes, torch.float32, device)
    rows = [(p.data, p.data, torch.zeros_like(p), torch.zeros_like(p), p.grad) for p in params]
    steps = itertools.count(1)

    def call() -> None:
        step = next(steps)
        for row in rows:
            adam(*row, 1e-4, 0.9, 0.999, 1e-8, 1.0, step, 1, 1, 0.1)

    return call


def _averaging(shapes: Shapes, device: torch.device) -> Call:
    computed = _with_grads(shapes, torch.bfloat16, device)
    masters, averages = ([param.detach().float() for param in computed] for _ in range(2))
    return _apex("contrib.openfold_triton.fused_adam_swa.FusedAdamSWA")(masters, computed, averages, 0.999).step


def _optimizer_jobs(device: torch.device) -> Iterator[Job]:
    size = "gpt2-124M" if device.type == "cuda" else "resnet50"
    shapes, bert = PARAMETER_LISTS[size], dict(bias_correction=False, weight_decay=0.01, max_grad_norm=1.0)
    count = sum(torch.Size(shape).numel() for shape in shapes)
    recipes: list[tuple[str, int, Callable[..., Call]]] = [
        ("old-adam", 28, _bare),
        ("old-adam-by-tensor", 28, _tensor_by_tensor),
        ("old-fp16-adam", 30, functools.partial(_wrapped, "optimizers", "FusedAdam", bert)),
        ("old-fp16-contrib-adam", 30, functools.partial(_wrapped, "contrib.optimizers", "FusedAdam", bert)),
        (
            "old-fp16-sgd",
            22,
            functools.partial(_wrapped, "contrib.optimizers", "fused_sgd.FusedSGD", {"momentum": 0.9}),
        ),
        ("adam+swa", 36, _averaging),
    ]
    for name, bytes_each, setup in recipes:
        yield Job(name, size, bytes_each * count, {"apogee": functools.partial(setup, shapes, device)})


def _both_passes(layer: Layer, shapes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device) -> Call:
    function = layer()
    inputs = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    leaves = [*inputs, *(function.to(device).parameters() if isinstance(function, nn.Module) else ())]
    grad = torch.randn_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), leaves, grad)


class _Calling(nn.Module):
    def __init__(self, module: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.call(self.module, *inputs)


def _self_attention(width: int, dtype: torch.dtype) -> dict[str, Layer]:
    def layer(kind: Callable[..., nn.Module]) -> nn.Module:
        module = kind(width, width // 64, 0.1, bias=True).to(dtype)
        return _Calling(module, lambda attention, x: attention(x, x, x, need_weights=False)[0])

    return {
        "apogee": lambda: layer(_apex("contrib.multihead_attn.SelfMultiheadAttn")),
        "torch": lambda: layer(nn.MultiheadAttention),
    }


def _packed_attention(lengths: Sequence[int], device: torch.device) -> dict[str, Layer]:
    def ours() -> Callable[..., Tensor]:
        bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
        apply = _apex("contrib.fmha.FMHAFun").apply
        return lambda qkv: apply(qkv, bounds, 0.1, max(lengths), True, False)

    def padding() -> Callable[..., Tensor]:
        is_token = torch.arange(max(lengths), device=device) < torch.tensor(lengths, device=device)[:, None]
        places = is_token.flatten().nonzero()[:, 0]

        def call(qkv: Tensor) -> Tensor:
            padded = qkv.new_zeros(is_token.numel(), *qkv.shape[1:]).index_copy_(0, places, qkv)
            q, k, v = padded.unflatten(0, is_token.shape).permute(2, 0, 3, 1, 4)
            output = functional.scaled_dot_product_attention(q, k, v, is_token[:, None, None], 0.1)
            return output.transpose(1, 2).flatten(0, 1).index_select(0, places)

        return call

    return {"apogee": ours, **({"torch": padding} if TORCH >= (2, 0) else {})}


def _biased_attention(rows: int, length: int, dtype: torch.dtype, device: torch.device) -> dict[str, Layer]:
    def plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor) -> Tensor:
        return ((q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2) + (mask - 1) * 1e9 + bias).softmax(-1) @ v

    def masked(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        mask = (torch.rand(1, rows, 1, 1, length, device=device) < 0.9).to(dtype)
        return lambda q, k, v, bias: function(q, k, v, mask, bias)

    return {"apogee": lambda: masked(_apex("contrib.openfold_triton.AttnTri")), "torch": lambda: masked(plain)}


def _on_nhwc(module: nn.Module) -> nn.Module:
    """Given [N, H, W, C], it sees a channels-last image."""
    return _Calling(module, lambda layer, x: layer(x.permute(0, 3, 1, 2)))


def _bottleneck(width: int, dtype: torch.dtype) -> dict[str, Layer]:
    def block() -> Any:
        module = _apex("contrib.bottleneck.Bottleneck")(width, width // 4, width)
        return module.to(dtype=dtype, memory_format=torch.channels_last)

    def layer_by_layer(parts: Any, x: Tensor) -> Tensor:
        x = x.permute(0, 3, 1, 2)
        y = parts.bn2(parts.conv2(parts.bn1(parts.conv1(x)).relu_())).relu_()
        return parts.bn3(parts.conv3(y)).add_(x).relu_()

    return {"apogee": lambda: _on_nhwc(block()), "torch": lambda: _Calling(block(), layer_by_layer)}


def _layers(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Shapes, Mapping[str, Layer]]]:
    """Name, the inputs' shapes, contenders."""
    batch = 32 if device.type == "cuda" else 2
    yield "multihead_attn", [(512, batch, 1024)], _self_attention(1024, dtype)
    lengths = [512 - 97 * index % 448 for index in range(2 * batch)]
    yield "fmha", [(sum(lengths), 3, 16, 64)], _packed_attention(lengths, device)
    shapes: Shapes = [*[(1, 4 * batch, 8, 256, 32)] * 3, (1, 1, 8, 256, 256)]
    yield "openfold_attention", shapes, _biased_attention(4 * batch, 256, dtype, device)
    images: Shapes = [(4 * batch, 56, 56, 256)]
    yield "groupbn+relu", images, {
        "apogee": lambda: _apex("contrib.groupbn.BatchNorm2d_NHWC")(256, fuse_relu=True),
        "torch": lambda: _on_nhwc(nn.Sequential(nn.BatchNorm2d(256), nn.ReLU(inplace=True))),
    }  # fmt: skip
    yield "cudnn_gbn", images, {
        "apogee": lambda: _on_nhwc(_apex("contrib.cudnn_gbn.GroupBatchNorm2d")(256, 1)),
        "torch": lambda: _on_nhwc(nn.BatchNorm2d(256)),
    }  # fmt: skip
    yield "instance_norm", [(2, batch, 96, 96, 96)], {
        "apogee": lambda: _apex("normalization.InstanceNorm3dNVFuser")(batch, affine=True),
        "torch": lambda: nn.InstanceNorm3d(batch, affine=True),
    }  # fmt: skip
    yield "bottleneck", [(batch // 2, 100, 168, 512)], _bottleneck(512, dtype)


def jobs(device: torch.device) -> Iterator[Job]:
    yield from _optimizer_jobs(device)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    for name, shapes, layers in _layers(device, dtype):
        setups = {who: functools.partial(_both_passes, layer, shapes, dtype, device) for who, layer in layers.items()}
        yield Job(f"{name}-fwd+bwd", "x".join(map(str, shapes[0])), 0, setups)
