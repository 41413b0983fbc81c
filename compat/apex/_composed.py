"""Apex's autograd Functions that are plain compositions of torch's operators here."""

from __future__ import annotations

import types
from typing import Any

import torch


class Composed(torch.autograd.Function):
    """Autograd differentiates `forward` itself, unless a client's subclass brings a `backward`."""

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.backward is torch.autograd.Function.backward:
            return cls.forward(types.SimpleNamespace(), *args, **kwargs)
        return super().apply(*args, **kwargs)
