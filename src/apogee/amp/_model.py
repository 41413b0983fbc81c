"""A model under O0, O2 or O3: its weights' dtype, the casts around `forward`, and float32 state dicts."""

from __future__ import annotations

import itertools
from typing import Any, Callable, MutableMapping

import torch
from torch import Tensor, nn

from apogee._runtime.tensors import HALVES
from apogee.amp import _methods
from apogee.amp._convert import convert_network
from apogee.amp._stash import refresh_all_masters
from apogee.ops.autocast import map_leaves


def to_type(dtype: torch.dtype, t: Any) -> Any:
    """A floating tensor in `dtype`, any other tensor as it is, and anything else through its own `to`."""
    return t.to(dtype) if not isinstance(t, Tensor) or t.is_floating_point() else t


def applier(value: Any, fn: Callable[[Any], Any]) -> Any:
    """Apply `fn` to the tensors, and to batch objects that have a `to` method, inside any containers."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return fn(leaf)
        # A module's `to` works in place, and a class's needs an instance.
        return fn(leaf) if callable(getattr(leaf, "to", None)) and not isinstance(leaf, (nn.Module, type)) else leaf

    return map_leaves(convert, value)


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    return value if dtype is None else applier(value, lambda leaf: to_type(dtype, leaf))


def _forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    inputs, outputs = model._amp_dtypes
    return _cast(_methods.original(model, "forward")(*_cast(args, inputs), **_cast(kwargs, inputs)), outputs)


def _replicate(model: nn.Module) -> nn.Module:
    """DataParallel copies the instance's attributes, which would leave the replica calling the original."""
    replica = _methods.original(model, "_replicate_for_data_parallel")()
    _replace_methods(replica)
    return replica


def _replace_methods(model: nn.Module) -> None:
    _methods.replace(model, "forward", _forward)
    _methods.replace(model, "_replicate_for_data_parallel", _replicate)


def _to_float32(tensor: Tensor) -> Tensor:
    return tensor.float()


class O2StateDictHook:
    """Applies `fn` to a module's own 16-bit parameters and buffers in its state dict."""

    def __init__(self, fn: Callable[[Tensor], Tensor]) -> None:
        self.fn = fn

    def __call__(
        self, module: nn.Module, state_dict: MutableMapping[str, Any], prefix: str, local_metadata: Any
    ) -> None:
        for name, own in itertools.chain(module._parameters.items(), module._buffers.items()):
            saved = state_dict.get(prefix + name)
            # With keep_vars the caller wants the very tensors.
            if isinstance(saved, Tensor) and saved.dtype in HALVES and saved is not own:
                state_dict[prefix + name] = self.fn(saved)


def _share_tied_weights(model: nn.Module, state_dict: MutableMapping[str, Any], prefix: str, metadata: Any) -> None:
    """A weight with several names was widened once for each. Keep one copy."""
    first: dict[int, Any] = {}
    for path, module in nn.Module.named_modules(model, remove_duplicate=False):
        for name, param in module._parameters.items():
            key = f"{prefix}{path}.{name}" if path else prefix + name
            if param is not None and param.dtype in HALVES and key in state_dict:
                state_dict[key] = first.setdefault(id(param), state_dict[key])


def _after_load(model: nn.Module, incompatible_keys: Any) -> None:
    refresh_all_masters()


def prepare_model(
    model: nn.Module, dtype: torch.dtype | None, keep_batchnorm_fp32: bool, output_dtype: torch.dtype | None
) -> None:
    """Convert `model` in place, replacing what an earlier `initialize` put around its `forward`."""
    _methods.restore(model)
    if dtype is not None:
        if keep_batchnorm_fp32:
            convert_network(model, dtype)
        else:
            model.to(dtype)
        output_dtype = output_dtype or torch.float32
    if output_dtype is not None:
        model.forward  # noqa: B018 (a scripted module makes its `forward` on first use)
        vars(model)["_amp_dtypes"] = (dtype, output_dtype)
        _replace_methods(model)
    if dtype not in HALVES:
        return
    # Through the base class, since scripted modules block these methods but do run the hooks.
    for module in model.modules():
        if not any(isinstance(hook, O2StateDictHook) for hook in module._state_dict_hooks.values()):
            nn.Module._register_state_dict_hook(module, O2StateDictHook(_to_float32))
    if _share_tied_weights not in model._state_dict_hooks.values():
        nn.Module._register_state_dict_hook(model, _share_tied_weights)
        if hasattr(model, "register_load_state_dict_post_hook"):  # without it, the next step notices the load
            nn.Module.register_load_state_dict_post_hook(model, _after_load)
