"""How an op runs: its route, its fallback, its autocast and its backward. docs/architecture.md shows how to add one.

An op's arguments are its tensors, which may be None, and then its options, which are hashable.
"""

from __future__ import annotations

import enum
import functools
from typing import Any, Callable, Optional, Sequence, Tuple

import torch
from torch import Tensor

from apogee._ops import registry
from apogee._runtime import backend, versions
from apogee._runtime.streams import is_capturing
from apogee._runtime.tensors import HALVES, is_on_host, is_plain
from apogee._runtime.versions import (
    autocast_dtype,
    is_compiling,
    is_tracing,
    is_transforming,
    is_watched,
    without_autocast,
)

Results = Tuple[Optional[Tensor], ...]
Run = Callable[..., Results]  # takes the tensors alone
Function = Callable[..., Any]

_ORDINARY = (Tensor, torch.nn.Parameter)
_MOST_KEPT = 512


class Route(enum.Enum):
    EAGER = "the kernels, or else the portable passes, under an autograd.Function"
    REGISTERED = "the same as an operator of torch.library, for whatever watches torch's operators"
    PLAIN = "the formula in torch's own differentiable operators"


def can_read(tensor: Tensor) -> bool:
    """Whether looking at the values waits for no device and disturbs no recording."""
    return not tensor.is_cuda and not is_watched() and is_on_host(tensor)


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether the eager route is open, for an op that is no Pass because the number of its tensors varies."""
    return not is_watched() and all(t is None or type(t) is torch.nn.Parameter or is_plain(t) for t in tensors)


@versions.constant_when_compiled
def _has_kernels(device: torch.device) -> bool:
    return backend.gpu_for(device) is not None


@versions.constant_when_compiled
def _demands_kernels() -> bool:
    return backend.requested() == "kernels"


def _without_autocast(function: Function, *args: Any) -> Any:
    """A formula chooses its own dtypes."""
    kind = args[0].device.type
    if autocast_dtype(kind) is None:
        return function(*args)
    with without_autocast(kind):
        return function(*args)


def _describe(tensors: Sequence[Tensor | None]) -> list[Any] | None:
    """All that a launch may depend on, or None if one of the tensors has no address."""
    described: list[Any] = []
    for tensor in tensors:
        if tensor is None:
            described.append(None)
            continue
        if (type(tensor) not in _ORDINARY and not is_plain(tensor)) or tensor.is_neg():
            return None
        try:
            address = tensor.data_ptr()
        except RuntimeError:  # sparse, or batched by vmap
            return None
        described.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address and address % 16 + 16))
    return described


def _are_batched(grads: Sequence[Tensor | None]) -> bool:
    return not is_watched() and _describe(grads) is None


class Pass:
    """One sweep over some tensors, with no autograd. It returns a tuple of new tensors or Nones.

    Args:
        signature: as torch.library spells it, with a number for the results: "(Tensor x, Tensor? w, float eps) -> 2".
        reference: the pass in torch's operators. It is the portable path, and gives the kernels' shapes and strides.
        plan: `plan(gpu, *arguments)` works out the launches, and returns a Run. It is kept for tensors with the same
            shapes, strides, dtypes and alignment, so it holds none. The first tensor is never empty. Without a plan,
            `reference` calls other passes, and is one operator to the compiler.
        check: raises for bad arguments, from their metadata alone.
        shapes: the results, unfilled, where `reference` cannot run on fake tensors.
        compiler_fuses: as a backward under torch.compile, give the compiler the reference.
    """

    def __init__(
        self,
        name: str,
        signature: str,
        reference: Function,
        plan: Callable[..., Run] | None,
        check: Function | None = None,
        shapes: Function | None = None,
        compiler_fuses: bool = False,
    ) -> None:
        self.name, self.count, self.is_composite = name, signature.count("Tensor"), plan is None
        self._reference, self._plan, self._check, self._compiler_fuses = reference, plan, check, compiler_fuses
        self._kept: dict[Any, Run] = {}
        self.operator = registry.register(name, signature, self._run_for_operator, shapes or self.by_reference)

    def __call__(self, *args: Any) -> Results:
        """With gradients enabled, as under `create_graph=True`, the reference runs, so that autograd sees it."""
        if not torch.is_grad_enabled():
            route = self.route(args)
            run = self.kept(args) if route is Route.EAGER else None
            if run is not None:
                return run(*args[: self.count])
            if route is Route.REGISTERED:
                self.check(args)
                return registry.call(self.operator, args)
        self.check(args)
        results = self.by_reference(*args)
        # In torch 2.11, a compiled Function gets zero gradients if its last step is a cast that changes nothing.
        return tuple(each if each is None else each.clone() for each in results) if is_compiling() else results

    def route(self, args: Sequence[Any]) -> Route:
        """torch.compile can trace this. EAGER holds only if `kept` agrees."""
        if not is_watched():
            return Route.EAGER
        compiling = is_compiling()
        if is_transforming() or (versions.is_exporting() if compiling else is_tracing()):
            return Route.PLAIN
        for tensor in args[: self.count]:
            if tensor is not None and not (type(tensor) in _ORDINARY if compiling else is_plain(tensor)):
                # The compiler works out an operator's backward on stand-ins of its own.
                is_registered = registry.is_differentiating.get() and (not self._compiler_fuses or _demands_kernels())
                return Route.REGISTERED if is_registered else Route.PLAIN
        if self.is_composite or _has_kernels(args[0].device):
            return Route.PLAIN if self.operator is None else Route.REGISTERED
        return Route.PLAIN if compiling else Route.EAGER

    def check(self, args: Sequence[Any]) -> None:
        if self._check is not None and (is_compiling() or not is_tracing()):  # a trace would warn of each comparison
            self._check(*args)

    def by_reference(self, *args: Any) -> Results:
        return _without_autocast(self._reference, *args)

    def kept(self, args: tuple[Any, ...]) -> Run | None:
        """What runs the pass on such arguments, or None if they are not ordinary tensors."""
        tensors, options = args[: self.count], args[self.count :]
        described = _describe(tensors)
        if described is None:
            return None
        key = (backend.requested(), options, *described)
        run = self._kept.get(key)
        if run is None and all(tensor is None or is_plain(tensor) for tensor in tensors):
            self.check(args)
            gpu = backend.gpu_for(tensors[0].device) if self._plan is not None and tensors[0].numel() else None
            run = functools.partial(self._portably, options) if gpu is None else self._plan(gpu, *args)  # type: ignore[misc]
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            self._kept[key] = run
        return run

    def _portably(self, options: tuple[Any, ...], *tensors: Tensor | None) -> Results:
        results = self.by_reference(*tensors, *options)
        # Autograd forbids changing a Function's output in place if that is a view.
        return tuple(each if each is None or each._base is None else each.detach() for each in results)

    def _run_for_operator(self, *args: Any) -> Results:
        run = self.kept(args)
        with torch.no_grad():
            return self.by_reference(*args) if run is None else run(*args[: self.count])


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        op, run, options = args[-1]
        return op.save(ctx, args[:-1], run(*args[:-1]), options)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return (*ctx.op.gradients(ctx, grads, ctx.needs_input_grad[:-1]), None)


class Op:
    """A differentiable function. `define_op` describes its parts."""

    def __init__(
        self, forward: Pass, backward: Function, formula: Function | None, outputs: int, keep: Function | None,
        by_torch: Function | None, small: int, compiler_fuses: bool, autocast: bool,
    ) -> None:  # fmt: skip
        self.forward, self._backward, self._formula, self._keep = forward, backward, formula, keep
        self._outputs, self._by_torch, self._small = outputs, by_torch, small
        self._compiler_fuses, self._autocast = compiler_fuses, autocast
        node = type(forward.name.title().replace("_", ""), (_Node,), {})
        # Without `Function.apply`'s care for torch.func, which the eager route has ruled out. It is a tenth of a call.
        self._apply = super(torch.autograd.Function, node).apply  # type: ignore[arg-type,misc]
        registry.register_autograd(forward.operator, forward.count, outputs, self.save, self.gradients)

    def __call__(self, *args: Any) -> Any:
        if self._autocast:
            args = follow_autocast(*args)
        forward = self.forward
        route = forward.route(args)
        if route is Route.EAGER:
            if self._by_torch is not None and self.prefers_torch(args[0]):
                result = self._by_torch(*args)
                if result is not None:
                    return result
            run = forward.kept(args)
            if run is not None:
                tensors = args[: forward.count]
                if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
                    return self._apply(*tensors, (self, run, args[forward.count :]))
                return self._pick(run(*tensors))
        elif route is Route.REGISTERED and not (self._compiler_fuses and is_compiling() and not _demands_kernels()):
            return self._pick(self.as_operator(*args))
        return self.by_formula(*args)

    def prefers_torch(self, first: Tensor) -> bool:
        """A replayed graph costs the host nothing, so there the kernels win at any size."""
        size = first.numel()
        if 0 < size < self._small and not _demands_kernels() and not (first.is_cuda and is_capturing(first.device)):
            return True
        return size > 0 and not _has_kernels(first.device)

    def _pick(self, results: Results) -> Any:
        return results[0] if self._outputs == 1 else results[: self._outputs]

    def as_operator(self, *args: Any) -> Results:
        """The outputs and the statistics, from the registered operator. From torch 2.4."""
        self.forward.check(args)
        return registry.call(self.forward.operator, args)

    def by_formula(self, *args: Any) -> Any:
        self.forward.check(args)
        if self._formula is None:
            return self._pick(self.forward.by_reference(*args))
        return _without_autocast(self._formula, *args)

    def record(self, ctx: Any, *args: Any) -> Any:
        """The op inside the forward of someone else's Function, whose backward calls `gradients`. Or with no `ctx`."""
        if ctx is None:
            return self(*args)
        count = self.forward.count
        return self.save(ctx, args[:count], self.forward(*args), args[count:])

    def save(self, ctx: Any, tensors: Sequence[Any], results: Results, options: tuple[Any, ...]) -> Any:
        if self._keep is None:
            ctx.save_for_backward(*tensors, *results[self._outputs :])
        else:
            ctx.save_for_backward(*self._keep(*tensors, *results))
        ctx.op, ctx.options = self, options
        if self._outputs == 1:
            return results[0]
        ctx.set_materialize_grads(False)
        return results[: self._outputs]

    def gradients(self, ctx: Any, grads: Sequence[Any], wanted: tuple[bool, ...] | None = None) -> Sequence[Any]:
        """One for each tensor. Gradients are enabled here only under `create_graph=True`."""
        count, saved = self.forward.count, ctx.saved_tensors
        wanted = (True,) * count if wanted is None else wanted
        differentiable = torch.is_grad_enabled()
        if self._keep is not None or not (differentiable or (self.forward.is_composite and _are_batched(grads))):
            return self._backward(wanted, *grads, *saved, *ctx.options)
        with torch.enable_grad():
            return self._differentiate(saved[:count], ctx.options, grads, wanted, differentiable)

    def _differentiate(
        self, saved: Sequence[Any], options: Any, grads: Sequence[Any], wanted: Sequence[bool], differentiable: bool
    ) -> Sequence[Any]:
        # Views, so that an input which depends on another one gets only its own share.
        tensors = [t.view_as(t) if t is not None and t.requires_grad else t for t in saved]
        asked = [index for index, t in enumerate(tensors) if wanted[index] and t is not None and t.requires_grad]
        outputs = self.by_formula(*tensors, *options)
        pairs = [pair for pair in zip([outputs] if self._outputs == 1 else outputs, grads) if pair[1] is not None]
        found = torch.autograd.grad(
            [output for output, _ in pairs], [tensors[index] for index in asked], [grad for _, grad in pairs],
            create_graph=differentiable, allow_unused=True,
        )  # fmt: skip
        return list(map(dict(zip(asked, found)).get, range(len(saved))))


def define_op(
    forward: Pass,
    backward: Function,
    *,
    formula: Function | None = None,
    outputs: int = 1,
    keep: Function | None = None,
    by_torch: Function | None = None,
    small: int = 0,
    compiler_fuses: bool = False,
    autocast: bool = False,
) -> Op:
    """A differentiable function of the arguments of `forward`.

    Args:
        forward: gives the `outputs`, and then any statistics for the backward.
        backward: `backward(wanted, *output gradients, *saved, *options)` returns a gradient or None for each tensor.
            `wanted` has a bool for each. With several outputs, a gradient may be None.
        formula: the outputs in differentiable operators, where the reference of `forward` will not do for that.
        keep: `keep(*tensors, *results)` picks what is saved, and then `backward` must be differentiable in that.
            By default it is the tensors and the statistics, and higher derivatives come from the formula.
        by_torch: the output from one of torch's fused operators, or None if none fits. It is asked where the device
            has no kernels, and where the first tensor has fewer than `small` elements: the host's time counts there.
        compiler_fuses: give torch.compile the formula, which it merges with its neighbours.
        autocast: cast the tensors as autocast casts those of a matrix product. Otherwise autocast changes nothing.
    """
    return Op(forward, backward, formula, outputs, keep, by_torch, small, compiler_fuses, autocast)


def follow_autocast(*args: Any) -> tuple[Any, ...]:
    """The arguments in the dtype of autocast on the first one's device, if that is on. float64 stays."""
    dtype = autocast_dtype("cuda" if args[0].is_cuda else args[0].device.type)
    if dtype is None:
        return args
    castable = (torch.float32, *HALVES)
    return tuple(each.to(dtype) if isinstance(each, Tensor) and each.dtype in castable else each for each in args)


def as_one_node(function: Function, proxy: Any, *args: Any) -> Any:
    """Record a call in the graph of torch.fx.symbolic_trace, whose proxies have no dtype or shape to branch on."""
    return proxy.tracer.create_proxy("call_function", function, (proxy, *args), {})
