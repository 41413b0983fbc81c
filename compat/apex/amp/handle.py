"""Apex's first interface: `init` and its handles."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, Iterator

from torch import Tensor

from apex.amp.opt import OptimWrapper
from apogee.amp import _casts, disable_casts, scale_loss
from apogee.amp._state import AmpState, _amp_state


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
        return disable_casts()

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


class _LazyHandle:
    """`_amp_state.handle` after an O1 `initialize`, which knows nothing of handles."""

    def __get__(self, state: AmpState | None, owner: type) -> AmpHandle:
        if state is None or not _casts.is_active():
            raise AttributeError("_amp_state has no handle, since no casts are installed.")
        return vars(state).setdefault("handle", AmpHandle())


AmpState.handle = _LazyHandle()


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
    _casts.install((), allow_banned=allow_banned, verbose=verbose)
    _amp_state.handle = AmpHandle(loss_scale, enable_caching, verbose)
    return _amp_state.handle
