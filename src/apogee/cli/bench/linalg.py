"""The determinant's gradient and Hessian-vector product, at well-conditioned matrices."""

from __future__ import annotations

import functools
from typing import Callable, Iterator

import torch
from torch import Tensor

from apogee import linalg
from apogee.cli.bench.job import Call, Job

_SIZES = (3, 32, 256)


def _setup(det: Callable[[Tensor], Tensor], second: bool, n: int, device: torch.device) -> Call:
    noise, direction = torch.randn(2, n, n, dtype=torch.float64, device=device)
    matrix = (torch.eye(n, device=device) + 0.2 * noise / n**0.5).requires_grad_()

    def call() -> Tensor:
        (gradient,) = torch.autograd.grad(det(matrix), matrix, create_graph=second)
        return torch.autograd.grad(gradient, matrix, direction)[0] if second else gradient

    return call


def jobs(device: torch.device) -> Iterator[Job]:
    contenders = {"apogee": linalg.det, "torch": torch.linalg.det}
    for name, second in (("det-gradient", False), ("det-hvp", True)):
        for n in _SIZES:
            setups = {who: functools.partial(_setup, det, second, n, device) for who, det in contenders.items()}
            yield Job(name, f"{n}x{n}", 0, setups)
