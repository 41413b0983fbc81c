"""What the benchmarks of differentiable ops share."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from apogee._runtime.versions import TORCH
from apogee.cli.bench.job import Call, Job

Function = Callable[..., Tensor]
MakeInputs = Callable[[], Sequence[Any]]


def with_torch_peers(ours: Function, eager: Function, device: torch.device) -> dict[str, Function]:
    """Ours, torch's, and on a GPU torch's under torch.compile."""
    functions = {"apogee": ours, "torch": eager}
    return {**functions, "torch.compile": eager} if device.type == "cuda" and TORCH >= (2, 1) else functions


def _setup(contender: str, function: Function, make_inputs: MakeInputs, with_backward: bool) -> Call:
    if contender == "torch.compile":
        function = torch.compile(function, dynamic=False)
    inputs = make_inputs()
    if not with_backward:
        return lambda: function(*inputs)
    leaves = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
    grad = torch.randn_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), leaves, grad)


def layer_jobs(
    name: str,
    size: str,
    functions: Mapping[str, Function],
    make_inputs: MakeInputs,
    both_bytes: int,
    forward_bytes: int | None = None,
) -> Iterator[Job]:
    """A job for forward plus backward, and one for the forward alone if its floor is given."""
    for suffix, with_backward, floor in (("fwd", False, forward_bytes), ("fwd+bwd", True, both_bytes)):
        if floor is not None:
            setups = {
                who: functools.partial(_setup, who, f, make_inputs, with_backward) for who, f in functions.items()
            }
            yield Job(f"{name}-{suffix}", size, floor, setups)
