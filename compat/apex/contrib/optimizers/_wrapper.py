"""What the two old FP16_Optimizers share: the loss scale, the overflow check and the checkpoint's frame."""

from __future__ import annotations

import math
from typing import Any, Callable, ClassVar, Mapping, Sequence

import torch
from torch import Tensor

from apex.contrib.optimizers._old_adam import group_norm
from apogee._multi_tensor import masters
from apogee._runtime.tensors import FLOATS, to_device
from apogee._runtime.versions import eager_only
from apogee.optim._checkpoint import require_shape

Grads = Sequence[Sequence["Tensor | None"]]
_BOOKS = ("dynamic_loss_scale", "cur_scale", "cur_iter")
_DYNAMIC_BOOKS = ("last_overflow_iter", "scale_factor", "scale_window")


class Wrapper:
    _MASTERS_KEY: ClassVar[str]  # the attribute, and the checkpoint's key
    _fingerprints: list[list[Tensor]] | None = None  # Apex's pickles have none

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        self.optimizer, self.verbose = init_optimizer, verbose
        self.dynamic_loss_scale, self.cur_scale, self.cur_iter = bool(dynamic_loss_scale), static_loss_scale, 0
        if dynamic_loss_scale:
            self._start_dynamic(**(dynamic_loss_args or {}))
        if not 0 < self.cur_scale < math.inf:
            raise ValueError(f"The loss scale must be positive and finite, not {self.cur_scale}.")
        self._check_optimizer()
        self.fp16_groups: list[list[Tensor]] = [list(group["params"]) for group in init_optimizer.param_groups]
        for param in self._weights():
            if param.dtype not in FLOATS:
                raise TypeError(f"FP16_Optimizer takes floating-point parameters, not {param.dtype}.")
        with torch.no_grad():
            self._install_masters()
        self._trust_masters()

    def _start_dynamic(self, init_scale: float = 2**16, scale_factor: float = 2, scale_window: int = 1000) -> None:
        self.cur_scale, self.scale_factor, self.scale_window = init_scale, scale_factor, scale_window
        self.last_overflow_iter = -1

    # What the two differ in

    def _check_optimizer(self) -> None:
        """Raise unless the optimizer, with its present settings, can be wrapped."""

    def _install_masters(self) -> None:
        raise NotImplementedError

    def _masters(self) -> Sequence[Sequence[Tensor]]:
        """One for each entry of `fp16_groups`."""
        raise NotImplementedError

    def _prepare_update(self, grads: Grads, norms: Sequence[Tensor | None]) -> Callable[[], Any]:
        """It writes nothing until it is called."""
        raise NotImplementedError

    def _inner_state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def _load_inner(self, saved: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(saved)

    # The masters

    def _weights(self) -> list[Tensor]:
        return joined(self.fp16_groups)

    def _trust_masters(self) -> None:
        """From now on, only a later write to the model outranks a master."""
        self._fingerprints = [list(map(masters.fingerprints_for, group)) for group in self.fp16_groups]
        self._run_on_masters(masters.prefer_masters)

    def _run_on_masters(self, job: Any) -> None:
        masters.run(job, joined(self._masters()), self._weights(), joined(self._fingerprints or ()))

    # The interface

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, value: Any) -> None:
        self.optimizer.state = value

    @property
    def param_groups(self) -> Any:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: Any) -> None:
        self.optimizer.param_groups = value

    def backward(self, loss: Tensor, retain_graph: bool | None = None) -> None:
        """In place of `loss.backward()`. The model's gradients add up, and stay scaled."""
        (loss.to(torch.promote_types(loss.dtype, torch.float32)) * float(self.cur_scale)).backward(None, retain_graph)

    def zero_grad(self, set_grads_to_None: bool = True, *, set_to_none: bool | None = None) -> None:
        for param in self._weights():
            if set_grads_to_None if set_to_none is None else set_to_none:
                param.grad = None
            elif param.grad is not None:
                param.grad = param.grad.detach().zero_()

    @eager_only
    def step(self, closure: Any = None) -> None:
        """Update the masters and the model, unless a gradient is inf or NaN. As in Apex, `closure` is not called."""
        if len(self.param_groups) != len(self.fp16_groups):
            raise RuntimeError(
                f"FP16_Optimizer has masters for {len(self.fp16_groups)} groups, but its optimizer now has "
                f"{len(self.param_groups)}. Add all groups before wrapping it."
            )
        if self._fingerprints is None:
            self._trust_masters()
        with torch.no_grad():
            grads = [[param.grad for param in group] for group in self.fp16_groups]
            present = [[grad for grad in group if grad is not None] for group in grads]
            norms = [group_norm(group) if group else None for group in present]
            update = self._prepare_update(grads, norms)  # while the GPU measures
            measured = [norm for norm in norms if norm is not None]
            gathered = torch.stack([to_device(norm, measured[0].device) for norm in measured]) if measured else None
            overflow = gathered is not None and not all(map(math.isfinite, gathered.tolist()))
            if not overflow:
                update()
        self._update_scale(overflow)

    def _update_scale(self, skip: bool) -> None:
        if skip and (self.verbose or not self.dynamic_loss_scale):
            kind = "dynamic" if self.dynamic_loss_scale else "static"
            print(f"\nGrad overflow on iteration {self.cur_iter}\nUsing {kind} loss scale of {self.cur_scale}")
        if self.dynamic_loss_scale and skip:
            self.cur_scale, self.last_overflow_iter = max(self.cur_scale / self.scale_factor, 1), self.cur_iter
        elif self.dynamic_loss_scale and (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0:
            self.cur_scale *= self.scale_factor
        self.cur_iter += 1

    def state_dict(self) -> dict[str, Any]:
        if self._fingerprints is not None:
            self._run_on_masters(masters.absorb)
        books = _BOOKS + _DYNAMIC_BOOKS * self.dynamic_loss_scale
        saved = {name: getattr(self, name) for name in books}
        saved["optimizer_state_dict"] = self._inner_state_dict()
        saved[self._MASTERS_KEY] = getattr(self, self._MASTERS_KEY)
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The model gets the loaded masters with the next step. A misfit changes nothing."""
        books = _BOOKS + _DYNAMIC_BOOKS * bool(state_dict.get("dynamic_loss_scale"))
        for key in (*books, "optimizer_state_dict", self._MASTERS_KEY):
            if key not in state_dict:
                name = f"{type(self).__module__}.{type(self).__name__}"
                raise ValueError(f"state_dict has no {key!r}, so it is not one of {name}: it has {list(state_dict)}.")
        pairs = _paired(self._MASTERS_KEY, getattr(self, self._MASTERS_KEY), state_dict[self._MASTERS_KEY])
        self._load_inner(state_dict["optimizer_state_dict"])
        for name in books:
            setattr(self, name, state_dict[name])
        with torch.no_grad():
            for master, saved in pairs:
                master.copy_(saved)
        self._trust_masters()


def joined(groups: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [tensor for group in groups for tensor in group]


def _paired(name: str, ours: Any, theirs: Any) -> list[tuple[Tensor, Tensor]]:
    """Each of our masters with the saved one, through any nesting of lists."""
    if isinstance(ours, Tensor):
        require_shape(f"The checkpoint's {name}", theirs, "this optimizer's", ours)
        return [(ours, theirs)]
    if len(theirs) != len(ours):
        raise ValueError(f"The checkpoint's {name} has {len(theirs)} entries, but this optimizer's has {len(ours)}.")
    return [pair for index, both in enumerate(zip(ours, theirs)) for pair in _paired(f"{name}[{index}]", *both)]
