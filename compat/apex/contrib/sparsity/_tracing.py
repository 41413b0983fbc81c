"""A model's graphs from torch.fx, for each way in which it may be called. The model itself stays untouched."""

from __future__ import annotations

import copy
import inspect
from typing import Any, Iterator, NamedTuple

import torch
from torch import fx, nn


class Trace(NamedTuple):
    root: nn.Module  # a copy of the model, with the model's own tensors
    graph: fx.Graph
    kept: list[fx.Node]  # what the forward pass left in attributes, for others to read


def is_intercepted(module: nn.Module) -> bool:
    """Whether code that a trace cannot follow sees this module's inputs or results."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_layer = bool(m._parameters or m._buffers) and not m._modules
        return is_layer or is_intercepted(m) or super().is_leaf_module(m, module_qualified_name)


def _stand_in(module: Any) -> Any:
    if module is None or isinstance(module, torch.jit.ScriptModule):
        return module
    twin = object.__new__(type(module))
    vars(twin).update({k: copy.copy(v) if isinstance(v, (list, dict)) else v for k, v in vars(module).items()})
    twin._modules.update({name: _stand_in(child) for name, child in module._modules.items()})
    return twin


def _proxies(module: nn.Module) -> Iterator[fx.Node]:
    for value in vars(module).values():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
        yield from (item.node for item in items if isinstance(item, fx.Proxy))


def traces(model: nn.Module) -> list[Trace]:
    """In training and in evaluation, with the optional arguments and without."""
    if "forward" in vars(model):
        raise fx.proxy.TraceError("its forward method has been replaced, as amp.initialize does")
    arguments = inspect.signature(model.forward).parameters.values()
    defaults = {each.name: each.default for each in arguments if each.default is not each.empty}
    found = []
    for is_training in (True, False):
        for given in ({}, defaults) if defaults else ({},):
            root = _stand_in(model)
            for module in root.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    module.training = is_training
            with torch.random.fork_rng([]):
                graph = _Tracer().trace(root, given or None)
            found.append(Trace(root, graph, [node for module in root.modules() for node in _proxies(module)]))
    return found
