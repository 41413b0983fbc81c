from __future__ import annotations

import functools
from typing import Any, Sequence

import torch
from torch import Tensor, nn


class Reparameterization:
    """A forward pre-hook that computes the weight `name` of `module`. A subclass gives the first two methods."""

    def __init__(self, name: str, dim: Any, module: nn.Module, retain_forward: bool = True) -> None:
        self.name, self.dim, self.module, self.retain_forward = name, dim, module, retain_forward
        self.reparameterization_names: Sequence[str] = []
        self.evaluated, self.backward_hook_key = False, None

    def reparameterize(self, name: str, weight: Tensor, dim: Any) -> tuple[Sequence[str], Sequence[Tensor]]:
        """The names and the parameters that take the weight's place."""
        raise NotImplementedError

    def compute_weight(self, module: nn.Module | None = None, name: str | None = None) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def get_module_and_name(module: nn.Module, name: str) -> tuple[Any, Any]:
        """The owner of a dotted name, and the name's last part."""
        *path, last = name.split(".")
        return (functools.reduce(getattr, path, module), last) if name else (None, None)

    @staticmethod
    def apply(
        module: nn.Module,
        name: str,
        dim: Any,
        reparameterization: type[Reparameterization] | None = None,
        hook_child: bool = True,
    ) -> Reparameterization | None:
        """The new hook, or None if the parameter is one of those that are skipped."""
        owner, last = Reparameterization.get_module_and_name(module, name)
        if owner is None or isinstance(owner, (nn.Embedding, nn.EmbeddingBag)):
            return None
        weight = getattr(owner, last)
        if weight is None or weight.dim() < 2:
            return None
        if last not in owner._parameters:
            raise ValueError(f"{name!r} is not a parameter. Is it a buffer, or reparameterized already?")
        host, path = _host(module, name) if hook_child else (module, name)
        hook = (reparameterization or Reparameterization)(path, dim, host)
        hook.reparameterization_names, params = hook.reparameterize(last, weight, dim)
        delattr(owner, last)
        for own, param in zip(hook.reparameterization_names, params):
            owner.register_parameter(own, param if weight.requires_grad else param.requires_grad_(False))
        host.register_forward_pre_hook(hook)
        # With its graph, so that training through an owner that is never called fails rather than stands still.
        with torch.enable_grad():
            hook(host, ())
        computed = getattr(owner, last)
        if not computed.is_leaf:  # which torch would refuse to copy
            computed.__deepcopy__ = functools.partial(_copy_of, computed.detach())
        return hook

    def get_params(self, module: nn.Module) -> list[Tensor]:
        return [getattr(module, name) for name in self.reparameterization_names]

    def remove(self, module: nn.Module) -> None:
        """Put back a plain parameter with the present value. The caller drops the hook."""
        owner, last = self.get_module_and_name(module, self.name)
        is_trained = any(param.requires_grad for param in self.get_params(owner))
        weight = nn.Parameter(self.compute_weight(owner, last).detach(), is_trained)
        for name in (*self.reparameterization_names, last):
            delattr(owner, name)
        setattr(owner, last, weight)

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        owner, last = self.get_module_and_name(module, self.name)
        setattr(owner, last, self.compute_weight(owner, last))
        self.evaluated = True

    def backward_hook(self, module: nn.Module, grad_input: Any, grad_output: Any) -> None:
        self.evaluated = False


def _copy_of(tensor: Tensor, memo: Any) -> Tensor:
    return tensor.clone()


def _host(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The nearest module that is called before the weight is read, and the weight's name there."""
    parts = name.split(".")
    for depth in range(len(parts) - 1, 0, -1):
        parent, child = Reparameterization.get_module_and_name(module, ".".join(parts[:depth]))
        host = getattr(parent, child)
        is_never_called = isinstance(host, (nn.ParameterList, nn.ParameterDict, nn.ModuleList, nn.ModuleDict))
        if not (is_never_called or isinstance(parent, nn.MultiheadAttention)):
            return host, ".".join(parts[depth:])
    return module, name


def hooks_in(module: nn.Module) -> list[tuple[nn.Module, int, Reparameterization]]:
    """Each reparameterization in the tree, with the module that it is hooked on and its key there."""
    hooks = [(host, key, hook) for host in module.modules() for key, hook in host._forward_pre_hooks.items()]
    return [(host, key, hook) for host, key, hook in hooks if isinstance(hook, Reparameterization)]


def sources_in(module: nn.Module) -> set[tuple[nn.Module, str]]:
    """The parameters that weights are computed from, as (owner, name)."""
    return {
        (hook.get_module_and_name(host, hook.name)[0], name)
        for host, _, hook in hooks_in(module)
        for name in hook.reparameterization_names
    }
