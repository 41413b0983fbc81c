"""Giving one module another forward, in a way that survives copying, pickling and DataParallel."""

from __future__ import annotations

import contextlib
import functools
import types
from typing import Any, Callable, ContextManager, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torchs

from apogee._runtime.versions import has_dispatch_mode, is_compiling, is_tracing, is_transforming

REPLICATE = "_replicate_for_data_parallel"
_PREFIX = f"{__package__}."
_ACCELERATES = "_old_forward"  # accelerate's hooks own `forward`, and call this


class Look(NamedTuple):
    """What a module was when it was examined. Once that changes, it runs its own code again."""

    kind: Any
    attributes: dict[str, Any]

    def fits(self, module: Any) -> bool:
        """A class that only adds to the old one will do, as FSDP's does."""
        same_code = type(module) is self.kind or getattr(type(module), "forward", None) is self.kind.forward
        return same_code and (not self.attributes or self.attributes.items() <= module.__dict__.items())


def look_of(module: nn.Module, followed: Any = None) -> Look:
    """`followed` names an attribute that our forward reads at each call."""
    public = {name: x for name, x in vars(module).items() if name[0] != "_" and name not in ("training", "forward")}
    switches = {name: x for name, x in public.items() if isinstance(x, (int, float, str, type(None))) or callable(x)}
    return Look(type(module), {name: x for name, x in switches.items() if name != followed})


def _slot(module: nn.Module) -> str:
    return _ACCELERATES if "_hf_hook" in vars(module) and _ACCELERATES in vars(module) else "forward"


def _is_ours(function: Any) -> bool:
    return type(function) is functools.partial and str(getattr(function.func, "__module__", "")).startswith(_PREFIX)


def obstacle(module: nn.Module) -> str | None:
    """Why the module cannot get another forward, or None."""
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript"
    held = vars(module).get(_slot(module))
    if _is_ours(held):
        return "it is patched already"
    is_own = held is None or (getattr(held, "__func__", None) is type(module).forward and held.__self__ is module)
    return None if is_own else "something else has replaced its forward"


def bind(module: nn.Module, function: Callable[..., Any], settings: Any) -> None:
    """A closure would keep the old module in a copy, and a bound method would unpickle as the class's own."""
    vars(module)[_slot(module)] = functools.partial(function, module, settings)
    vars(module).setdefault(REPLICATE, functools.partial(_replicate, module))


def unbind(module: nn.Module) -> bool:
    slot, attributes = _slot(module), vars(module)
    if not _is_ours(attributes.get(slot)):
        return False
    if slot == _ACCELERATES:
        attributes[slot] = types.MethodType(type(module).forward, module)
    else:
        del attributes[slot]
    if _is_ours(attributes.get(REPLICATE)):
        del attributes[REPLICATE]
    return True


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel's replicas copy the module's attributes, which would stay bound to the original."""
    replica = getattr(type(module), REPLICATE)(module)
    for name, held in vars(module).items():
        if _is_ours(held):
            vars(replica)[name] = functools.partial(held.func, replica, *held.args[1:])
    return replica


def is_watched() -> bool:
    """Compilers, exporters and torch.func get the module's own code."""
    return is_compiling() or is_tracing() or is_transforming()


def is_ordinary(tensor: Any) -> bool:
    """Not sharded, quantised or nested."""
    return (type(tensor) is Tensor or type(tensor) is nn.Parameter) and not getattr(tensor, "is_nested", False)


def has_hooks(module: nn.Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    everyones = torchs._global_forward_hooks or torchs._global_forward_pre_hooks or torchs._global_backward_hooks
    return bool(own or everyones or vars(module).get("_backward_pre_hooks") or "_hf_hook" in vars(module))


def is_bare_linear(module: Any) -> bool:
    """Whether calling the module only multiplies by its weight and adds its bias. amp's O1 replaces the function."""
    if type(module) is not nn.Linear or has_hooks(module) or nn.functional.linear is not torch._C._nn.linear:
        return False
    held = vars(module).get("forward")
    return (held is None or _is_ours(held)) and is_ordinary(module.weight)


def outside_dispatch_modes() -> ContextManager[Any]:
    """Selective checkpointing expects each call to run the same operators."""
    return torch.utils._python_dispatch._disable_current_modes() if has_dispatch_mode() else contextlib.nullcontext()
