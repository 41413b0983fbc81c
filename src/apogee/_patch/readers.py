"""Who reads a norm's output. Under autocast, one that only matrix products read may have their dtype from the start.

A copy of the model without weights takes two tokens on the CPU, with its matrix products left out.
"""

from __future__ import annotations

import copy
import functools
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, nn

from apogee._patch import probing
from apogee._runtime import versions

_MOST_ELEMENTS = 2**20  # of a stand-in for a weight that has memory of its own
_LOOKS_AT_SHAPE = {Tensor.shape.__get__, Tensor.device.__get__, Tensor.ndim.__get__, Tensor.size, Tensor.dim}  # type: ignore[attr-defined]


def only_multiplied(model: nn.Module, norms: Sequence[nn.Module], notes: list[str]) -> set[int]:
    """The ids of those norms. Only transformers' text models tell us what input they take."""
    root = next((each for each in model.modules() if getattr(type(each), "main_input_name", None) == "input_ids"), None)
    if root is None or versions.TORCH < (2, 1):
        return set()
    try:
        with probing.leaving_no_trace(), torch.no_grad():
            return _watch(root, set(map(id, norms)))
    except Exception as error:  # The model's own code may fail in any way. The report says so.
        notes.append(f"Under autocast the norms keep their own dtype: a trial run failed ({probing.describe(error)}).")
        return set()


def _blank(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    shape = tensor.shape if tensor.numel() <= _MOST_ELEMENTS else ()
    return torch.zeros(shape, dtype=dtype, device=probing.CPU).expand(tensor.shape)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (tuple, list, dict)):
        return [found for each in (value.values() if isinstance(value, dict) else value) for found in _tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def _autocast_state() -> list[Any]:
    """A model may turn it off around a product that needs float32."""
    return [versions.autocast_dtype(kind) for kind in ("cpu", "cuda")]


def _watch(root: nn.Module, norms: set[int]) -> set[int]:
    outputs: dict[int, tuple[Tensor, int]] = {}  # by id: each output or view of one, and its norm
    multiplied: set[int] = set()
    read: set[int] = set()

    def sources(value: Any) -> list[int]:
        return [outputs[id(tensor)][1] for tensor in _tensors_in(value) if id(tensor) in outputs]

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function in (nn.functional.linear, torch.addmm):
                rows, width = (args[1], args[2].shape[1]) if function is torch.addmm else (args[0], args[1].shape[0])
                (multiplied if _autocast_state() == casting else read).update(sources(rows))
                read.update(sources([each for each in (*args, kwargs) if each is not rows]))
                return rows.new_zeros(*rows.shape[:-1], width)
            if function is nn.functional.embedding:
                return args[1].new_zeros(*args[0].shape, args[1].shape[1])
            result = function(*args, **(kwargs or {}))
            if function in (Tensor.view, Tensor.reshape) and id(args[0]) in outputs:
                outputs[id(result)] = (result, outputs[id(args[0])][1])
            elif function not in _LOOKS_AT_SHAPE:
                read.update(sources([args, kwargs]))
            return result

    def call(original: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if any(each is not None and each.dim() > 2 for each in original._parameters.values()):  # experts
            read.update(sources([args, kwargs]))
            return args[0].clone()
        result = forward(*args, **kwargs)
        if id(original) in norms:
            outputs[id(result)] = (result, id(original))
        else:
            read.update(sources(result))  # whoever calls this module gets it, as with `last_hidden_state`
        return result

    twin = probing.stand_in(root, _blank)
    for name, original in root.named_modules(remove_duplicate=False):
        attributes = vars(twin.get_submodule(name))
        attributes["_compiled_call_impl"] = functools.partial(call, original, attributes["_compiled_call_impl"])
        if "gradient_checkpointing" in attributes:
            attributes["gradient_checkpointing"] = False
        if hasattr(attributes.get("config"), "_attn_implementation_internal"):  # others may need a GPU
            attributes["config"] = copy.copy(attributes["config"])
            attributes["config"]._attn_implementation_internal = "eager"
            attributes["config"].output_router_logits = False  # hooks collect those, and the copy has none
    tokens = torch.ones(1, 2, dtype=torch.int64, device=probing.CPU)
    inputs = ["input_ids", *(["decoder_input_ids"] if getattr(twin.config, "is_encoder_decoder", False) else [])]
    for training in (True, False):
        nn.Module.train(twin, training)
        with torch.autocast("cpu"), torch.autocast("cuda", enabled=torch.cuda.is_available()), Watch():
            casting = _autocast_state()
            twin(**dict.fromkeys(inputs, tokens))
    return multiplied - read
