"""A model under O0, O2 or O3: its weights' dtype, the casts around `forward`, and masters in its state dict."""

from __future__ import annotations

import weakref
from typing import Any, Mapping, MutableMapping

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from apogee._runtime import versions
from apogee._runtime.tensors import HALVES
from apogee.amp import _masters, _methods
from apogee.amp._convert import convert_model, convert_module, convert_modules, convert_tensor, is_batch_norm
from apogee.amp._step import Step, all_with_masters
from apogee.amp._walk import applier, to_type

prepared: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # by id


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    return value if dtype is None else applier(value, lambda leaf: to_type(dtype, leaf))


def _steps_of(model: nn.Module) -> list[Step]:
    """Those that hold masters of its weights. There are none while something watches the operators."""
    return [] if versions.is_watched() else [step for step in all_with_masters() if step.serves(model)]


def _evaluates(model: nn.Module) -> bool:
    """Or else a scaled backward is to follow, which checks that the weights were current."""
    return not (model.training and torch.is_grad_enabled())


@versions.eager_only
def _reconcile_between_graphs(model: nn.Module) -> None:
    for step in _steps_of(model):
        step.masters.reconcile()


@versions.constant_when_compiled
def _can_reconcile_between_graphs() -> bool:
    return bool(all_with_masters()) and not versions.forbids_graph_breaks()


def _forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    if versions.is_compiling() and _evaluates(model) and _can_reconcile_between_graphs():
        _reconcile_between_graphs(model)
    for step in _steps_of(model):
        step.before_forward()
    inputs, outputs = model._amp_dtypes
    args, kwargs = _cast((args, kwargs), inputs)
    return _cast(_methods.original(model, "forward")(*args, **kwargs), outputs)


def _replicate(model: nn.Module) -> nn.Module:
    """DataParallel copies the instance's attributes, which would leave the replica calling the original."""
    for step in _steps_of(model) if _evaluates(model) else ():
        step.masters.check_weights_were_current()()  # it has copied the weights by now
    replica = _methods.original(model, "_replicate_for_data_parallel")()
    _replace_methods(replica)
    return replica


def _replace_methods(model: nn.Module) -> None:
    _methods.replace(model, "forward", _forward)
    _methods.replace(model, "_replicate_for_data_parallel", _replicate)


class SaveMasters:
    """A module's state dict holds a weight's master in its place, unless `keep_vars` asks for the very tensors."""

    def __call__(self, module: nn.Module, state_dict: MutableMapping[str, Any], prefix: str, metadata: Any) -> None:
        named = [(prefix + name, param) for name, param in module._parameters.items() if param is not None]
        master_of = {id(weight): master for weight, master in _masters.up_to_date([param for _, param in named])}
        for key, param in named:
            if id(param) in master_of and state_dict.get(key, param) is not param:
                state_dict[key] = master_of[id(param)].detach()


class LoadMasters:
    """Before torch rounds a loaded value into a weight, its master takes it whole."""

    def __init__(self, module: nn.Module) -> None:
        self._parameters = module._parameters  # the module itself would make a cycle

    def __call__(self, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
        for name, param in self._parameters.items():
            value, found = state_dict.get(prefix + name), None if param is None else _masters.find(param)
            if found is not None and isinstance(value, Tensor) and value.shape == found[0].shape and not value.is_meta:
                found[0].data.copy_(value.detach())


def prepare_model(
    model: nn.Module, dtype: torch.dtype | None, keep_batchnorm_fp32: bool, output_dtype: torch.dtype | None
) -> None:
    prepared[id(model)] = model
    if dtype is not None:
        if keep_batchnorm_fp32:
            convert_modules(model, dtype, is_batch_norm)
        else:
            convert_model(model, dtype)
        output_dtype = output_dtype or torch.float32
    if output_dtype is not None:
        model.forward  # noqa: B018 (a scripted module makes its `forward` on first use)
        vars(model)["_amp_dtypes"] = (dtype, output_dtype)
        _replace_methods(model)
    for module in model.modules() if dtype in HALVES else ():
        if not was_narrowed(module):
            # Through the base class, since scripted modules block these methods but do run the hooks.
            nn.Module._register_state_dict_hook(module, SaveMasters())
            # Torch's own way to register would wrap it, and so hide it from `restore_model`.
            handle = RemovableHandle(module._load_state_dict_pre_hooks)
            module._load_state_dict_pre_hooks[handle.id] = LoadMasters(module)


def was_narrowed(module: nn.Module) -> bool:
    """Whether `initialize` has made this module 16-bit, here or in the model that it was copied from."""
    return any(isinstance(hook, SaveMasters) for hook in module._state_dict_hooks.values())


def restore_model(model: nn.Module) -> None:
    """Undo `prepare_model`. A weight gets its master's bits."""
    prepared.pop(id(model), None)
    is_narrow = was_narrowed(model)
    for module in model.modules():
        _methods.restore(module)
        vars(module).pop("_amp_dtypes", None)
        if not was_narrowed(module):
            continue
        for weight, master in _masters.up_to_date(list(module.parameters(recurse=False))):
            convert_tensor(weight, torch.float32, master)
        convert_module(module, torch.float32)
        for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
            for key in [key for key, hook in hooks.items() if isinstance(hook, (SaveMasters, LoadMasters))]:
                del hooks[key]
    if is_narrow:
        convert_model(model, torch.float32)
