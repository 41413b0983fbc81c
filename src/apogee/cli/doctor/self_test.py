"""Runs each case on a device, and compares its result and gradients with the reference in float64 on the CPU."""

from __future__ import annotations

import contextlib
import os
from typing import Iterator

import torch
from torch import Tensor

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
    generator = torch.Generator().manual_seed(0)
    arguments = [torch.randn(shape, generator=generator) for shape in case.shapes]
    try:
        expected = _outcome(case.reference, [argument.double() for argument in arguments])
        with _forced(backend):
            actual = _outcome(case.ours, [argument.to(device, case.dtype) for argument in arguments])
    except Exception as error:  # One family's failure must not hide the state of the others.
        return f"raised {error!r}"
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return "gives other shapes than its reference"
    worst = torch.stack([(a - e).abs().max() / e.abs().max() for a, e in zip(actual, expected)]).max().item()
    return None if worst <= _TOLERANCE else f"differs from its reference by {worst:.1e} of the largest value"


def _outcome(function: Function, arguments: list[Tensor]) -> list[Tensor]:
    result = function(*(argument.requires_grad_() for argument in arguments))
    if result.requires_grad:
        result.backward(torch.arange(result.numel(), dtype=torch.float64).cos().view(result.shape).to(result))
    gradients = [argument.grad for argument in arguments if argument.grad is not None]
    return [tensor.detach().to("cpu", torch.float64) for tensor in (result, *gradients)]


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
