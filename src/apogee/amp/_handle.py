"""Apex's first interface: `init`, its handles, and the optimizer wrapper."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Iterable, Iterator

import torch
from torch import Tensor

from apogee.amp import _casts, _gradients
from apogee.amp._scaler import LossScaler
from apogee.amp._stash import Stash
from apogee.amp._state import _amp_state, maybe_print


class NoOpHandle:
    """What `init(enabled=False)` returns."""

    has_cache = False
    verbose = False

    def is_active(self) -> bool:
        return False

    @property
    def _is_active(self) -> bool:
        return self.is_active()

    def _disable_casts(self) -> ContextManager[None]:
        return _casts.disable_casts()

    def _clear_cache(self) -> None:
        """Weights are cast anew on every use, so there is nothing to clear."""

    def _deactivate(self) -> None:
        if self.is_active():
            _casts.uninstall()

    def wrap_optimizer(self, optimizer: Any, num_loss: int = 1) -> OptimWrapper:
        return OptimWrapper(optimizer, self, num_loss)

    @contextlib.contextmanager
    def scale_loss(self, loss: Tensor, optimizer: Any) -> Iterator[Tensor]:
        if isinstance(self, AmpHandle):
            raise RuntimeError(
                "The old Amp API is no longer supported. Use amp.initialize and amp.scale_loss, or wrap_optimizer."
            )
        yield loss


class AmpHandle(NoOpHandle):
    """Stands for the casts that `init` or an O1 `initialize` installed, until they are removed or replaced."""

    def __init__(self, loss_scale: float | str = "dynamic", enable_caching: bool = True, verbose: bool = False) -> None:
        self.has_cache, self.verbose = enable_caching, verbose
        self.cache: dict[Any, Tensor] = {}

    def is_active(self) -> bool:
        return getattr(_amp_state, "handle", None) is self and _casts.is_active()

    def remove_cache(self, param: Tensor) -> None:
        self.cache.pop(param, None)


def activate(
    device_types: Iterable[str], half_dtype: torch.dtype, handle: AmpHandle | None = None, allow_banned: bool = False
) -> AmpHandle:
    """Install the casts. Without a device type, they apply to the GPU if there is one, else to the CPU."""
    handle = handle or AmpHandle()
    types = tuple(device_types) or ("cuda" if torch.cuda.is_available() else "cpu",)
    _casts.install(types, half_dtype, allow_banned=allow_banned, verbose=handle.verbose)
    _amp_state.handle = handle
    return handle


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> NoOpHandle:
    """Install the casts of O1 without a model or an optimizer."""
    if not enabled:
        _casts.uninstall()
        return NoOpHandle()
    return activate((), torch.float16, AmpHandle(loss_scale, enable_caching, verbose), allow_banned)


class OptimWrapper:
    """An optimizer with a dynamic loss scale for each of the `num_loss` backwards of a step."""

    def __init__(self, optimizer: Any, amp_handle: NoOpHandle, num_loss: int) -> None:
        self._optimizer, self._amp_handle = optimizer, amp_handle
        self._loss_scaler = [LossScaler("dynamic") for _ in range(num_loss)]
        self._amp_stash = Stash(with_masters=False, device=torch.device("cpu"))
        self._loss_idx, self._skip = 0, False

    def __getattr__(self, name: str) -> Any:
        if name == "_optimizer":  # while a copy is being built
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __repr__(self) -> str:
        return repr(self._optimizer)

    @contextlib.contextmanager
    def scale_loss(self, loss: Tensor) -> Iterator[Tensor]:
        if not self._amp_handle.is_active():
            yield loss
            return
        if self._loss_idx >= len(self._loss_scaler):
            raise RuntimeError(f"More backwards since the last step than num_loss={len(self._loss_scaler)}.")
        scaler = self._loss_scaler[self._loss_idx]
        self._amp_stash.adopt(self)
        _gradients.set_aside(self)
        try:
            yield loss * scaler.loss_scale()
        except BaseException:
            _gradients.put_back(self, set())
            raise
        scaler.clear_overflow_state()
        _gradients.unscale(self, scaler, scaler.loss_scale(), set())
        self._skip |= scaler.update_scale()
        self._loss_idx += 1

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self._amp_handle.is_active():
            return self._optimizer.step(closure)
        if closure is not None:
            raise NotImplementedError("wrap_optimizer's step takes no closure. Use amp.initialize, whose step does.")
        skip, self._loss_idx, self._skip = self._skip, 0, False
        if skip:
            maybe_print("Gradient overflow, skipping update")
            return None
        with _casts.disable_casts():
            return self._optimizer.step()
