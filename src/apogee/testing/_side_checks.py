"""What autograd asks of a derivative besides its value."""

from __future__ import annotations

import functools
import warnings
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apogee.testing import _tensors as tensors
from apogee.testing._judge import Case
from apogee.testing._report import failure


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        return None


def _require_zero_gradients(case: Case, outputs: Sequence[Tensor], complaint: str) -> None:
    zeros = [torch.zeros_like(output, memory_format=torch.contiguous_format) for output in outputs]
    variables = case.function.variables
    grads = torch.autograd.grad(outputs, variables, zeros, retain_graph=True, allow_unused=True)
    for name, grad in zip(case.input_names, grads):
        if grad is not None and bool((grad.to_dense() if grad.is_sparse else grad).ne(0).any()):
            raise failure(f"{complaint}: the gradient of {name} is not zero.")


def zero_gradients(case: Case, undefined: bool) -> None:
    outputs = [output for output in case.function.outputs if output.requires_grad]
    if not outputs:
        return
    _require_zero_gradients(case, outputs, "backward not multiplied by grad_output, which was zero")
    if not undefined:
        return
    cut = [_NoGradient.apply(output) for output in outputs]
    singly = [[*outputs[:at], cut[at], *outputs[at + 1 :]] for at in range(len(outputs))] if len(outputs) > 1 else []
    for mixture in (cut, *singly):
        try:
            _require_zero_gradients(case, mixture, "An undefined output gradient must count as zero")
        except (RuntimeError, TypeError, AttributeError) as error:
            advice = "Backward must handle undefined output gradients. check_undefined_grad=False skips this check."
            raise failure(advice, str(error)) from error


def _agree(first: Sequence[Tensor], second: Sequence[Tensor], slack: float) -> bool:
    for a, b in zip(first, second):
        share = max(1e-7, 16 * tensors.roundoff(a))
        a, b = tensors.as_reals(a), tensors.as_reals(b)
        if not torch.allclose(a, b, rtol=share, atol=share * tensors.largest(b) + slack):
            return False
    return True


def undefined_tangents(case: Case) -> None:
    function, draw = case.function, tensors.random_source(case.function.device, 3)
    if len(function.variables) == 1:
        return
    random = [tensors.from_reals(draw(len(at)), like) for at, like in zip(function.origins, function.variables)]
    for which, name in enumerate(case.input_names):
        others = {other: tangent for other, tangent in enumerate(random) if other != which}
        with_zero = function.tangents({**others, which: torch.zeros_like(random[which])})
        if not _agree(function.tangents(others), with_zero, case.settings.nondet_tol):
            raise failure(f"Forward mode gives one result when the tangent of {name} is zero, another when undefined.")


def _require_batchable(case: Case, derivative: Callable[[Tensor], Any], like: Tensor, what: str) -> None:
    from torch._vmap_internals import _vmap  # the one behind `vectorize=True` and `is_grads_batched=True`

    draw = tensors.random_source(case.function.device, 4)
    vectors = [tensors.from_reals(draw(tensors.real_count(like)), like) for _ in range(2)]
    looped = [torch.stack(each) for each in zip(*map(derivative, vectors))]
    if not looped:
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="There is a performance drop|Please use|.*_vmap_internals")
        try:
            batched = _vmap(lambda vector: tuple(derivative(vector)))(torch.stack(vectors))
        except RuntimeError as error:
            raise failure(f"While computing batched {what}, got:", str(error)) from error
    if not _agree(batched, looped, case.settings.nondet_tol):
        raise failure(f"The batched {what} differ from those computed one at a time.")


def batched_gradients(case: Case) -> None:
    def gradients(output: Tensor, cotangent: Tensor) -> list[Tensor]:
        return [grad for grad in case.function.gradients(output, cotangent) if grad is not None]

    for name, output in zip(case.output_names, case.function.outputs):
        _require_batchable(case, functools.partial(gradients, output), output, f"gradients of {name}")


def batched_tangents(case: Case) -> None:
    def tangents(which: int, direction: Tensor) -> list[Tensor]:
        return case.function.tangents({which: direction})

    for which, (name, variable) in enumerate(zip(case.input_names, case.function.variables)):
        _require_batchable(case, functools.partial(tangents, which), variable, f"tangents from {name}")
