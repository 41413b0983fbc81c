"""`scale_loss`."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Sequence

from torch import Tensor

from apogee.amp._block import Block
from apogee.amp._state import _amp_state
from apogee.amp._step import Step
from apogee.amp._wide import scaled_copies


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

    After an overflow the scale shrinks, and each of `optimizers` that the backward reached skips its next step.
    Unlike with a GradScaler, you then clip and step as you would in float32.

    Args:
        optimizers: one optimizer or several: all whose parameters this loss reaches.
        loss_id: which of `initialize`'s `num_losses` scalers to use.
        model: not used.
        delay_unscale: leave the gradients scaled, for a later block or the step. It saves time in accumulation.
        delay_overflow_check: unscale, but leave the result of the check in the scaler's `_overflow_buf`.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> model, optimizer = amp.initialize(model, optimizer, opt_level="O0", loss_scale=128.0, verbosity=0)
        >>> with amp.scale_loss(model(torch.ones(2)).sum(), optimizer) as scaled:
        ...     scaled.backward()
        ...     print(model.bias.grad)
        tensor([128.])
        >>> model.bias.grad
        tensor([1.])
    """
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError(
            "amp.scale_loss was called, but the internal Amp state has not been initialized. Call amp.initialize first."
        )
    if not _amp_state.opt_properties.enabled:
        yield loss
        return
    steps = _steps_of(optimizers)
    count = len(_amp_state.loss_scalers)
    if not -count <= loss_id < count:
        raise IndexError(f"loss_id is {loss_id}, but amp.initialize was given num_losses={count}.")
    scaler = _amp_state.loss_scalers[loss_id]
    if scaler.dynamic or scaler.loss_scale() != 1 or any(step.with_masters or step.is_scaled for step in steps):
        with Block(steps, scaler, loss_id).backward(loss, delay_unscale, delay_overflow_check) as scaled:
            yield scaled
    else:
        with _undone_on_failure([] if delay_unscale else steps):
            yield loss.float()


def _steps_of(optimizers: Any) -> list[Step]:
    given = [optimizers] if hasattr(optimizers, "param_groups") else list(optimizers)
    for index, optimizer in enumerate(given):
        if not hasattr(optimizer, "_amp_stash"):
            raise RuntimeError(f"optimizers[{index}], a {type(optimizer).__name__}, did not go through amp.initialize.")
    # A wrapper that forwards attributes stands for the optimizer inside it.
    return list(dict.fromkeys(optimizer._prepare_amp_backward.__self__._amp_step for optimizer in given))


@contextlib.contextmanager
def _undone_on_failure(steps: Sequence[Step]) -> Iterator[None]:
    """With nothing to unscale, the backward adds to `.grad` as it would without amp."""
    for step in steps:
        step.adopt()
    params = [param for step in steps if not step.keeps_gradients for param in step.direct]
    holding = [param for param in params if param.grad is not None]
    earlier = dict(zip(map(id, holding), scaled_copies([param.grad for param in holding], holding, 1.0)))  # type: ignore[misc]
    try:
        yield
    except BaseException:
        for param in params:
            param.grad = earlier.get(id(param))
        raise
