"""The fused ops as functions, in torch's conventions.

Each takes float16, bfloat16, float32 and float64 with any strides, on any device. It computes in float32, or in
float64 if an operand is, and rounds its result once. It has true derivatives of every order, and works under
`torch.compile` and `torch.func`.
"""

from __future__ import annotations

from typing import Any, Sequence, TypeVar

import torch
from torch import Tensor
from torch.fx import Proxy

from apogee._ops import cross_entropy as _cross_entropy
from apogee._ops import gated as _gated
from apogee._ops import group_norm as _group_norm
from apogee._ops import linear_cross_entropy as _linear
from apogee._ops import rotary as _rotary
from apogee._ops import softmax as _softmax
from apogee._ops.define import as_one_node, follow_autocast
from apogee._ops.layer_norm import default_eps, norm

__all__ = [
    "cross_entropy",
    "gated_activation",
    "group_norm",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rotary",
    "softmax",
]

OneOrTwo = TypeVar("OneOrTwo", Tensor, "tuple[Tensor, Tensor]")


def _normalize(
    x: Tensor, shape: Any, weight: Any, bias: Any, eps: float | None, rms: bool, plus_one: bool, dtype: Any
) -> Tensor:
    if type(x) is not Tensor and isinstance(x, Proxy):
        return as_one_node(_normalize, x, shape, weight, bias, eps, rms, plus_one, dtype)
    shape = tuple(shape) if isinstance(shape, (tuple, list)) else (int(shape),)
    eps = default_eps(x) if eps is None else float(eps)
    return norm(x, weight, bias, shape, eps, rms, bool(plus_one), dtype or x.dtype, x.dtype)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the trailing dimensions `normalized_shape`.

    Unlike torch's, it takes operands of different dtypes, and autocast does not widen its result.

    Args:
        out_dtype: the result's dtype, if not the input's. Give the one that the next matrix product wants.

    Example:
        >>> layer_norm(torch.tensor([1.0, 3.0]), 2, eps=0.0)
        tensor([-1.,  1.])
    """
    return _normalize(input, normalized_shape, weight, bias, eps, False, False, out_dtype)


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    plus_one: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight`, over the trailing dimensions `normalized_shape`.

    Unlike torch's, it is one kernel for operands of different dtypes too. Autocast does not change its result.

    Args:
        eps: by default float32's machine epsilon, or float64's for a float64 input, as in torch.
        plus_one: scale by `1 + weight`, as Gemma does.
        out_dtype: the result's dtype, if not the input's.

    Example:
        >>> rms_norm(torch.tensor([-3.0, 3.0]), 2, torch.tensor([0.0, 1.0]), 0.0, plus_one=True)
        tensor([-1.,  2.])
    """
    return _normalize(input, normalized_shape, weight, None, eps, True, plus_one, out_dtype)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over each group of a sample's channels and all positions.

    The input has shape [samples, channels, ...], and `weight` and `bias` have a value for each channel. The result is
    channels-last if the input is, and otherwise contiguous. Unlike torch's, it takes operands of different dtypes, and
    autocast does not widen its result.

    Args:
        eps: None stands for float32's machine epsilon, or float64's for a float64 input.
        activation: "silu", or its other name "swish", multiplies the result by its sigmoid in the same kernel.

    Example:
        >>> group_norm(torch.tensor([[1.0, 3.0, 8.0, 4.0]]), 2, eps=0.0)
        tensor([[-1.,  1.,  1., -1.]])
    """
    return _group_norm.normalize(input, num_groups, weight, bias, eps, _group_norm.is_silu(activation))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """`logsumexp(z) - z[target]` for the logits z, which are read once and never copied to float32.

    As in torch, the classes are dimension 1 of `input`, or its only one. Unlike torch's, it takes only class indices
    and no class weights, and the loss of 16-bit logits is float32. A label out of range raises `IndexError` on a CPU.
    On a GPU and in a compiled graph it makes the loss and that row's gradient NaN, so that the host need not wait.

    Args:
        ignore_index: rows with this label have no loss and no gradient, and a mean does not count them.
        reduction: "mean", "sum" or "none".
        label_smoothing: the share of the target's probability that is spread over all classes.
        logit_scale: multiplies the logits first.
        softcap: then replaces z by `softcap * tanh(z / softcap)`. For 16-bit logits and a cap of up to 64,
            the kernel's tanh is right to 4e-7.

    Example:
        >>> cross_entropy(torch.zeros(2, 4), torch.tensor([3, -100]))
        tensor(1.3863)
    """
    options = _cross_entropy.options_of(label_smoothing, ignore_index, logit_scale, softcap, reduction)
    if input.dim() == 0 or target.shape != input.shape[: min(input.dim() - 1, 1)] + input.shape[2:]:
        raise ValueError(
            f"For logits of shape {list(input.shape)}, with the classes in dimension 1, "
            f"target must hold a class index for each of the other positions, but has shape {list(target.shape)}."
        )
    logits, labels = input, target
    if input.dim() != 2:
        logits, labels = (input[None] if input.dim() == 1 else input.movedim(1, -1).flatten(0, -2)), target.reshape(-1)
    _cross_entropy.check_range(logits, labels, options[1])
    loss = _cross_entropy.cross_entropy(logits, labels, *options)
    return loss.reshape(target.shape) if reduction == "none" and input.dim() != 2 else loss


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias), target)`, without ever holding all the logits.

    `hidden` is [..., features], and `target` has its leading shape. `cross_entropy` describes the options. The matrix
    products follow autocast, and the weight's gradient is added up in float32. A frozen weight costs no work.

    It takes three matrix products, like the two separate layers. In float16 and with `reduction="none"` it takes four,
    since the gradients cannot be made before the incoming one is known. Second derivatives hold all the logits.

    Example:
        >>> linear_cross_entropy(torch.ones(2, 3), torch.zeros(4, 3), torch.tensor([3, -100]))
        tensor(1.3863)
    """
    options = _cross_entropy.options_of(label_smoothing, ignore_index, logit_scale, softcap, reduction)
    if hidden.dim() == 0 or target.shape != hidden.shape[:-1]:
        raise ValueError(
            f"target must have the leading shape of hidden {list(hidden.shape)}, not {list(target.shape)}."
        )
    rows, labels = hidden.reshape(target.numel(), hidden.shape[-1]), target.reshape(-1)
    if weight.dim() == 2:
        _cross_entropy.check_range(None, labels, options[1], weight.shape[0])
    loss = _linear.linear_cross_entropy(*follow_autocast(rows, weight, bias), labels, *options)
    return loss.reshape(target.shape) if reduction == "none" else loss


def gated_activation(gate: Tensor, up: Tensor | None = None, *, activation: str = "silu") -> Tensor:
    """`activation(gate) * up`, as in SwiGLU and GeGLU. It saves only its inputs for the backward.

    Args:
        up: of the shape and dtype of `gate`. Without it, the last dimension of `gate` holds the gate and then `up`.
        activation: "silu", "gelu", or "gelu_tanh" for GELU's approximation with tanh.

    Example:
        >>> gated_activation(torch.tensor([0.0, 50.0, 7.0, 2.0]))
        tensor([  0., 100.])
    """
    if activation not in _gated.reference.ACTIVATIONS:
        raise ValueError(f"activation must be 'silu', 'gelu' or 'gelu_tanh', not {activation!r}.")
    return _gated.gated(gate, up, _gated.reference.ACTIVATIONS[activation])


def rotary(input: OneOrTwo, cos: Tensor, sin: Tensor, *, heads_dim: int = 1) -> OneOrTwo:
    """Rotary position embedding: `x * cos + cat(-x2, x1) * sin`, for the halves x1 and x2 of the last dimension.

    The usual formula in torch rounds each product and the sum. This one rounds once.

    Args:
        input: a tensor of four dimensions, or a pair of them, such as queries and keys, which then take one launch.
            The pair may differ in its number of heads.
        cos: of shape [length, width] or [batch, length, width], or with four dimensions that broadcast to the input.
            Features beyond the width are copied. Each angle stands twice, once for each half.
        sin: like `cos`. The two get gradients if they require them.
        heads_dim: 1 for [batch, heads, length, features], as in transformers; 2 for [batch, length, heads, features].

    Example:
        >>> rotary(torch.tensor([[[[1.0, 2.0]]]]), torch.zeros(1, 2), torch.ones(1, 2))
        tensor([[[[-2.,  1.]]]])
    """
    first, second = (input, None) if isinstance(input, Tensor) else input
    if heads_dim not in (1, 2):
        raise ValueError(f"heads_dim must be 1 or 2, not {heads_dim!r}.")
    if cos.dim() in (2, 3) and sin.dim() == cos.dim():
        cos, sin = (cos[None], sin[None]) if cos.dim() == 2 else (cos, sin)
        cos, sin = cos.unsqueeze(heads_dim), sin.unsqueeze(heads_dim)
    order = (0, 2, 1) if first.dim() == 4 and first.stride(1) < first.stride(2) else (0, 1, 2)  # as the input lies
    results = _rotary.rotate(first, second, cos, sin, None, 1, order, False)
    return results[0] if second is None else results


def softmax(
    input: Tensor, dim: int = -1, *, scale: float = 1.0, mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """`softmax(scale * input)` over the keys in dimension `dim`, of which some may be hidden.

    A hidden key gets exactly 0, whatever its score. A row that is wholly hidden gives zeros, and no gradient.
    As in torch, the backward works from the rounded result. Unlike torch's, autocast does not widen that result.

    Args:
        mask: bools that broadcast to the input. **True hides a key**, as in `masked_fill`.
        causal: for [..., queries, keys], also hide the keys after each query. The last query sees every key.

    Example:
        >>> softmax(torch.zeros(2, 3), mask=torch.tensor([True, False, False]), causal=True)
        tensor([[0.0000, 1.0000, 0.0000],
                [0.0000, 0.5000, 0.5000]])
    """
    rank = max(input.dim(), 1)
    if not -rank <= dim < rank:
        raise IndexError(
            f"dim must be from {-rank} to {rank - 1} for an input of shape {list(input.shape)}, not {dim}."
        )
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise ValueError("scale is a number, and gets no gradient. Multiply by a learned one yourself.")
    if dim % rank == input.dim() - 1:
        return _softmax.softmax(input, mask, float(scale), bool(causal))
    if causal:
        raise ValueError(f"causal=True needs the keys last, in [..., queries, keys], not in dimension {dim}.")
    if mask is not None:
        _softmax.check_mask(mask, input)
        mask = mask[(None,) * (rank - mask.dim())].transpose(dim, -1)
    if input.dim() == 0:
        return _softmax.softmax(input[None], mask, float(scale), False)[0]
    return _softmax.softmax(input.transpose(dim, -1), mask, float(scale), False).transpose(dim, -1)
