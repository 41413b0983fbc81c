"""Weights that are computed from other parameters before each call of their module."""

from __future__ import annotations

from typing import Any

from torch import nn

from apex.reparameterization.reparameterization import Reparameterization, hooks_in, sources_in
from apex.reparameterization.weight_norm import WeightNorm


def apply_reparameterization(
    module: nn.Module,
    reparameterization: type[Reparameterization] | None = None,
    name: str = "",
    dim: Any = 0,
    hook_child: bool = True,
) -> nn.Module:
    """Of the parameter with this dotted name, or of all. It skips embeddings, and those of fewer than two dimensions.

    With `hook_child` the weight is computed when its own module is called, and else when `module` is.
    """
    if reparameterization is None:
        raise AssertionError("apply_reparameterization needs a subclass of Reparameterization.")
    taken = sources_in(module)
    every = [
        f"{path}.{own}".lstrip(".")
        for path, owner in module.named_modules()
        for own, _ in owner.named_parameters(recurse=False)
        if (owner, own) not in taken
    ]
    for each in [name] if name else every:
        reparameterization.apply(module, each, dim, reparameterization, hook_child)
    return module


def remove_reparameterization(
    module: nn.Module,
    reparameterization: type[Reparameterization] = Reparameterization,
    name: str = "",
    remove_all: bool = False,
) -> nn.Module:
    """Put back plain parameters: the named one; with `remove_all` those hooked on `module` itself; else all."""
    found = [(host, key, hook) for host, key, hook in hooks_in(module) if isinstance(hook, reparameterization)]
    if remove_all:
        found = [(host, key, hook) for host, key, hook in found if host is module]
    elif name:
        target = Reparameterization.get_module_and_name(module, name)
        found = [(host, key, hook) for host, key, hook in found if hook.get_module_and_name(host, hook.name) == target]
        if not found:
            raise ValueError(f"{name!r} has no {reparameterization.__name__} in this {type(module).__name__}.")
    for host, key, hook in found:
        hook.remove(host)
        del host._forward_pre_hooks[key]
    return module


def apply_weight_norm(module: nn.Module, name: str = "", dim: int | None = 0, hook_child: bool = True) -> nn.Module:
    return apply_reparameterization(module, WeightNorm, name, dim, hook_child)


def remove_weight_norm(module: nn.Module, name: str = "", remove_all: bool = False) -> nn.Module:
    return remove_reparameterization(module, WeightNorm, name, remove_all)
