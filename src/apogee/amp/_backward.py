"""`scale_loss`."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Iterator, Sequence

from torch import Tensor

from apogee._runtime import unreduced
from apogee.amp import _gradients
from apogee.amp._state import _amp_state


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yield the scaled loss to call `backward` on. On exit the optimizers' gradients are unscaled and checked.

    After an overflow the scale shrinks, and the next step of each of `optimizers` is skipped.

    Args:
        optimizers: one optimizer or several: all whose parameters this loss reaches.
        loss_id: which of `initialize`'s `num_losses` scalers to use.
        model: not used.
        delay_unscale: leave the gradients scaled, for a later block to finish. It saves time in accumulation.
            A backward under `no_sync` of `apex.parallel.DistributedDataParallel` implies it.
        delay_overflow_check: unscale, but leave the result of the check in the scaler's `_overflow_buf`.
    """
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError(
            "amp.scale_loss was called, but the internal Amp state has not been initialized. Call amp.initialize first."
        )
    if not _amp_state.opt_properties.enabled:
        yield loss
        return
    listed = _checked(optimizers, loss_id)
    scaler = _amp_state.loss_scalers[loss_id]
    scale, scaled_loss = scaler.loss_scale(), loss.float()
    stashes = [optimizer._amp_stash for optimizer in listed]
    if scale == 1 and not scaler.dynamic and not any(s.with_masters or s.params_have_scaled_gradients for s in stashes):
        yield scaled_loss
        return
    if any(stash.in_block for stash in stashes):
        raise RuntimeError("amp.scale_loss blocks for one optimizer cannot nest. End one before the next begins.")
    scaled_loss = scaled_loss * scale
    opened = _open(listed, scale)
    for stash in stashes:
        stash.in_block = True
    try:
        yield scaled_loss
    except BaseException:
        restored: set[int] = set()
        for optimizer in opened:
            _gradients.put_back(optimizer, restored)
        raise
    finally:
        for stash in stashes:
            stash.in_block = False
    # Unscaled now, gradients of `no_sync` would go aside and miss their reduction, and one rank could overflow alone.
    implied = not (delay_unscale or delay_overflow_check) and _awaits_reduction(listed)
    delay_unscale = delay_unscale or implied
    together = [weakref.ref(optimizer) for optimizer in listed] if delay_unscale and len(listed) > 1 else ()
    for stash in stashes:
        stash.params_have_scaled_gradients, stash.pending, stash.delayed_with = True, (loss_id, scale), together
        stash.delay_is_implied = implied
    if not delay_unscale:
        finish_backward(listed, loss_id, not delay_overflow_check)


def _checked(optimizers: Any, loss_id: int) -> list[Any]:
    given = [optimizers] if hasattr(optimizers, "param_groups") else list(optimizers)
    for index, optimizer in enumerate(given):
        if not hasattr(optimizer, "_amp_stash"):
            raise RuntimeError(f"optimizers[{index}], a {type(optimizer).__name__}, did not go through amp.initialize.")
    count = len(_amp_state.loss_scalers)
    if not -count <= loss_id < count:
        raise IndexError(f"loss_id is {loss_id}, but amp.initialize was given num_losses={count}.")
    # A wrapper that forwards attributes stands for the optimizer inside it.
    owners = [optimizer._prepare_amp_backward.__self__ for optimizer in given]
    return list({id(owner): owner for owner in owners}.values())


def _open(optimizers: Sequence[Any], scale: float) -> list[Any]:
    """Make every gradient either absent or scaled by `scale`. Returns the optimizers whose gradients went aside."""
    opened = []
    rescaled: set[int] = set()
    for optimizer in optimizers:
        stash = optimizer._amp_stash
        if not stash.params_have_scaled_gradients:
            optimizer._prepare_amp_backward()
            opened.append(optimizer)
            continue
        optimizer._lazy_init_maybe_master_weights()
        if stash.pending[1] != scale:
            params = [param for param in stash.direct_params + stash.model_params if id(param) not in rescaled]
            rescaled.update(map(id, params))
            _gradients.multiply([param.grad for param in params], scale / stash.pending[1])
            stash.pending = (stash.pending[0], scale)
    return opened


def _awaits_reduction(optimizers: Sequence[Any]) -> bool:
    """Whether data parallelism has yet to reduce the gradients. If it does so outside a block, they get unscaled."""
    stashes = [optimizer._amp_stash for optimizer in optimizers]

    def resume() -> None:
        if any(stash.unscaled_before_reduction for stash in stashes):
            raise RuntimeError(
                "amp.master_params unscaled this rank's gradients under no_sync, so they have missed their reduction. "
                "Call it only after the last backward of a step."
            )
        if stashes[0].params_have_scaled_gradients and not stashes[0].in_block and not _awaits_reduction(optimizers):
            finish_delayed(optimizers[0])

    params = (param for stash in stashes for param in stash.direct_params + stash.model_params)
    return unreduced.postpone(params, tuple(map(id, optimizers)), resume)


def finish_delayed(optimizer: Any) -> None:
    """End the last delayed block for all the optimizers that it listed, so that they skip or step together."""
    stash = optimizer._amp_stash
    alive = [ref() for ref in stash.delayed_with if ref() is not None]
    same_block = [each for each in alive if each._amp_stash.delayed_with is stash.delayed_with]
    still_scaled = [each for each in same_block if each._amp_stash.params_have_scaled_gradients]
    finish_backward(still_scaled or [optimizer], stash.pending[0])


def finish_backward(optimizers: Sequence[Any], loss_id: int, check: bool = True) -> None:
    """Unscale, and with `check` adjust the scale and decide about the next step."""
    scaler = _amp_state.loss_scalers[loss_id]
    scaler.clear_overflow_state()
    unscaled: set[int] = set()
    for optimizer in optimizers:
        _gradients.unscale(optimizer, scaler, optimizer._amp_stash.pending[1], unscaled)
        optimizer._amp_stash.params_have_scaled_gradients = False
    if check and scaler.update_scale():
        for stash in (optimizer._amp_stash for optimizer in optimizers):
            if not stash.already_patched:
                stash.already_patched, stash.overflowed = True, (loss_id, scaler)
