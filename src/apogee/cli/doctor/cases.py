"""One small case for each family of ops: our function, and its definition in torch's own operators."""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from apogee import amp, linalg, nn, optim
from apogee.nn import rope, softmax
from apogee.ops import cross_entropy, focal_loss

Function = Callable[..., Tensor]


class Case(NamedTuple):
    shapes: list[tuple[int, ...]]  # of the random arguments
    ours: Function
    reference: Function
    dtype: torch.dtype = torch.float32


def _steps(build: Callable[..., Any], **options: Any) -> Function:
    def run(start: Tensor, gradients: Tensor) -> Tensor:
        weight = start.detach().clone().requires_grad_()
        optimizer = build([weight], lr=0.1, weight_decay=0.1, **options)
        for gradient in gradients.detach():
            weight.grad = gradient.clone()
            optimizer.step()
        return weight.detach()

    return run


def _clipped(x: Tensor) -> Tensor:
    weight = torch.zeros_like(x, requires_grad=True)
    weight.grad = gradient = x.detach().clone()
    optim.clip_grad_norm_([weight], 1.0)
    return gradient


def _unscaled_gradient(x: Tensor) -> Tensor:
    model = torch.nn.ParameterList([torch.nn.Parameter(x.detach().clone())])
    _, optimizer = amp.initialize(model, torch.optim.SGD(model, 0.1), opt_level="O0", loss_scale=1024.0, verbosity=0)
    try:
        with amp.scale_loss(model[0].square().sum(), optimizer) as scaled:
            scaled.backward()
    finally:
        amp.deinitialize()
    return model[0].grad


def _through(build: Callable[[], torch.nn.Module]) -> Function:
    """Call a module on the first argument, with the others as its parameters."""

    def run(x: Tensor, *values: Tensor) -> Tensor:
        module = build()
        module._parameters.update(zip(list(module._parameters), values))  # type: ignore[arg-type]
        return module(x)

    return run


def _dense_gelu_dense(x: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor) -> Tensor:
    h = F.linear(x, weight1, bias1)
    return F.linear(h * (1 + torch.tanh((2 / math.pi) ** 0.5 * (h + 0.044715 * h**3))) / 2, weight2, bias2)


def _causal_softmax(x: Tensor) -> Tensor:
    return (x / 2 + torch.full_like(x, -math.inf).triu(1)).softmax(-1)


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * angles.detach().cos() + torch.cat([-second, first], -1) * angles.detach().sin()


def _labels(logits: Tensor) -> Tensor:
    return torch.arange(len(logits), device=logits.device)


def _focal_loss(x: Tensor) -> Tensor:
    positive = F.one_hot(_labels(x), x.shape[1]).bool()
    right = torch.where(positive, x, -x).sigmoid()
    return -((0.75 - 0.5 * positive) * (1 - right) ** 2 * right.log()).sum()


def _transducer_loss(x: Tensor) -> Tensor:
    one = torch.ones(1, dtype=torch.int32, device=x.device)
    return nn.TransducerLoss()(x, one[None], 2 * one, one, 0)


def _two_alignments(x: Tensor) -> Tensor:
    """With two frames and one label, the label comes before the first blank or after it."""
    score = x[0].log_softmax(-1)
    either = torch.logaddexp(score[0, 0, 1] + score[0, 1, 0], score[0, 0, 0] + score[1, 0, 1])
    return -(either + score[1, 1, 0])[None]


CASES = {
    "Adam": Case([(5000,), (3, 5000)], _steps(optim.FusedAdam), _steps(torch.optim.AdamW)),
    "SGD": Case([(5000,), (3, 5000)], _steps(optim.FusedSGD, momentum=0.9), _steps(torch.optim.SGD, momentum=0.9)),
    "clipping": Case([(5000,)], _clipped, lambda x: (x / x.norm()).detach()),
    "loss scaling": Case([(5000,)], _unscaled_gradient, lambda x: 2 * x.detach()),
    "LayerNorm": Case(
        [(5, 72), (72,), (72,)],
        _through(lambda: nn.FusedLayerNorm(72)),
        lambda x, weight, bias: F.layer_norm(x, (72,), weight, bias),
    ),
    "RMSNorm": Case(
        [(5, 72), (72,)],
        _through(lambda: nn.FusedRMSNorm(72)),
        lambda x, weight: weight * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt(),
    ),
    "GroupNorm": Case(
        [(2, 5, 5, 32), (32,), (32,)],
        lambda x, *affine: _through(lambda: nn.GroupNorm(4, 32, act="silu"))(x.movedim(-1, 1), *affine),
        lambda x, *affine: F.silu(F.group_norm(x.movedim(-1, 1).contiguous(), 4, *affine)),
    ),
    # In float64, because float32 products may use TF32.
    "dense": Case(
        [(5, 8), (24, 8), (24,), (8, 24), (8,)],
        _through(lambda: nn.FusedDenseGeluDense(8, 24, 8)),
        _dense_gelu_dense,
        torch.float64,
    ),
    "softmax": Case(
        [(1, 2, 24, 24)], lambda x: softmax.scaled_upper_triang_masked_softmax(x, None, 0.5), _causal_softmax
    ),
    "rotary embedding": Case(
        [(5, 2, 3, 16), (5, 1, 1, 16)], lambda x, angles: rope.fused_apply_rotary_pos_emb(x, angles.detach()), _rotated
    ),
    "cross entropy": Case(
        [(5, 300)],
        lambda x: cross_entropy.SoftmaxCrossEntropyLoss.apply(x, _labels(x), 0.1, -100),
        lambda x: F.cross_entropy(x, _labels(x), reduction="none", label_smoothing=0.1),
    ),
    "focal loss": Case(
        [(5, 24)], lambda x: focal_loss.focal_loss(x, _labels(x), x.new_ones(1), 24, 0.25, 2.0), _focal_loss
    ),
    "transducer": Case([(1, 2, 2, 24)], _transducer_loss, _two_alignments),
    "det": Case([(2, 3, 3)], linalg.det, torch.det, torch.float64),
}
