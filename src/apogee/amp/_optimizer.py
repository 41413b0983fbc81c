"""The methods that `initialize` puts on an optimizer."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any, Callable, Iterator, Mapping

import torch
from torch import Tensor

from apogee._runtime.tensors import HALVES
from apogee._runtime.versions import eager_only
from apogee.amp import _driver, _methods
from apogee.amp._casts import disable_casts
from apogee.amp._scaler import LossScaler
from apogee.amp._stash import Stash
from apogee.amp._state import maybe_print
from apogee.amp._step import Phase, Step
from apogee.optim._groups import COUNT_KEY, run_closure

prepared: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """The parameters that `optimizer` updates: under O2 the float32 masters.

    A master is the float32 copy of a 16-bit weight. As in Apex, the first `scale_loss` makes them. Unlike there, a
    weight and its master share one gradient, so you may clip either.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> model, optimizer = amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
        >>> with amp.scale_loss(model.bias.float().mean() / 4, optimizer) as scaled:
        ...     scaled.backward()
        >>> model.weight.dtype, next(iter(amp.master_params(optimizer))).dtype
        (torch.float16, torch.float32)
    """
    step = getattr(optimizer, "_amp_step", None)
    if step is not None:
        step.before_masters_are_used()
    for group in optimizer.param_groups:
        yield from group["params"]


def _step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return _run_step(optimizer, args, kwargs)


@eager_only
def _run_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    step: Step = optimizer._amp_step
    positional = bool(args) and callable(args[0])
    closure = args[0] if positional else kwargs.get("closure")
    if step.settle():
        overflow, loss = step.overflow, run_closure(closure)
        step.settle()
        step.overflow = step.overflow or overflow
        _skip(step)
        return loss
    with step.updating(), contextlib.ExitStack() as casts_off:
        casts_off.enter_context(disable_casts())
        if positional:
            args = (_guarded(optimizer, closure, casts_off), *args[1:])
        elif closure is not None:
            kwargs["closure"] = _guarded(optimizer, closure, casts_off)
        try:
            result = _methods.original(optimizer, "step")(*args, **kwargs)
        except _SkipStep as skipped:
            _skip(step)
            return skipped.args[0]
    step.end(skipped=False)
    return result


class _SkipStep(Exception):
    """Leaves an inner step that has moved nothing yet. It carries the closure's loss."""


def _stamps(params: list[Tensor]) -> list[tuple[int, int]]:
    return [(param.data_ptr(), param._version) for param in params]


def _guarded(optimizer: Any, closure: Any, casts_off: contextlib.ExitStack) -> Callable[..., Any]:
    """The closure for the inner step: it runs with casts, on the optimizer's present weights, and never overflows."""
    step, first = optimizer._amp_step, True
    params = [param for group in optimizer.param_groups for param in group["params"]]
    stamps = _stamps(params)

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        nonlocal first
        midway, first = not first or _stamps(params) != stamps, False  # SAM moves the weights before its first call
        step.masters.fetch()
        casts_off.close()
        run = functools.partial(closure, *args, **kwargs)
        loss = run_closure(run)
        while step.settle():
            if not midway:
                raise _SkipStep(loss)
            # Half a step cannot be skipped, so try again with the smaller scale.
            hopeless = step.overflow.scaler is not None and step.overflow.scaler.is_hopeless()
            _skip(step)
            optimizer.zero_grad()
            if hopeless:
                raise RuntimeError("The closure's gradients are inf or NaN at every loss scale.")
            loss = run_closure(run)
        step.masters.reconcile()
        casts_off.enter_context(disable_casts())
        return loss

    return evaluate


def _skip(step: Step) -> None:
    if step.overflow is not None and step.overflow.scaler is not None:
        loss_id, scale = step.overflow.loss_id, step.overflow.scaler.loss_scale()
        maybe_print(f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale to {scale}")
    step.end(skipped=True)


def _zero_grad(optimizer: Any, *args: Any, **kwargs: Any) -> None:
    step: Step = optimizer._amp_step
    if step.with_masters:
        given = [*args, *kwargs.values()]
        step.zero_grad(any(given) if given else None)
    else:
        _methods.original(optimizer, "zero_grad")(*args, **kwargs)
        step.forget_gradients()


def _add_param_group(optimizer: Any, param_group: dict[str, Any]) -> None:
    if not isinstance(param_group, dict):
        raise AssertionError(f"A parameter group must be a dict, not {type(param_group).__name__}.")
    step: Step = optimizer._amp_step
    step.adopt()
    params = param_group["params"]
    if not isinstance(params, (Tensor, set)):  # torch refuses a set
        params = param_group["params"] = list(params)
    given = [params] if isinstance(params, Tensor) else [p[1] if isinstance(p, tuple) else p for p in params]
    if not step.masters.master_of.keys().isdisjoint(map(id, given)):  # torch sees only their masters
        raise ValueError("some parameters appear in more than one parameter group")
    _methods.original(optimizer, "add_param_group")(param_group)
    step.adopt()


def _load_state_dict(optimizer: Any, state_dict: dict[str, Any]) -> Any:
    optimizer._amp_step.is_resumed = True
    optimizer._amp_step.adopt()  # first, since torch rounds the state to the dtype of the parameters that it finds
    result = _methods.original(optimizer, "load_state_dict")(state_dict)
    if not _driver.chooses_state_dtype(optimizer):
        _widen_frozen_state(optimizer, state_dict)
    return result


def _widen_frozen_state(optimizer: Any, loaded: Mapping[str, Any]) -> None:
    """Frozen parameters have no masters yet, so torch has rounded their state. Take it again from `loaded`."""
    for group, saved_group in zip(optimizer.param_groups, loaded.get("param_groups", ())):
        for param, index in zip(group["params"], saved_group["params"]):
            for key, value in loaded["state"].get(index, {}).items() if param.dtype in HALVES else ():
                held = optimizer.state[param].get(key)
                if isinstance(held, Tensor) and held.dtype in HALVES:
                    optimizer.state[param][key] = value.to(held.device, torch.float32, copy=True)


# Apex's private methods, which clients call


def _set_up(optimizer: Any) -> None:
    optimizer._amp_step.adopt()


def _prepare_backward(optimizer: Any) -> None:
    step: Step = optimizer._amp_step
    step.adopt()
    step.link()
    step.open(1.0, False, ())
    step.phase = Phase.IN_BLOCK


def _post_backward(optimizer: Any, scaler: LossScaler) -> None:
    step: Step = optimizer._amp_step
    step.adopt()
    scaler.checked(lambda check: step.unscale(scaler.loss_scale(), check, ()))
    step.phase = Phase.SETTLED


def _copy_masters_to_model(optimizer: Any) -> None:
    optimizer._amp_step.masters.overwrite_weights()


_METHODS: dict[str, Callable[..., Any]] = {
    "step": _step,
    "zero_grad": _zero_grad,
    "add_param_group": _add_param_group,
    "_amp_lazy_init": _set_up,
    "_lazy_init_maybe_master_weights": _set_up,
    "_prepare_amp_backward": _prepare_backward,
    "_post_amp_backward": _post_backward,
}
_MASTER_METHODS: dict[str, Callable[..., Any]] = {
    "load_state_dict": _load_state_dict,
    "_master_params_to_model_params": _copy_masters_to_model,
}


def check_optimizer(optimizer: Any) -> None:
    if hasattr(optimizer, "_amp_stash"):
        raise RuntimeError(
            "A given optimizer should only be passed through amp.initialize once. Call amp.deinitialize() first."
        )
    for name in (*_METHODS, *_MASTER_METHODS):
        if name.startswith("_") and hasattr(optimizer, name):
            raise RuntimeError(f"Incoming optimizer already has {name} defined.")


def _recast_state(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        for param in filter(optimizer.state.__contains__, group["params"]):
            optimizer.state[param] = _driver.recast_state(optimizer, param, group, optimizer.state[param])


def prepare_optimizer(optimizer: Any, with_masters: bool, precise: Mapping[int, Tensor]) -> None:
    """`precise` has, by id, the values of the parameters that were cast."""
    params = list(master_params(optimizer))
    step = Step(optimizer, with_masters)
    if step.with_masters:  # they take their places in the groups on first use, as in Apex
        step.masters.add([param for param in params if param.dtype in HALVES and param.requires_grad], precise)
        step.is_resumed = any(state and state.get(COUNT_KEY, 1) for state in optimizer.state.values())
    elif precise and not step.keeps_gradients:
        _recast_state(optimizer)
    optimizer._amp_step = step
    optimizer._amp_stash = Stash(step, optimizer, params[0].device if params else torch.device("cpu"))
    for name, function in {**_METHODS, **(_MASTER_METHODS if step.with_masters else {})}.items():
        _methods.replace(optimizer, name, function)
    prepared[id(optimizer)] = optimizer


def release_optimizer(optimizer: Any) -> None:
    """Undo `prepare_optimizer`, once the model is float32 again."""
    step: Step = optimizer._amp_step
    if step.overflow is not None:  # nothing would skip the step any more
        optimizer.zero_grad()
    step.release()
    if not step.keeps_gradients:
        _recast_state(optimizer)
    _methods.restore(optimizer)
    del optimizer._amp_step, optimizer._amp_stash, prepared[id(optimizer)]
