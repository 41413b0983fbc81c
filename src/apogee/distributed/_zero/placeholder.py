"""What stands in `.grad` while the optimizer has the gradient. With None there, clipping would do nothing, silently."""

from __future__ import annotations

import sys
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor

_CURE = (
    "DistributedFusedAdam has divided this gradient among the ranks, so `.grad` can only be cleared or added to, and "
    "`{}` cannot work on it. Use optimizer.clip_grad_norm or apex.contrib.clip_grad.clip_grad_norm_ to clip, "
    "optimizer.grad_norm to measure, and optimizer.unscale_grads to scale. Leave the model unwrapped."
)


class Edits:
    """What the program and autograd have done to a placeholder since the optimizer last looked."""

    __slots__ = ("added", "before_adding", "cleared", "slot")

    def __init__(self, slot: Callable[[], Any], before_adding: Callable[[], None]) -> None:
        self.slot, self.before_adding = slot, before_adding  # both weak
        self.cleared = False
        self.added: Tensor | None = None

    def clear(self) -> None:
        self.cleared, self.added = True, None

    def add(self, tensor: Tensor) -> None:
        self.before_adding()
        tensor = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
        self.added = tensor.clone() if self.added is None else self.added + tensor.to(self.added.device)


class Placeholder(Tensor):
    """A tensor without memory. It follows its parameter to other devices and dtypes."""

    edits: Edits
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, form: Tensor, dtype: torch.dtype, device: torch.device, edits: Edits) -> Placeholder:
        if hasattr(Tensor, "_make_wrapper_subclass"):
            made = Tensor._make_wrapper_subclass(cls, form.shape, strides=form.stride(), dtype=dtype, device=device)
        else:
            hollow = torch.empty_strided(form.shape, form.stride(), dtype=dtype, device=device)
            made = Tensor._make_subclass(cls, hollow)
            hollow.storage().resize_(0)
        made.edits = edits
        return made

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, first, options = function.__name__.partition(".")[0], args[0], dict(kwargs or {})
        if name == "_foreach_zero_":
            for tensor in first:
                tensor.zero_()
            return None
        if name == "zero_":
            first.edits.clear()
            return first
        if name in ("detach", "alias"):
            return cls(first, first.dtype, first.device, first.edits)
        if name == "_to_copy":
            options.pop("memory_format", None)
            like = function(torch.empty(0, dtype=first.dtype, device=first.device), **options)
            return cls(first, like.dtype, like.device, first.edits)
        if name in ("add_", "add") and type(first) is cls and not isinstance(args[1], cls):
            result = first if name == "add_" else first._twin()
            term = torch.as_tensor(args[1], device=first.device) if not isinstance(args[1], Tensor) else args[1]
            term = term if term.shape == first.shape else term.expand(first.shape)
            result.edits.add(term * options["alpha"] if "alpha" in options else term)
            return result
        raise RuntimeError(_CURE.format(name))

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """As `Module.to` does. Older torches would leave an ordinary tensor without memory."""
        self.edits.slot().param.grad = value

    def _twin(self) -> Placeholder:
        edits = Edits(self.edits.slot, self.edits.before_adding)
        edits.cleared, edits.added = self.edits.cleared, self.edits.added
        return Placeholder(self, self.dtype, self.device, edits)

    def __del__(self) -> None:
        """A gradient that is assigned after a model's `zero_grad` would hide that there was one."""
        caller = sys._getframe().f_back
        if caller is not None and caller.f_code.co_name == "zero_grad":
            self.edits.clear()

    def __deepcopy__(self, memo: Any) -> None:  # type: ignore[override]
        """A copy of the parameter is not the optimizer's, and has no gradient."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(_CURE.format("a copy to the host"))

    tolist = numpy = __reduce_ex__ = _refuse  # these read the memory without an operator

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a gradient of shape {tuple(self.shape)} that DistributedFusedAdam has divided among the ranks>"
