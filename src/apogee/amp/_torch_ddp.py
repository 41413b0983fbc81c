"""Torch's DistributedDataParallel, made to report as our reducers do. It has no hook for `no_sync`."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from apogee._runtime import unreduced
from apogee._runtime.versions import eager_only

_ATTRIBUTE = "require_forward_param_sync"  # each forward sets it to whether its backward will reduce
_wrappers: weakref.WeakKeyDictionary[Any, tuple[list[Tensor], bool]] = weakref.WeakKeyDictionary()


class _Observer:
    """Without `__get__`, the attribute is read from the instance as before."""

    @eager_only
    def __set__(self, wrapper: Any, reduces: bool) -> None:
        vars(wrapper)[_ATTRIBUTE] = reduces
        if torch.is_grad_enabled():
            params = _wrappers[wrapper][0] if wrapper in _wrappers else list(wrapper.parameters())
            _wrappers[wrapper] = (params, reduces)
            if not reduces:
                unreduced.left_local(params)


def watch() -> None:
    setattr(DistributedDataParallel, _ATTRIBUTE, _Observer())


def stop_watching() -> None:
    _wrappers.clear()
    if _ATTRIBUTE in vars(DistributedDataParallel):
        delattr(DistributedDataParallel, _ATTRIBUTE)


def reduced_params() -> list[Tensor]:
    """After a backward: the parameters of the wrappers whose last forward asked for a reduction."""
    return [param for params, reduces in list(_wrappers.values()) if reduces for param in params]
