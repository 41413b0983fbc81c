"""Gated MLPs: down(activation(gate(x)) * up(x)), also with gate and up from one projection."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor, nn

from apogee._ops.gated import gated, gated_linear
from apogee._ops.gated.reference import ACTIVATIONS
from apogee._patch import binding, probing
from apogee._runtime.tensors import FLOATS
from apogee._runtime.versions import autocast_dtype

KIND = "gated MLP"
_WIDTH = 8  # of the stand-in's input and output


class Settings(NamedTuple):
    inputs: tuple[str, ...]  # the names of the projections: gate and up, or one for both
    down: str
    activation: int
    others: tuple[tuple[str, binding.Look], ...]  # the children that our forward passes over
    look: binding.Look
    casts: bool  # the product to the dtype of the last weight, as T5 does, which keeps that one in float32


def _projections(module: nn.Module) -> dict[str, tuple[int, int]]:
    """Also those that LoRA has wrapped, or that are quantised."""
    children = [(name, child) for name, child in module._modules.items() if hasattr(child, "out_features")]
    return {name: (getattr(child, "in_features", 0), child.out_features) for name, child in children}  # type: ignore[union-attr,misc]


def _wirings(module: nn.Module) -> Iterator[tuple[tuple[str, ...], str]]:
    sizes = _projections(module)
    for *inputs, down in itertools.permutations(sizes) if len(sizes) in (2, 3) else ():
        if {sizes[name] for name in inputs} == {(sizes[inputs[0]][0], sizes[down][0] * 2 // len(inputs))}:
            yield tuple(inputs), down


def is_candidate(module: nn.Module) -> bool:
    projections = _projections(module)
    others = [child for name, child in module.named_children() if name not in projections]
    has_more = module._parameters or module._buffers or any(child._modules for child in others)
    return not has_more and not any(child._parameters for child in others) and any(_wirings(module))


def _linear(inputs: int, outputs: int) -> nn.Module:
    layer = nn.Linear(inputs, outputs, device="meta")
    return probing.stand_in(layer, lambda tensor: probing.random(*tensor.shape, scale=inputs**-0.5))


def examine(module: nn.Module) -> Any:
    sizes = _projections(module)
    others = tuple((name, binding.look_of(child)) for name, child in module.named_children() if name not in sizes)
    for inputs, down in _wirings(module):
        children = {name: _linear(_WIDTH, sizes[name][1]) for name in inputs}
        twin = probing.stand_in(module, lambda tensor: tensor, {**children, down: _linear(sizes[down][0], _WIDTH)})
        trials = []
        for index, scale in enumerate(probing.SCALES):
            x = probing.random(*(2, 3)[index % 2 :], _WIDTH, scale=scale)
            try:
                trials.append((x, probing.outcome(twin.train(index != 1).forward, [x], list(twin.parameters()))))
            except RuntimeError:  # the widths do not fit this wiring
                break
        for activation in ACTIVATIONS.values() if len(trials) == len(probing.SCALES) else ():
            settings = Settings(inputs, down, activation, others, binding.look_of(module), False)
            ours = functools.partial(_apart, gated.by_formula, twin, settings)
            if all(probing.agree(probing.outcome(ours, [x], list(twin.parameters())), theirs) for x, theirs in trials):
                return forward, settings._replace(casts=_casts(twin, down))
    return probing.DIFFERS


def _casts(twin: nn.Module, down: str) -> bool:
    weights = getattr(twin, down)._parameters
    weights.update({name: each.double() for name, each in weights.items()})
    try:
        twin.forward(probing.random(2, _WIDTH))
    except RuntimeError:  # the dtypes differ
        return False
    return True


def _gate_and_up(module: nn.Module, settings: Settings, x: Tensor) -> tuple[Any, Any]:
    """The projections are called as modules, so that LoRA and hooks stay."""
    gate = getattr(module, settings.inputs[0])(x)
    return gate, getattr(module, settings.inputs[1])(x) if len(settings.inputs) == 2 else None


def _apart(op: Callable[..., Tensor], module: nn.Module, settings: Settings, x: Tensor) -> Tensor:
    return getattr(module, settings.down)(op(*_gate_and_up(module, settings, x), settings.activation))


def _can_pass_over(child: Any, look: binding.Look) -> bool:
    return look.fits(child) and "forward" not in child.__dict__ and not binding.has_hooks(child)


def _would_cast(module: nn.Module, settings: Settings, x: Tensor) -> bool:
    weights = [getattr(module, name).weight for name in (settings.inputs[0], settings.down)]
    are_alike = all(getattr(weight, "dtype", None) is x.dtype for weight in weights)
    return not are_alike and autocast_dtype(x.device.type) is None


def forward(module: Any, settings: Settings, *args: Any, **kwargs: Any) -> Any:
    is_usual = len(args) == 1 and not kwargs and not binding.is_watched() and binding.is_ordinary(args[0])
    if not (
        is_usual
        and args[0].dtype in FLOATS
        and settings.look.fits(module)
        and not (settings.casts and _would_cast(module, settings, args[0]))
        and all(_can_pass_over(module._modules.get(n), k) for n, k in settings.others)
    ):
        return type(module).forward(module, *args, **kwargs)
    down, (gate, up) = getattr(module, settings.down), _gate_and_up(module, settings, args[0])
    if up is not None and up.dtype is not gate.dtype:  # as when only one has an adapter in float32
        gate, up = (each.to(torch.promote_types(gate.dtype, up.dtype)) for each in (gate, up))
    if binding.is_bare_linear(down) and down.weight.requires_grad:  # which would keep the activation's output
        return gated_linear(gate, up, down.weight, down.bias, settings.activation)
    return down(gated(gate, up, settings.activation))
