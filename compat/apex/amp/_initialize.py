from __future__ import annotations

import itertools
from typing import Any, Callable, MutableMapping

from torch import Tensor, nn

from apogee._runtime.tensors import HALVES
from apogee.amp._walk import applier, to_type


class O2StateDictHook:
    """Applies `fn` to a module's own 16-bit parameters and buffers in its state dict. Amp itself does without."""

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
