"""Logits that hold their hidden states and their weight, and no values.

Scaling, soft-capping, casting and picking rows are noted, and `cross_entropy` then runs the fused loss. So the model's
own code does the shift and the divisor. Anything else computes the logits once, and works on those from then on.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from typing import Any, Callable, NamedTuple, Optional, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from apogee._runtime.tensors import is_plain
from apogee._runtime.versions import autocast_dtype, eager_only, without_autocast
from apogee.nn import functional

_PROPERTIES = "shape dtype device requires_grad ndim layout is_cuda is_cpu is_meta is_sparse is_nested is_leaf"
_METADATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
_METADATA |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.element_size, Tensor.get_device}
_METADATA |= {Tensor.is_floating_point, torch.is_floating_point, Tensor.is_complex}
_IDENTITY = {Tensor.__hash__, Tensor._base.__get__}  # type: ignore[union-attr]
# These hook every output of a forward to learn when the backward starts, and the loss tells them that too.
_SHARDING_LIBRARIES = ("torch.", "apogee.", "deepspeed.", "fairscale.")
_CURE = "pass the head's name to apogee.patch in `skip`."


def _saving_hooks() -> Any:
    """Those in force. Each region of `checkpoint` has its own."""
    find = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return None if find is None else find(True)


def _unpack(saved: tuple[Tensor, int]) -> Tensor:
    if saved[0]._version != saved[1]:  # under hooks, autograd does not look
        raise RuntimeError("A tensor that the gradient of the logits needs has been modified by an inplace operation.")
    return saved[0]


def _history(plain: Tensor) -> Any:
    """It changes with each write that autograd records, also through a view."""
    return (plain if plain._base is None else plain._base).grad_fn


class _Family:
    """The logits of one call of the head, and all that was derived from them."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        self._sources = [(each, each._version) for each in (hidden, weight, bias) if each is not None]
        self.members: list[weakref.ref[DeferredLogits]] = []  # in the order of their birth
        self.may_fuse, self.has_fused = True, False
        self._hooks_at_birth = _saving_hooks()

    def is_in_other_region(self) -> bool:
        """A checkpoint that was given these logits runs twice, and must save the same tensors each time."""
        return _saving_hooks() not in (None, self._hooks_at_birth)

    def require_unchanged(self) -> None:
        if any(tensor._version != version or not is_plain(tensor) for tensor, version in self._sources):
            raise RuntimeError(
                "These logits can no longer be computed, since the head's weight or input has been changed or freed. "
                f"Read them earlier, or {_CURE}"
            )

    def compute(self) -> None:
        """All at once, so that a write to one reaches its views, and nothing else."""
        self.require_unchanged()
        self.may_fuse, waiting = False, [member() for member in self.members]
        apart = torch.autograd.graph.saved_tensors_hooks(lambda tensor: (tensor.detach(), tensor._version), _unpack)
        saving, kind = apart if self.is_in_other_region() else contextlib.nullcontext(), self.weight.device.type
        with torch.inference_mode(False), torch.enable_grad(), without_autocast(kind), saving:
            while waiting:
                member = waiting.pop(0)
                if member is not None and member._plain is None:
                    member._plain, member._make = member._make(), None
                    for hook in member._hooks:
                        member._plain.register_hook(hook)
                    member._way.history = _history(member._plain)


class _Way:
    """A gradient's way through a stand-in itself, which a user's own Function takes: it skips `__torch_function__`."""

    history: Any = None  # of the values that it leads to
    is_outdated = False

    def require_current(self) -> None:
        if self.is_outdated:
            raise RuntimeError(
                "An autograd.Function got these logits after a write to a view of them. "
                f"Give it `logits[...]`, or {_CURE}"
            )


class _Recipe(NamedTuple):
    """outer * tanh(inner * linear(hidden)), or without `outer` only the inner product."""

    hidden: Tensor
    dtype: torch.dtype
    inner: float = 1.0
    outer: Optional[float] = None


class _Defer(torch.autograd.Function):
    """The way to the head's operands."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, recipe: _Recipe, way: _Way) -> Tensor:
        ctx.operands, ctx.recipe, ctx.way = (hidden, weight, bias), recipe, way
        ctx.set_materialize_grads(False)
        shape = (*hidden.shape[:-1], weight.shape[0])
        return Tensor._make_wrapper_subclass(DeferredLogits, shape, dtype=recipe.dtype, device=hidden.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:  # type: ignore[override]
        if grad is None:
            return (None,) * 5
        ctx.way.require_current()
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            operands: list[Any] = [each if each is None else each.view_as(each) for each in ctx.operands]
            logits = torch._C._nn.linear(*operands).to(grad.dtype) * ctx.recipe.inner
            logits = logits if ctx.recipe.outer is None else logits.tanh() * ctx.recipe.outer
        asked = [each for each, wanted in zip(operands, ctx.needs_input_grad) if wanted]
        found = iter(torch.autograd.grad(logits, asked, grad, create_graph=differentiable))
        return tuple(next(found) if wanted else None for wanted in ctx.needs_input_grad)


class _Rejoin(torch.autograd.Function):
    """The way to the values, once these have been written or hooked."""

    @staticmethod
    def forward(ctx: Any, logits: DeferredLogits, plain: Tensor) -> Tensor:
        ctx.way = logits._way = _Way()
        ctx.way.history = _history(plain)
        ctx.mark_dirty(logits)
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        ctx.way.require_current()
        return None, grad


def _rejoin(logits: DeferredLogits) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        if logits.shape == logits._plain.shape and logits._plain.requires_grad:
            _Rejoin.apply(logits, logits._plain)
            logits._own_writes += 1


def _new(family: _Family, recipe: _Recipe, make: Callable[[], Tensor]) -> DeferredLogits:
    way = _Way()
    logits = _Defer.apply(recipe.hidden, family.weight, family.bias, recipe, way)
    vars(logits).update(_family=family, _recipe=recipe, _make=make, _plain=None, _hooks=[], _way=way, _own_writes=0)
    family.members.append(weakref.ref(logits))
    return logits


def defer(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    recipe = _Recipe(hidden, hidden.dtype)
    return _new(_Family(hidden, weight, bias), recipe, lambda: torch._C._nn.linear(hidden, weight, bias))


def _computed(logits: DeferredLogits) -> Any:
    if logits._plain is None:
        logits._family.compute()
    if torch.is_grad_enabled():
        with torch._C.DisableTorchFunctionSubclass():
            if logits._version != logits._own_writes:
                raise RuntimeError(f"An autograd.Function wrote to these logits. Give it `logits[...]`, or {_CURE}")
    elif _history(logits._plain) is not logits._way.history:  # the reader may be a Function's forward
        logits._way.is_outdated = True
    return logits._plain


def _deferred_in(*values: Any) -> list[DeferredLogits]:
    return [each for each in tree_flatten(values)[0] if isinstance(each, DeferredLogits)]


def _on_values(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(DeferredLogits, _computed, (args, kwargs or {}))
    return function(*args, **kwargs)


class DeferredLogits(Tensor):
    _family: _Family
    _recipe: _Recipe
    _make: Any
    _plain: Any
    _hooks: list[Any]
    _way: _Way
    _own_writes: int

    @classmethod
    @eager_only
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        logits, name = args[0] if args else None, getattr(function, "__name__", "")
        if isinstance(logits, cls) and _knows(logits, function):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        watches = isinstance(logits, cls) and name in ("register_hook", "retain_grad")
        for each in [args[0]] if watches else _gradients_asked_for(function, args, kwargs or {}):
            _require_gradient(each, *(args[1:] if watches else ()))
        if isinstance(logits, cls) and logits._plain is None:
            if name == "register_hook":
                return _register_hook(logits, *args[1:], **(kwargs or {}))
            if logits._family.may_fuse and torch.is_grad_enabled() and not logits._family.is_in_other_region():
                result = _stay_deferred(function, name, logits, args[1:], kwargs or {})
                if result is not None:
                    return result
        result = _on_values(function, args, kwargs)
        for family in {each._family for each in _deferred_in(args, kwargs)} if torch.is_grad_enabled() else ():
            for member in [reference() for reference in family.members]:
                if member is not None and (watches or _history(member._plain) is not member._way.history):
                    _rejoin(member)
        return result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(function, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _computed(self).__reduce_ex__(protocol)


def _knows(logits: DeferredLogits, function: Any) -> bool:
    """Whether the stand-in has the answer. Before the loss, whoever asks for the node may want to hook it."""
    asks_node = function == Tensor.grad_fn.__get__ and logits._family.has_fused  # type: ignore[union-attr]
    return function in _IDENTITY or (logits._plain is None and (function in _METADATA or asks_node))


def _gradients_asked_for(function: Any, args: Any, kwargs: dict[str, Any]) -> list[DeferredLogits]:
    if function is torch.autograd.grad or function is torch.autograd.backward:
        return _deferred_in(args[1:2], kwargs.get("inputs"))
    with torch._C.DisableTorchFunctionSubclass():  # an older `backward(inputs=...)` passes us by, but leaves a mark
        reads_grad = function == Tensor.grad.__get__  # type: ignore[union-attr]
        return [args[0]] if reads_grad and args[0].retains_grad else []


def _require_gradient(logits: DeferredLogits, hook: Any = None) -> None:
    origin = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    if logits._family.has_fused and not origin.startswith(_SHARDING_LIBRARIES):
        raise RuntimeError(
            "The loss was computed without these logits, so its gradient does not pass through them. "
            f"To see that gradient, {_CURE}"
        )


def _register_hook(logits: DeferredLogits, hook: Callable[[Tensor], Any]) -> Any:
    """From now on, a loss goes through the logits."""
    with torch._C.DisableTorchFunctionSubclass():
        handle = logits.register_hook(hook)
    hooks, key = handle.hooks_dict_ref(), handle.id
    logits._hooks.append(lambda grad: hook(grad) if key in hooks else None)  # type: ignore[operator]
    logits._family.may_fuse = False
    return handle


def _stay_deferred(
    function: Any, name: str, logits: DeferredLogits, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if function is torch.nn.functional.cross_entropy:
        return _fused_loss(logits, *args, **kwargs)
    recipe = None if kwargs else _next_recipe(name, logits._recipe, logits.shape, args)
    if recipe is None or recipe is logits._recipe:
        return None if recipe is None else logits
    return _new(logits._family, recipe, lambda: function(logits._plain, *args))


def _next_recipe(name: str, recipe: _Recipe, shape: torch.Size, args: Sequence[Any]) -> _Recipe | None:
    """The recipe after a method, itself if the method returns its own tensor, or None if that needs the values."""
    hidden = recipe.hidden
    operand: Any = args[0] if len(args) == 1 else None
    if name in ("mul", "__mul__", "__rmul__", "div", "__truediv__") and type(operand) in (int, float):
        factor = 1 / operand if "div" in name and operand else operand
        if not 0 < factor < math.inf:
            return None
        if recipe.outer is None:
            return recipe._replace(inner=recipe.inner * factor)
        return recipe._replace(outer=recipe.outer * factor)
    if name == "tanh" and recipe.outer is None:
        return recipe._replace(outer=1.0)
    if (name == "float" and not args) or (name == "to" and operand is torch.float32):
        is_exact = recipe.dtype is not torch.float64
        return recipe if recipe.dtype is torch.float32 else recipe._replace(dtype=torch.float32) if is_exact else None
    if name == "to" and isinstance(operand, (torch.dtype, torch.device)):
        return recipe if operand in (recipe.dtype, hidden.device) else None
    if name == "contiguous" and not args:
        return recipe._replace()
    if name in ("view", "reshape"):
        sizes = tuple(operand) if isinstance(operand, (tuple, list)) else tuple(args)
        if len(sizes) > 1 and all(type(size) is int for size in sizes):
            rows = math.prod(sizes[:-1])
            if sizes[-1] == shape[-1] or (sizes[-1] == -1 and rows * shape[-1] == shape.numel()):
                return recipe._replace(hidden=hidden.reshape(*sizes[:-1], hidden.shape[-1]))
    if name == "flatten" and len(args) == 2 and type(args[1]) is int and args[1] % len(shape) < len(shape) - 1:
        return recipe._replace(hidden=hidden.flatten(*args))
    if name == "__getitem__" and _picks_rows(operand if isinstance(operand, tuple) else (operand,), len(shape)):
        return recipe._replace(hidden=hidden[operand])
    return None


def _picks_rows(index: tuple[Any, ...], rank: int) -> bool:
    if not index or not all(each is Ellipsis or type(each) is slice for each in index):
        return False
    reaches_classes = Ellipsis in index or len(index) >= rank
    return not reaches_classes or index[-1] == slice(None) or (index[-1] is Ellipsis and len(index) <= rank)


def _fused_loss(
    logits: DeferredLogits, target: Tensor, weight: Any = None, size_average: Any = None, ignore_index: int = -100,
    reduce: Any = None, reduction: str = "mean", label_smoothing: float = 0.0,
) -> Tensor | None:  # fmt: skip
    family, (hidden, dtype, inner, outer) = logits._family, logits._recipe
    if hidden.dim() != 2 or any(each is not None for each in (weight, size_average, reduce)):
        return None
    if type(target) is not Tensor or (target.dtype, target.shape, target.device) != (
        torch.int64,
        hidden.shape[:1],
        hidden.device,
    ):
        return None
    family.require_unchanged()
    family.has_fused, kind = True, hidden.device.type
    is_widened = autocast_dtype(kind) is not None and dtype is not torch.float64
    with without_autocast(kind):
        loss = functional.linear_cross_entropy(
            hidden, family.weight, target, family.bias, ignore_index=ignore_index, reduction=reduction,
            label_smoothing=label_smoothing, logit_scale=inner * (outer or 1.0), softcap=outer,
        )  # fmt: skip
    return loss if is_widened else loss.to(dtype)
