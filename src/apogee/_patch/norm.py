"""LayerNorm and RMSNorm modules, under any name."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor, nn

from apogee._ops.layer_norm import default_eps, norm
from apogee._ops.layer_norm.aten import MOST_CAST
from apogee._patch import binding, probing
from apogee._runtime.tensors import FLOATS
from apogee._runtime.versions import autocast_dtype

KIND = "norm"
_USUAL_EPS = (1e-5, 1e-6, 1e-8, 1e-12)
_BATCHES = ((3,), (2, 3), (2, 1, 3))


class Settings(NamedTuple):
    rms: bool
    plus_one: bool
    eps: Any  # the name of the attribute that holds it, or else the number
    ranks: tuple[int, ...]  # of the inputs on which it agreed
    dtypes: dict[Any, torch.dtype]  # of the module's own results, as calls have shown them
    look: binding.Look
    parameters: tuple[str, ...]  # pruning and parametrizing move them elsewhere
    narrows: bool = False  # only matrix products read the output, so it may have autocast's dtype


def is_candidate(module: nn.Module) -> bool:
    if module._modules or module._buffers or not set(module._parameters) <= {"weight", "bias"}:
        return False
    if type(module).__module__.startswith(("apogee.", "apex.")) or hasattr(module, "num_groups"):
        return False
    return "norm" in type(module).__name__.lower() or any("eps" in name for name in vars(module))


def _shape_of(module: Any) -> tuple[int, ...] | None:
    """None where it follows the input."""
    weight = getattr(module, "weight", None)
    shape = getattr(module, "normalized_shape", None) if weight is None else weight.shape
    return None if shape is None else (shape,) if isinstance(shape, int) else tuple(shape)


def _compute(op: Callable[..., Tensor], module: Any, settings: Settings, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Everything is read at each call, since PEFT and others replace it."""
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    eps = getattr(module, settings.eps) if type(settings.eps) is str else settings.eps
    shape = (_shape_of(module) or x.shape[-1:]) if weight is None else weight.shape
    eps = default_eps(x) if eps is None else float(eps)
    return op(x, weight, bias, shape, eps, settings.rms, settings.plus_one, dtype, x.dtype)


def examine(module: nn.Module) -> Any:
    shape = _shape_of(module) or (24,)
    if min(shape) < 2 or torch.Size(shape).numel() > 2**20:  # a size of 1 is there to broadcast
        return f"its weight has the shape {list(shape)}"
    for name in (name for name, value in vars(module).items() if isinstance(value, Tensor)):
        return f"its tensor {name!r} is no parameter"
    twins = [probing.stand_in(module, lambda t, s=s: probing.random(*t.shape, scale=s)) for s in (1.0, 1e4)]  # type: ignore[misc]
    twins[0].training, twins[1].training = True, False
    trials, failure = [], None
    for index, scale in enumerate(probing.SCALES * 2):
        twin, x = twins[index % 2], probing.random(*_BATCHES[index % 3], *shape, scale=scale)
        try:
            trials.append((twin, x, probing.outcome(twin.forward, [x], list(twin.parameters()))))
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:  # it takes no input of this rank
            failure = error
    if failure is not None and len(trials) < len(probing.SCALES):
        raise failure
    ranks = tuple(sorted({x.dim() for _, x, _ in trials}))
    names = [
        name for name, value in vars(module).items() if "eps" in name and isinstance(value, (float, int, type(None)))
    ]
    for eps, rms, plus_one in itertools.product([*names, *_USUAL_EPS], (True, False), (False, True)):
        settings = Settings(rms, plus_one, eps, ranks, {}, binding.look_of(module, eps), tuple(module._parameters))
        if all(probing.agree(_our_outcome(twin, settings, x), theirs) for twin, x, theirs in trials):
            return forward, settings
    return probing.DIFFERS


def _our_outcome(twin: nn.Module, settings: Settings, x: Tensor) -> list[Any]:
    compute = functools.partial(_compute, norm.by_formula, twin, settings, dtype=x.dtype)
    return probing.outcome(compute, [x], list(twin.parameters()))


def _is_as_examined(module: nn.Module, settings: Settings) -> bool:
    return tuple(module._parameters) == settings.parameters and settings.look.fits(module)


def _gains_nothing(module: nn.Module, x: Any) -> bool:
    """On a small input we would call the same operator as torch's own module, and only add to the host's work."""
    is_torchs = type(module) is nn.LayerNorm and type(x) is Tensor and x.is_cuda
    return is_torchs and x.numel() < MOST_CAST and norm.prefers_torch(x)


def forward(module: Any, settings: Settings, *args: Any, **kwargs: Any) -> Any:
    is_plain_call = not kwargs and len(args) == 1 and not binding.is_watched()
    if not is_plain_call or _gains_nothing(module, args[0]) or not _is_as_examined(module, settings):
        return type(module).forward(module, *args, **kwargs)
    x, weight = args[0], module._parameters.get("weight")
    is_usual = binding.is_ordinary(x) and (weight is None or binding.is_ordinary(weight))
    if not is_usual or x.dim() not in settings.ranks or x.dtype not in FLOATS:
        return type(module).forward(module, x)
    cast = autocast_dtype("cuda" if x.is_cuda else x.device.type)
    key = (x.is_cuda, x.dtype, None if weight is None else weight.dtype, cast)
    dtype = settings.dtypes.get(key) or settings.dtypes.setdefault(key, _own_dtype(module, x))
    if settings.narrows and cast is not None and dtype is torch.float32 and not binding.has_hooks(module):
        dtype = cast
    return _compute(norm, module, settings, x, dtype)


def _own_dtype(module: nn.Module, x: Tensor) -> torch.dtype:
    """Families differ in where they cast, and autocast adds casts of its own."""
    shape = _shape_of(module) or x.shape[-1:]
    with torch.no_grad(), binding.outside_dispatch_modes():
        return type(module).forward(module, x.new_ones(*[1] * (x.dim() - len(shape)), *shape)).dtype
