"""An optimizer wrapper that scales the loss and keeps float32 masters."""

from __future__ import annotations

import copy
from typing import Any, Callable, Iterable, Mapping, NoReturn

from torch import Tensor

from apogee._multi_tensor import jobs
from apogee._multi_tensor.plan import Plan
from apogee.amp._fp16.copies import pair_gradients
from apogee.amp._fp16.masters import MasterLists
from apogee.amp._gradients import clear
from apogee.amp._scaler import LossScaler
from apogee.amp._stash import note_skipped_step
from apogee.amp._state import maybe_print
from apogee.optim._clip import clip_grad_norm_

_SAVED_FLAGS = ("dynamic_loss_scale", "overflow", "first_closure_call_this_step")


class FP16_Optimizer(MasterLists):
    """Makes `init_optimizer` update float32 masters of its 16-bit parameters.

    Call `optimizer.backward(loss)` in place of `loss.backward()`. With `dynamic_loss_scale`, a step whose gradients
    overflow is skipped; `dynamic_loss_args` are keyword arguments for `apex.amp.scaler.LossScaler`.
    """

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        self.dynamic_loss_scale = bool(dynamic_loss_scale)
        if dynamic_loss_scale:
            self.loss_scaler = LossScaler("dynamic", **(dynamic_loss_args or {}))
        else:
            self.loss_scaler = LossScaler(static_loss_scale)
        if not 0 < self.loss_scale < float("inf"):
            raise ValueError(f"The loss scale must be positive and finite, but is {self.loss_scale}.")
        self.overflow, self.first_closure_call_this_step = False, True
        self.clip_grad_norm = clip_grad_norm_
        # What the model's 16-bit and float32 gradients are multiplied by at present; None while they are zero.
        self._grad_scales: tuple[float, float] | None = (1.0, 1.0)
        self._backward_scale: float | None = None  # of a backward pass that is yet to be unscaled
        super().__init__(init_optimizer, verbose)

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler._loss_scale = float(value)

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

    # Gradients

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        """Add the gradients of `loss` to those present. Only the last of several calls needs `update_master_grads`."""
        self._adopt_parameters()
        scale = self.loss_scale
        for params, held in zip((self.all_fp16_params, self.all_fp32_from_fp32_params), self._grad_scales or ()):
            grads = _gradients(params) if held != scale else []
            if grads:  # autograd is about to add to them, so they need the same scale
                Plan([grads], written=[0], sparse=[0]).run(jobs.scale, scale / held)
        self._grad_scales, self._backward_scale = (scale, scale), scale
        (loss.float() * scale).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Give the optimizer unscaled gradients, set `overflow` and adjust a dynamic scale."""
        self._adopt_parameters()
        scaler, scale = self.loss_scaler, self._backward_scale or self.loss_scale
        scaler.clear_overflow_state()
        halves, masters = pair_gradients(self.all_fp16_params, self.all_fp32_from_fp16_params)
        floats = _gradients(self.all_fp32_from_fp32_params)
        for sources, targets in ((halves, masters), (floats, floats)):
            if sources:
                scaler.unscale(sources, targets, scale_override=scale)
        self._grad_scales, self._backward_scale = (scale, 1.0), None
        self.overflow = scaler.update_scale()

    def zero_grad(self, set_grads_to_None: bool = False, *, set_to_none: bool = False) -> None:
        """Zero the gradients of the masters and of the model. Either argument drops them instead."""
        clear((*self._optimized(), *self.all_fp16_params), set_grads_to_None or set_to_none)
        self._grad_scales = self._backward_scale = None

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | int:
        """Clip the unscaled gradients and return their norm from before, or -1 after an overflow."""
        return -1 if self.overflow else self.clip_grad_norm(self._optimized(), max_norm, norm_type)

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The unscaled gradients of each group, or None after an overflow."""
        if self.overflow:
            print("Warning:  the gradients overflowed, so FP16_Optimizer.inspect_master_grad_data returns None.")
            return None
        return [[None if p.grad is None else p.grad.detach() for p in group["params"]] for group in self.param_groups]

    def _optimized(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    # The step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the masters and the model, unless the gradients overflowed. A closure must call `self.backward`."""
        if self.overflow:
            note_skipped_step(self.optimizer)
            maybe_print(f"Gradient overflow.  Skipping step, reducing loss scale to {self.loss_scale}")
            return None
        self._adopt_parameters()
        try:
            with self._stand_ins.stepping(self.optimizer):
                return (
                    self.optimizer.step() if closure is None else self.optimizer.step(lambda: self._evaluate(closure))
                )
        finally:
            self.first_closure_call_this_step = True

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self._stand_ins.reconcile()  # the optimizer may have moved the masters
        self.first_closure_call_this_step = False
        while True:
            tried = self.loss_scale
            loss = closure()
            if not self.overflow:
                return loss
            if self.loss_scale >= tried:
                self.zero_grad(set_to_none=True)
                self.overflow = False  # or no later closure would ever run
                raise RuntimeError(
                    f"The closure's gradients are still inf or NaN at loss scale {tried}, which can fall no further. "
                    "Look for a NaN in the loss or the inputs, and check that the closure calls zero_grad."
                )
            maybe_print(f"OVERFLOW within closure! Skipping step, reducing loss scale to {self.loss_scale}")

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """The scaler, the inner optimizer's state and the masters. Save the model's weights beside it."""
        self._adopt_parameters()
        self._stand_ins.absorb()
        return {
            "loss_scaler": self.loss_scaler,
            **{name: getattr(self, name) for name in _SAVED_FLAGS},
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": self.fp32_from_fp16_groups,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore all but the model's weights, which may be loaded before or after."""
        for key in ("loss_scaler", *_SAVED_FLAGS, "optimizer_state_dict", "fp32_from_fp16"):
            if key not in state_dict:
                raise KeyError(f"state_dict has no {key!r}, so it is not an FP16_Optimizer's.")
        self._adopt_parameters()
        values = self._matching_masters(state_dict["fp32_from_fp16"])
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        for master, value in zip(self.all_fp32_from_fp16_params, values):
            master.detach().copy_(value.detach())
        self._stand_ins.prefer_masters()
        self.loss_scaler = copy.deepcopy(state_dict["loss_scaler"])
        for name in _SAVED_FLAGS:
            setattr(self, name, state_dict[name])

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("FP16_Optimizer should be serialized using state_dict().")


def _gradients(params: Iterable[Tensor]) -> list[Tensor]:
    return [grad for grad in (param.grad for param in params) if grad is not None]
