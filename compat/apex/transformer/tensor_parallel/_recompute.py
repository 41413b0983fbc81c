"""Activation checkpointing that replays the tracker's random streams too."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from apex.transformer._device import autocast
from apex.transformer.tensor_parallel._streams import _set_cuda_rng_state, device_rng_state, get_cuda_rng_tracker
from apogee._runtime.versions import autocast_dtype


class _Circumstances:
    """The random states and autocast settings of this moment."""

    def __init__(self) -> None:
        self.host, self.device = torch.get_rng_state(), device_rng_state()
        self.streams = get_cuda_rng_tracker().get_states()
        self.casts = {kind: autocast_dtype(kind) for kind in ("cpu", "cuda")}

    def restore_random_states(self) -> None:
        torch.set_rng_state(self.host)
        _set_cuda_rng_state(self.device)
        get_cuda_rng_tracker().set_states(self.streams)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        now = _Circumstances()
        with contextlib.ExitStack() as stack:
            stack.callback(now.restore_random_states)
            self.restore_random_states()
            for kind, dtype in self.casts.items():
                if dtype != now.casts[kind]:
                    stack.enter_context(autocast(kind, dtype))
            yield


class CheckpointFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run_function: Callable[..., Any], distribute_saved_activations: bool, *args: Any) -> Any:
        ctx.function, ctx.circumstances = run_function, _Circumstances()
        ctx.others = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
        ctx.set_materialize_grads(False)
        outputs = run_function(*args)
        if any(ctx.circumstances.casts.values()):
            torch.clear_autocast_cache()  # weights that were cast without a graph would get no gradient later
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if not torch.autograd._is_checkpoint_valid():
            raise RuntimeError("checkpoint works with .backward(), not with torch.autograd.grad or `inputs=`.")
        leaves = [None if x is None else x.detach().requires_grad_(x.requires_grad) for x in ctx.saved_tensors]
        with ctx.circumstances.again(), torch.enable_grad():
            outputs = ctx.function(*(other if x is None else x for x, other in zip(leaves, ctx.others)))
        pairs = zip(outputs if isinstance(outputs, tuple) else [outputs], grads)
        used = [(output, grad) for output, grad in pairs if grad is not None and output.requires_grad]
        if used:
            torch.autograd.backward(*zip(*used))
        return (None, None, *(None if x is None else x.grad for x in leaves))


def checkpoint(function: Callable[..., Any], distribute_saved_activations: bool, *args: Any) -> Any:
    """`function(*args)`, which keeps only its arguments, and runs again in backward. The flag has no effect."""
    structures = []

    def flat(_: Tensor, *args: Any) -> tuple[Any, ...]:  # autograd does not look into lists and dicts
        outputs, structure = tree_flatten(function(*args))
        structures.append(structure)
        return tuple(outputs)

    # If no argument needed a gradient, backward would never reach the parameters that `function` uses.
    needs_grad = torch.empty(0, requires_grad=True)
    outputs = CheckpointFunction.apply(flat, distribute_saved_activations, needs_grad, *args)
    return tree_unflatten(list(outputs), structures[0])
