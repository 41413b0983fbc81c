"""Checks of derivatives that pass, beside torch's."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from apogee import testing
from apogee.cli.bench.job import Call, Job


def _layer(x: Tensor, weight: Tensor) -> Tensor:
    return functional.layer_norm(torch.tanh(x @ weight), weight.shape[1:])


def _setup(check: Callable[..., Any], shapes: Sequence[Sequence[int]], fast: bool, device: torch.device) -> Call:
    x, weight = (torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes)
    inputs = (x.requires_grad_(), (weight / len(weight) ** 0.5).requires_grad_())
    return lambda: check(_layer, inputs, fast_mode=fast)


def jobs(device: torch.device) -> Iterator[Job]:
    for name in ("gradcheck", "gradgradcheck"):
        checks = {"apogee": getattr(testing, name), "torch": getattr(torch.autograd, name)}
        for rows, width, fast in ((4, 6, False), (4, 6, True), (128, 128, True)):
            shapes = ((rows, width), (width, width))
            setups = {who: functools.partial(_setup, check, shapes, fast, device) for who, check in checks.items()}
            yield Job(name + "-fast" * fast, f"{rows}x{width}", 0, setups, calls=1)
