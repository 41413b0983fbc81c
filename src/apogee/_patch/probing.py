"""Trying a module's code on stand-ins, beside its replacement."""

from __future__ import annotations

import contextlib
import copy
import warnings
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from apogee._patch import binding
from apogee._runtime.versions import without_autocast

CPU = torch.device("cpu")
# Tiny inputs show where eps sits, and large ones show clamps.
SCALES = (1.0, 3e-3, 1e-5, 300.0, 1e5)
DIFFERS = "it computes something else"

_TOLERANCE = 2e-4  # of the largest value. The two GELUs differ by more.
_BOUND_TO_THE_ORIGINAL = ("forward", "_old_forward", "_hf_hook", binding.REPLICATE)


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """And with the same outcome in whatever mode the caller is."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():  # noqa: SIM117
        with without_autocast("cpu"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)
            yield


def verdict_of(examine: Callable[[nn.Module], Any], module: nn.Module) -> Any:
    try:
        return examine(module)
    except Exception as error:  # The module's own code may fail in any way. The report says so.
        return f"it does not run on a small input ({describe(error)})"


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:80]}"


def random(*shape: int, scale: float = 1.0) -> Tensor:
    """With a mean that is not zero."""
    return ((torch.randn(shape, dtype=torch.float32, device=CPU) + 0.5) * scale).requires_grad_()


def stand_in(module: nn.Module, make: Callable[[Tensor], Tensor], children: Mapping[str, Any] | None = None) -> Any:
    """A copy without hooks, and with tensors from `make`: real ones may be sharded, and fresh ones hide much."""
    twin = object.__new__(type(module))
    own = {name: value for name, value in vars(module).items() if name not in _BOUND_TO_THE_ORIGINAL}
    vars(twin).update({name: copy.copy(x) if type(x) in (list, dict, set) else x for name, x in own.items()})
    vars(twin).update(vars(nn.Module()), training=module.training)
    for held, new in ((module._parameters, twin._parameters), (module._buffers, twin._buffers)):
        new.update({name: None if tensor is None else make(tensor) for name, tensor in held.items()})  # type: ignore[misc]
    for name, child in module._modules.items():
        twin._modules[name] = (
            children[name] if children and name in children else child if child is None else stand_in(child, make)
        )
    vars(twin)["_compiled_call_impl"] = twin.forward  # past the hooks that a user has put on all modules
    return twin


def outcome(function: Callable[..., Any], inputs: Sequence[Tensor], parameters: Sequence[Tensor] = ()) -> list[Any]:
    """The outputs, and the gradients of the inputs and the parameters. A rare dropout shows only in its draws."""
    before = torch.get_rng_state()
    found = function(*(each.clone() for each in inputs))
    manner = (type(found), torch.equal(before, torch.get_rng_state()))
    outputs = list(found) if isinstance(found, tuple) else [found]
    weights = [torch.arange(each.numel(), device=CPU).float().cos().view(each.shape) for each in outputs]
    leaves = [each for each in (*inputs, *parameters) if each.requires_grad]
    return [manner, *outputs, *torch.autograd.grad(outputs, leaves, weights, allow_unused=True)]


def agree(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    return len(ours) == len(theirs) and ours[0] == theirs[0] and all(map(_is_close, ours[1:], theirs[1:]))


def _is_close(ours: Tensor | None, theirs: Tensor | None) -> bool:
    if ours is None or theirs is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return ours is theirs
    return bool((ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max())
