"""The contrib FP16_Optimizer, which keeps one master for each parameter."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apex.contrib.optimizers._listed import ListedOptimizer
from apex.contrib.optimizers._wrapper import Grads, Wrapper, joined
from apex.contrib.optimizers.fused_adam import FusedAdam
from apex.contrib.optimizers.fused_sgd import FusedSGD
from apogee._multi_tensor import jobs, masters
from apogee._multi_tensor.plan import Plan
from apogee._runtime.tensors import compute_dtype
from apogee._runtime.versions import mark_written


def _has_plain_step(optimizer: ListedOptimizer) -> bool:
    """Whether no subclass, hook or scheduler waits for a call of `step`."""
    watchers = ("step", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    return type(optimizer) in (FusedAdam, FusedSGD) and not any(map(vars(optimizer).get, watchers))


class FP16_Optimizer(Wrapper):
    """Float32 masters and loss scaling for the optimizers of `apex.contrib.optimizers`, or any other.

    Args:
        dynamic_loss_args: any of `init_scale`, `scale_factor` and `scale_window`.
    """

    _MASTERS_KEY = "fp32_groups"

    def _install_masters(self) -> None:
        self.fp32_groups = [[self._master_for(param) for param in group] for group in self.fp16_groups]
        for group, listed in zip(self.param_groups, self.fp32_groups):
            group["params"] = listed
        weights = self._weights()
        self.overflow_buf = torch.zeros(1, dtype=torch.int32, device=weights[0].device if weights else "cpu")

    def _master_for(self, param: Tensor) -> Tensor:
        dtype = compute_dtype([param.dtype])
        master = param.detach().to(dtype, copy=True).requires_grad_()
        if param in self.state:  # as after a resume
            self.state[master] = {
                key: value.to(dtype) if isinstance(value, Tensor) and value.dtype is param.dtype else value
                for key, value in self.state.pop(param).items()
            }
        return master

    def _masters(self) -> Sequence[Sequence[Tensor]]:
        return self.fp32_groups

    def _trust_masters(self) -> None:
        super()._trust_masters()
        masters.mirror_sharing(joined(self.fp32_groups), self._weights(), joined(self._fingerprints or ()))

    def _prepare_update(self, grads: Grads, norms: Sequence[Tensor | None]) -> Callable[[], Any]:
        if not isinstance(self.optimizer, ListedOptimizer):
            return functools.partial(self._step_on_master_grads, grads)
        prints = dict(zip(map(id, joined(self.fp32_groups)), joined(self._fingerprints or ())))
        if _has_plain_step(self.optimizer):
            return self.optimizer._prepare(grads, self.fp16_groups, self.cur_scale, norms, prints)
        return functools.partial(self._step_with_lists, grads, norms, prints)

    def _step_with_lists(self, grads: Grads, norms: Sequence[Tensor | None], prints: dict[int, Tensor]) -> None:
        self.optimizer._fingerprints = prints
        try:
            self.optimizer.step(grads=grads, output_params=self.fp16_groups, scale=self.cur_scale, grad_norms=norms)
        finally:
            del self.optimizer._fingerprints

    def _step_on_master_grads(self, grads: Grads) -> None:
        pairs = [pair for group in zip(grads, self.fp32_groups) for pair in zip(*group) if pair[0] is not None]
        for _, master in pairs:
            master.grad = torch.empty_like(master)
        try:
            lists: Any = [[grad for grad, _ in pairs], [master.grad for _, master in pairs]]
            Plan(lists, written=[1]).run(jobs.scale, 1 / self.cur_scale)
            self._run_on_masters(masters.absorb)
            self.optimizer.step()
        finally:
            for _, master in pairs:
                master.grad = None
        self._run_on_masters(masters.publish)
        mark_written(self._weights())
