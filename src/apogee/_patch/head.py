"""The head of a language model. In training it returns logits that are computed only if someone reads them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from apogee._ops.define import follow_autocast
from apogee._patch import binding
from apogee._runtime import versions
from apogee._runtime.tensors import FLOATS, is_plain

KIND = "head and loss"


def is_candidate(module: nn.Module) -> bool:
    return True


def examine(module: nn.Module) -> Any:
    if versions.TORCH < (2, 1):
        return "deferring the logits needs torch 2.1; call apogee.nn.functional.linear_cross_entropy instead"
    if type(module) is not nn.Linear:
        return f"it is a {type(module).__name__}, not exactly an nn.Linear"
    return forward, None


def forward(module: Any, settings: None, input: Tensor) -> Tensor:
    trains = (
        module.training and torch.is_grad_enabled() and not binding.is_watched() and not versions.has_dispatch_mode()
    )
    if trains and binding.is_bare_linear(module) and binding.is_ordinary(input) and input.dim() > 1:
        from apogee._patch.deferred_logits import defer  # which an older torch cannot import

        given = (input, module.weight, module.bias)
        hidden, weight, bias = follow_autocast(*given)
        tensors = [each for each in (hidden, weight, bias) if each is not None]
        fits = weight.shape[1:] == hidden.shape[-1:] and len({(each.dtype, each.device) for each in tensors}) == 1
        if fits and hidden.dtype in FLOATS and all(map(is_plain, tensors)) and any(t.requires_grad for t in tensors):
            # The logits may be read after the optimizer's step. Autocast's cast is a copy already.
            kept = [
                t.clone() if t is own and t is not None and t.requires_grad else t
                for t, own in zip((weight, bias), given[1:])
            ]
            return defer(hidden, *kept)
    return type(module).forward(module, input)
