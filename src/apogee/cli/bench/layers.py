"""The differentiable ops, at the sizes that their samples declare."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from apogee._ops.sample import Maker, Sample, Timed, all_samples
from apogee._runtime.versions import TORCH
from apogee.cli.bench.job import Call, Job
from apogee.cli.bench.one_rank import join_one_rank_group
from apogee.cli.bench.peers import peers_of

Function = Callable[..., Any]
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
    outputs = function(*inputs)
    grads = torch.randn_like(outputs) if isinstance(outputs, Tensor) else list(map(torch.randn_like, outputs))
    return lambda: torch.autograd.grad(function(*inputs), leaves, grads)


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
            entered = {who: f for who, f in functions.items() if with_backward or who != "torch.compile"}
            setups = {who: functools.partial(_setup, who, f, make_inputs, with_backward) for who, f in entered.items()}
            yield Job(f"{name}-{suffix}", size, floor, setups)


def _vocab_parallel_loss(logits: Tensor, labels: Tensor) -> Tensor:
    transformer = importlib.import_module("apex.transformer")  # it exists under Apex's name only
    if transformer.parallel_state.is_unitialized():
        join_one_rank_group(logits.device)
        transformer.parallel_state.initialize_model_parallel()
    return transformer.tensor_parallel.vocab_parallel_cross_entropy(logits, labels.clamp(min=0), 0.1)


def _jobs_of(sample: Sample, functions: Mapping[str, Function], device: torch.device) -> Iterator[Job]:
    on_cpu = [Timed("x".join(map(str, size)), size, torch.float32) for size in sample.on_cpu]
    timed = sample.on_gpu if device.type == "cuda" else on_cpu
    eager = {who: function for who, function in functions.items() if who != "torch.compile"}
    for label, size, dtype in timed:
        is_largest = label == max(timed, key=lambda each: torch.Size(each.size).numel()).label  # compiling is slow
        forward, both = None, 0
        if sample.moved_bytes is not None:
            forward, both = sample.moved_bytes(*sample.inputs(Maker(torch.device("meta"), dtype), *size))
        make_inputs = functools.partial(sample.inputs, Maker(device, dtype), *size)
        yield from layer_jobs(sample.name, label, functions if is_largest else eager, make_inputs, both, forward)


def jobs(device: torch.device) -> Iterator[Job]:
    for sample in all_samples():
        torchs = with_torch_peers(sample.ours, sample.torchs, device) if sample.times_torch else {"apogee": sample.ours}
        yield from _jobs_of(sample, {**torchs, **peers_of(sample.name, device)}, device)
        if sample.name == "smoothed_cross_entropy":
            one_shard = {"apogee": _vocab_parallel_loss, "torch": sample.torchs}
            yield from _jobs_of(sample._replace(name="vocab_parallel_loss"), one_shard, device)
