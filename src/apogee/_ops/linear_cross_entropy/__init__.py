"""A linear head with its cross entropy, which never holds all the logits.

Where it can, the forward makes the gradients too, and the backward only scales them: three matrix products in all.
That needs one incoming gradient for all rows, and a dtype in which a gradient without the loss scale does not vanish.
Otherwise the backward makes the logits again, which is a fourth product.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import jobs
from apogee._multi_tensor.plan import Plan
from apogee._ops import cross_entropy
from apogee._ops.checks import check_float, check_labels
from apogee._ops.cross_entropy import reference
from apogee._ops.define import Pass, define_op
from apogee._ops.linear_cross_entropy.chunks import sweep
from apogee._runtime.tensors import compute_dtype

_TENSORS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor labels"
_WANTED = "bool for_hidden, bool for_weight, bool for_bias"


def _check(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *options: Any) -> None:
    if weight.dim() != 2 or not 0 < weight.shape[0] <= cross_entropy.MOST_CLASSES:
        raise RuntimeError(f"weight must be [classes, features], with 1 to 2^30 classes, not {list(weight.shape)}.")
    check_float("hidden", hidden, (hidden.shape[0], weight.shape[1]), hidden.device)
    check_labels("target", labels, hidden.shape[:1], hidden.device)
    for name, parameter, shape in (("weight", weight, weight.shape), ("bias", bias, weight.shape[:1])):
        if parameter is not None:
            check_float(name, parameter, shape, hidden.device)
            if parameter.dtype != hidden.dtype:
                raise RuntimeError(f"hidden is {hidden.dtype}, but {name} is {parameter.dtype}.")


def _forward(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *options: Any) -> Any:
    losses, *gradients = sweep(hidden, weight, bias, labels, None, options[:4], options[5:])
    return (*reference.reduce(losses, labels, options[1], options[4]), *gradients)


def _gradient_shapes(tensors: Sequence[Any], wanted: Sequence[bool], dtypes: Sequence[torch.dtype]) -> list[Any]:
    return [t.new_empty(t.shape, dtype=dtype) if want else None for t, want, dtype in zip(tensors, wanted, dtypes)]


def _forward_shapes(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *options: Any) -> Any:
    wide = compute_dtype([hidden.dtype])
    loss = reference.reduce(hidden.new_empty(labels.shape, dtype=wide), labels, options[1], options[4])
    return (*loss, *_gradient_shapes([hidden, weight, bias], options[5:], [hidden.dtype, wide, wide]))


def _formula(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *options: Any) -> Tensor:
    return reference.forward(torch._C._nn.linear(hidden, weight, bias), labels, *options[:5])[0]


def _recompute(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, grad: Tensor, *options: Any) -> Any:
    found = sweep(hidden, weight, bias, labels, grad.expand(labels.shape), options[:4], options[4:])[1:]
    return tuple(each if each is None else each.to(hidden.dtype) for each in found)


def _rescale(factor: Tensor, dhidden: Any, dweight: Any, dbias: Any, dtype: torch.dtype) -> Any:
    """Into new tensors, since a backward may be repeated."""
    results = _rescaled_shapes(factor, dhidden, dweight, dbias, dtype)
    columns = [[each for each in column if each is not None] for column in ((dhidden, dweight, dbias), results)]
    Plan(columns, written=[1]).run(jobs.scale, factor)  # three times as fast as a product with a broadcast factor
    return results


def _rescaled_shapes(factor: Tensor, *args: Any) -> Any:
    return tuple(each if each is None else each.new_empty(each.shape, dtype=args[3]) for each in args[:3])


_recomputed = Pass(
    "linear_cross_entropy_backward",
    f"({_TENSORS}, Tensor grad, {cross_entropy.OPTIONS}, {_WANTED}) -> 3",
    _recompute,
    None,
    shapes=lambda *args: _gradient_shapes(args[:3], args[-3:], [args[0].dtype] * 3),
)
_rescaled = Pass(
    "linear_cross_entropy_rescale",
    "(Tensor factor, Tensor? dhidden, Tensor? dweight, Tensor? dbias, ScalarType dtype) -> 3",
    _rescale,
    None,
    shapes=_rescaled_shapes,
)


def _backward(wanted: Sequence[bool], grad: Tensor, *args: Any) -> Any:
    tensors, count, made, options = args[:4], args[4], args[5:8], args[8:]
    factor = grad if count is None else grad / count.clamp(min=1)
    if any(options[5:]):
        return (*_rescaled(factor, *made, tensors[0].dtype), None)
    return (*_recomputed(*tensors, factor, *options[:4], *wanted[:2], wanted[2] and tensors[2] is not None), None)


_op = define_op(
    Pass(
        "linear_cross_entropy",
        f"({_TENSORS}, {cross_entropy.OPTIONS}, int reduction, {_WANTED}) -> 5",
        _forward,
        None,
        _check,
        _forward_shapes,
    ),
    _backward,
    formula=_formula,
)


def linear_cross_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, *options: Any) -> Tensor:
    """For rows of one dtype, with the options of `cross_entropy.options_of`."""
    linear = torch.nn.functional.linear
    if linear is not torch._C._nn.linear and hasattr(linear, "__wrapped__") and weight.dim() == 2:  # by amp's O1
        dtype = linear(hidden.detach()[:0, :0], weight.detach()[:0, :0]).dtype
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    is_early = torch.is_grad_enabled() and options[4] != reference.NONE and hidden.dtype != torch.float16
    wanted = [is_early and each is not None and each.requires_grad for each in (hidden, weight, bias)]
    return _op(hidden, weight, bias, labels, *options, *wanted)
