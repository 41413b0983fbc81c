"""Runs each case on a device, and compares its result and gradients with the reference in float64 on the CPU."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from apogee._ops.sample import Maker
from apogee.cli.doctor.cases import CASES, Case, Function
from apogee.cli.doctor.finding import BROKEN, OK, Finding

_TOLERANCE = 2e-5  # of the largest value; float32 rounding stays below a tenth of this
_CURE = "please report this with the output of `apogee doctor --json`"


def findings(device: torch.device, backend: str) -> list[Finding]:
    cure = f"set APOGEE_BACKEND=portable for now, and {_CURE}" if backend == "kernels" else _CURE
    faults = {name: _fault(case, device, backend) for name, case in CASES.items()}
    passed = ", ".join(name for name, fault in faults.items() if fault is None)
    found = [Finding("self-test", OK, f"on {device}, these match their references: {passed}")] if passed else []
    return found + [
        Finding("self-test", BROKEN, f"on {device}, {name} {fault}; {cure}") for name, fault in faults.items() if fault
    ]


def _fault(case: Case, device: torch.device, backend: str) -> str | None:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        arguments = case.inputs(Maker(torch.device("cpu"), case.dtype))
    try:
        expected = _outcome(case.reference, _moved(arguments, torch.device("cpu"), torch.float64))
        with _forced(backend):
            actual = _outcome(case.ours, _moved(arguments, device, case.dtype))
    except Exception as error:  # One family's failure must not hide the state of the others.
        return f"raised {error!r}"
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return "gives other shapes than its reference"
    worst = torch.stack([(a - e).abs().max() / e.abs().max() for a, e in zip(actual, expected)]).max().item()
    return None if worst <= _TOLERANCE else f"differs from its reference by {worst:.1e} of the largest value"


def _moved(arguments: Sequence[Any], device: torch.device, dtype: torch.dtype) -> list[Any]:
    def move(tensor: Tensor) -> Tensor:
        moved = tensor.detach().to(device, dtype if tensor.is_floating_point() else tensor.dtype)
        return moved.requires_grad_(tensor.requires_grad)

    return [move(each) if isinstance(each, Tensor) else each for each in arguments]


def _outcome(function: Function, arguments: list[Any]) -> list[Tensor]:
    found = function(*arguments)
    results = [found] if isinstance(found, Tensor) else list(found)
    if results[0].requires_grad:
        weights = [torch.arange(each.numel(), dtype=torch.float64).cos().view(each.shape).to(each) for each in results]
        torch.autograd.backward(results, weights)
    gradients = [each.grad for each in arguments if isinstance(each, Tensor) and each.grad is not None]
    return [tensor.detach().to("cpu", torch.float64) for tensor in (*results, *gradients)]


@contextlib.contextmanager
def _forced(backend: str) -> Iterator[None]:
    """Left to themselves, inputs this small would go to torch's operators and prove nothing about the kernels."""
    before = os.environ.get("APOGEE_BACKEND")
    os.environ["APOGEE_BACKEND"] = backend
    try:
        yield
    finally:
        if before is None:
            del os.environ["APOGEE_BACKEND"]
        else:
            os.environ["APOGEE_BACKEND"] = before
