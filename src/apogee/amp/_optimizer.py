"""The methods that `initialize` puts on an optimizer."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

from apogee._runtime.versions import eager_only
from apogee.amp import _gradients, _methods
from apogee.amp._backward import finish_delayed
from apogee.amp._casts import disable_casts
from apogee.amp._scaler import LossScaler
from apogee.amp._stash import Stash, fused_inside, note_skipped_step, recast_state
from apogee.amp._state import maybe_print
from apogee.optim import FusedSGD
from apogee.optim._groups import run_closure


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """The parameters that `optimizer` updates: under O2 the float32 masters. Clip these."""
    stash = getattr(optimizer, "_amp_stash", None)
    if isinstance(stash, Stash):
        if stash.masters and stash.masters[-1].grad is None:  # else a step is near, which does this in passing
            stash.stand_ins.absorb()
        if stash.delay_is_implied and stash.params_have_scaled_gradients and not stash.in_block:
            finish_delayed(optimizer)  # the caller asked for no delay, so expects unscaled gradients
            stash.unscaled_before_reduction = True
    for group in optimizer.param_groups:
        yield from group["params"]


def _adopt(optimizer: Any) -> None:
    optimizer._amp_stash.adopt(optimizer)


def _set_up(optimizer: Any) -> None:
    _adopt(optimizer)
    optimizer._amp_stash.lazy_init_called = True


def _lazy_init(optimizer: Any) -> None:
    stash = optimizer._amp_stash
    first = not stash.lazy_init_called
    _set_up(optimizer)
    if first and stash.with_masters:  # the masters start without gradients, so the float32 parameters do too
        for param in stash.direct_params:
            param.grad = None


def _prepare_backward(optimizer: Any) -> None:
    _lazy_init(optimizer)
    _gradients.set_aside(optimizer)


def _post_backward(optimizer: Any, scaler: LossScaler) -> None:
    _set_up(optimizer)
    _gradients.unscale(optimizer, scaler, scaler.loss_scale(), set())


def _copy_masters_to_model(optimizer: Any) -> None:
    optimizer._amp_stash.stand_ins.overwrite_weights()


@eager_only
def _run_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    stash: Stash = optimizer._amp_stash
    stash.unscaled_before_reduction = False
    positional = bool(args) and callable(args[0])
    closure = args[0] if positional else kwargs.get("closure")
    if _overflowed(optimizer):
        loss = run_closure(closure)
        _overflowed(optimizer)
        _skip(optimizer)
        return loss
    if stash.with_masters:
        _set_up(optimizer)
    with stash.stand_ins.stepping(optimizer), contextlib.ExitStack() as casts_off:
        casts_off.enter_context(disable_casts())
        if positional:
            args = (_guarded(optimizer, closure, casts_off), *args[1:])
        elif closure is not None:
            kwargs["closure"] = _guarded(optimizer, closure, casts_off)
        try:
            result = _methods.original(optimizer, "step")(*args, **kwargs)
        except _SkipStep as skipped:
            _skip(optimizer)
            return skipped.args[0]
    _drop_master_grads(stash)
    return result


def _step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return _run_step(optimizer, args, kwargs)


def _overflowed(optimizer: Any) -> bool:
    stash = optimizer._amp_stash
    if stash.params_have_scaled_gradients:  # the last block had delay_unscale, as at the end of an epoch
        finish_delayed(optimizer)
    return stash.already_patched


class _SkipStep(Exception):
    """Leaves an inner step that has moved nothing yet. It carries the closure's loss."""


def _stamps(params: list[Tensor]) -> list[tuple[int, int]]:
    return [(param.data_ptr(), param._version) for param in params]


def _guarded(optimizer: Any, closure: Any, casts_off: contextlib.ExitStack) -> Callable[..., Any]:
    """The closure for the inner step: it runs with casts, on the optimizer's present weights, and never overflows."""
    stash, first = optimizer._amp_stash, True
    params = [param for group in optimizer.param_groups for param in group["params"]]
    stamps = _stamps(params)

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        nonlocal first
        midway, first = not first or _stamps(params) != stamps, False  # SAM moves the weights before its first call
        if stash.with_masters:
            stash.stand_ins.reconcile()
        casts_off.close()
        run = functools.partial(closure, *args, **kwargs)
        loss = run_closure(run)
        while _overflowed(optimizer):
            if not midway:
                raise _SkipStep(loss)
            # Half a step cannot be skipped, so try again with the smaller scale.
            hopeless = stash.overflowed[1].is_hopeless()
            _skip(optimizer)
            if hopeless:
                raise RuntimeError("The closure's gradients are inf or NaN at every loss scale.")
            optimizer.zero_grad()
            loss = run_closure(run)
        stash.stand_ins.absorb()
        casts_off.enter_context(disable_casts())
        return loss

    return evaluate


def _skip(optimizer: Any) -> None:
    stash = optimizer._amp_stash
    if stash.overflowed is not None:
        loss_id, scaler = stash.overflowed
        maybe_print(
            f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale to {scaler.loss_scale()}"
        )
    note_skipped_step(optimizer)
    stash.already_patched, stash.overflowed = False, None
    _drop_master_grads(stash)
    if isinstance(optimizer, FusedSGD):
        optimizer.most_recent_scale, optimizer.scale_set_by_backward = 1.0, False
    # A scheduler made before `initialize` counts calls inside the step that we left out, and would warn.
    optimizer._opt_called = True
    if hasattr(_methods.original(optimizer, "step"), "_with_counter"):
        optimizer._step_count += 1


def _drop_master_grads(stash: Stash) -> None:
    for master in stash.masters:
        master.grad = None


def _zero_grad(optimizer: Any, *args: Any, **kwargs: Any) -> None:
    stash: Stash = optimizer._amp_stash
    stash.set_aside.clear()
    stash.params_have_scaled_gradients = stash.unscaled_before_reduction = False
    if not stash.with_masters:
        _methods.original(optimizer, "zero_grad")(*args, **kwargs)
        return
    _set_up(optimizer)
    _drop_master_grads(stash)
    _gradients.clear(stash.model_params + stash.direct_params, set_to_none=any([*args, *kwargs.values()]))


def _add_param_group(optimizer: Any, param_group: dict[str, Any]) -> None:
    if not isinstance(param_group, dict):
        raise AssertionError(f"A parameter group must be a dict, not {type(param_group).__name__}.")
    _set_up(optimizer)
    params = param_group["params"]
    if not isinstance(params, (Tensor, set)):  # torch refuses a set
        params = param_group["params"] = list(params)
    known = set(map(id, optimizer._amp_stash.model_params))
    given = [params] if isinstance(params, Tensor) else [p[1] if isinstance(p, tuple) else p for p in params]
    if not known.isdisjoint(map(id, given)):  # torch sees only their masters
        raise ValueError("some parameters appear in more than one parameter group")
    _methods.original(optimizer, "add_param_group")(param_group)
    _set_up(optimizer)


def _load_state_dict(optimizer: Any, state_dict: dict[str, Any]) -> Any:
    _set_up(optimizer)  # first, since torch rounds the state to the dtype of the parameters that it finds
    result = _methods.original(optimizer, "load_state_dict")(state_dict)
    optimizer._amp_stash.widen_frozen_state(optimizer, state_dict)
    return result


_METHODS: dict[str, Callable[..., Any]] = {
    "step": _step,
    "zero_grad": _zero_grad,
    "add_param_group": _add_param_group,
    "_amp_lazy_init": _lazy_init,
    "_lazy_init_maybe_master_weights": _adopt,
    "_prepare_amp_backward": _prepare_backward,
    "_post_amp_backward": _post_backward,
}
_MASTER_METHODS: dict[str, Callable[..., Any]] = {
    "load_state_dict": _load_state_dict,
    "_master_params_to_model_params": _copy_masters_to_model,
}


def check_optimizer(optimizer: Any) -> None:
    if hasattr(optimizer, "_amp_stash"):
        raise RuntimeError("A given optimizer should only be passed through amp.initialize once.")
    for name in (*_METHODS, *_MASTER_METHODS):
        if name.startswith("_") and hasattr(optimizer, name):
            raise RuntimeError(f"Incoming optimizer already has {name} defined.")


def prepare_optimizer(optimizer: Any, with_masters: bool, model_was_cast: bool) -> None:
    params = list(master_params(optimizer))
    fused = fused_inside(optimizer)
    for group in optimizer.param_groups if model_was_cast and not with_masters else ():  # masters inherit it as it is
        for param in filter(optimizer.state.__contains__, group["params"]):
            dtype = param.dtype if fused is None else fused._state_dtype(param, group)
            optimizer.state[param] = recast_state(optimizer.state[param], dtype)
    optimizer._amp_stash = Stash(with_masters, params[0].device if params else torch.device("cpu"))
    for name, function in {**_METHODS, **(_MASTER_METHODS if with_masters else {})}.items():
        _methods.replace(optimizer, name, function)
