"""An optimizer wrapper that scales the loss and keeps float32 masters."""

from __future__ import annotations

import copy
from typing import Any, Callable, Mapping, NoReturn, Sequence

import torch
from torch import Tensor

from apogee._runtime.tensors import HALVES
from apogee.amp._block import Block
from apogee.amp._scaler import LossScaler
from apogee.amp._stash import parameter_lists
from apogee.amp._state import maybe_print
from apogee.amp._step import Phase, Step
from apogee.optim._checkpoint import require_shape
from apogee.optim._clip import clip_grad_norm_
from apogee.optim._wrapper import OptimizerWrapper

_SAVED_FLAGS = ("dynamic_loss_scale", "overflow", "first_closure_call_this_step")


class FP16_Optimizer(OptimizerWrapper):
    """Makes `init_optimizer` update float32 masters of its 16-bit parameters.

    Call `optimizer.backward(loss)` in place of `loss.backward()`. With `dynamic_loss_scale`, a step whose gradients
    overflow is skipped; `dynamic_loss_args` are keyword arguments for `apex.amp.scaler.LossScaler`.
    """

    _INNER = "optimizer"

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
        self.optimizer, self.verbose = init_optimizer, verbose
        for index, group in enumerate(self.param_groups):
            self.maybe_print(f"FP16_Optimizer processing param group {index}:")
            for param in filter(lambda param: param.requires_grad, group["params"]):
                if param.dtype not in (*HALVES, torch.float32):
                    raise TypeError(f"Wrapped parameters must be float32, float16 or bfloat16. Received {param.type()}")
                self.maybe_print(f"FP16_Optimizer received {param.type()} with {param.size()}")
        self._step = Step(init_optimizer, with_masters=True)
        self._step.adopt()
        self._unscaled: list[tuple[Tensor, int]] = []  # the gradients that await a step, with their versions

    def __getattr__(self, name: str) -> Any:
        """`fp16_groups`, `all_fp32_from_fp16_params` and the other lists of parameters."""
        lists = parameter_lists(self._step, self.optimizer) if "fp" in name else {}
        return lists[name] if name in lists else super().__getattr__(name)

    def maybe_print(self, msg: str) -> None:
        if self.verbose:
            print(msg)

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler._loss_scale = float(value)

    # Gradients

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        """Add the gradients of `loss` to those present. Only the last of several calls needs `update_master_grads`."""
        with Block([self._step], self.loss_scaler).backward(loss, not update_master_grads, carry_all=True) as scaled:
            scaled.backward(retain_graph=retain_graph)
        if update_master_grads:
            self._note_unscaled()

    def update_master_grads(self) -> None:
        """Give the optimizer unscaled gradients, set `overflow` and adjust a dynamic scale."""
        step = self._step
        if step.phase is not Phase.DELAYED:  # the program has scaled the loss itself, if there was a backward at all
            step.adopt()
            present = {id(grad): grad._version for grad, _ in self._stamps()}
            if present == {id(grad): version for grad, version in self._unscaled}:
                return
            if any(id(grad) in present for grad, _ in self._unscaled):
                raise RuntimeError(
                    "These gradients were unscaled once, and have been written since. To add up several backwards, "
                    "call update_master_grads only after the last. To start afresh, call optimizer.zero_grad."
                )
            step.overflow = None
            Block([step], self.loss_scaler).delay([step])
        step.end_delay()
        self._note_unscaled()

    def _stamps(self) -> list[tuple[Tensor, int]]:
        grads = (param.grad for param in self._step.gradients.params)
        return [(grad, grad._version) for grad in grads if grad is not None]

    def _note_unscaled(self) -> None:
        self.overflow, self._unscaled = self._step.overflow is not None, self._stamps()

    def zero_grad(self, set_grads_to_None: bool = False, *, set_to_none: bool = False) -> None:  # type: ignore[override]
        """Zero the gradients of the masters and of the model. Either argument drops them instead."""
        self._step.zero_grad(bool(set_grads_to_None or set_to_none))
        self._unscaled = []

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | int:
        """Clip the unscaled gradients and return their norm from before, or -1 after an overflow."""
        return -1 if self.overflow else self.clip_grad_norm(self._optimized(), max_norm, norm_type)

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The unscaled gradients of each group, or None after an overflow."""
        if self.overflow:
            print("Warning:  the gradients overflowed, so FP16_Optimizer.inspect_master_grad_data returns None.")
            return None
        self._step.link()
        return [[None if p.grad is None else p.grad.detach() for p in group["params"]] for group in self.param_groups]

    def _optimized(self) -> list[Tensor]:
        self._step.link()
        return [param for group in self.param_groups for param in group["params"]]

    # The step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Update the masters and the model, unless the gradients overflowed. A closure must call `self.backward`."""
        step, was_counted = self._step, self._step.overflow is not None
        self._unscaled = []
        # A program that sets `overflow` has its way, unless a later look at the gradients finds one.
        found = step.settle()
        self.overflow = (self.overflow and found) if was_counted else (self.overflow or found)
        if self.overflow:
            step.note_skip()
            maybe_print(f"Gradient overflow.  Skipping step, reducing loss scale to {self.loss_scale}")
            return None
        try:
            with step.updating():
                inner = self.optimizer.step
                return inner() if closure is None else inner(lambda: self._evaluate(closure))
        finally:
            self.first_closure_call_this_step = True

    def _master_params_to_model_params(self) -> None:
        self._step.masters.overwrite_weights()

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self._step.masters.fetch()  # the optimizer may have moved the masters
        self.first_closure_call_this_step = False
        while True:
            tried = self.loss_scale
            loss = closure()
            self.overflow = self._step.settle()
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
        self._step.adopt()
        self._step.masters.reconcile()
        return {
            "loss_scaler": self.loss_scaler,
            **{name: getattr(self, name) for name in _SAVED_FLAGS},
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": self.fp32_from_fp16_groups,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:  # type: ignore[override]
        """Restore all but the model's weights, which may be loaded before or after."""
        for key in ("loss_scaler", *_SAVED_FLAGS, "optimizer_state_dict", "fp32_from_fp16"):
            if key not in state_dict:
                raise KeyError(f"state_dict has no {key!r}, so it is not an FP16_Optimizer's.")
        self._step.adopt()
        values = self._matching_masters(state_dict["fp32_from_fp16"])
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        for master, value in zip(self.all_fp32_from_fp16_params, values):
            master.detach().copy_(value.detach())
        self._step.masters.prefer_masters()
        self.loss_scaler = copy.deepcopy(state_dict["loss_scaler"])
        for name in _SAVED_FLAGS:
            setattr(self, name, state_dict[name])

    def _matching_masters(self, saved: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """The saved masters as one list, once they are known to fit."""
        theirs, ours = [len(group) for group in saved], [len(group) for group in self.fp32_from_fp16_groups]
        if theirs != ours:
            raise ValueError(
                f"state_dict['fp32_from_fp16'] has groups of {theirs} masters, but this optimizer's have {ours}. "
                "The same parameters must be 16-bit and trainable as when it was saved."
            )
        for index, (values, masters) in enumerate(zip(saved, self.fp32_from_fp16_groups)):
            for position, (value, master) in enumerate(zip(values, masters)):
                require_shape(f"state_dict['fp32_from_fp16'][{index}][{position}]", value, "its parameter", master)
        return [value for group in saved for value in group]

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("FP16_Optimizer should be serialized using state_dict().")
