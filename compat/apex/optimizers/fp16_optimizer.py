"""The FP16_Optimizer of the BERT scripts, which keeps one flat master for each group."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apex._explicit_step import Row, enter_checkpoint, prepare_update, read_checkpoint, wide_zeros
from apex.contrib.optimizers import _old_adam, fused_adam
from apex.contrib.optimizers._wrapper import Grads, Wrapper
from apogee._multi_tensor.overlap import clusters, extent
from apogee._multi_tensor.plan import Work
from apogee._runtime.tensors import compute_dtype
from apogee.optim import FusedAdam
from apogee.optim._groups import COUNT_KEY, State, check_hyperparameters


class FP16_Optimizer(Wrapper):
    """Float32 masters and loss scaling around a FusedAdam, with the update of `apex.contrib.optimizers.FusedAdam`.

    Each group is clipped by its own norm, and has one count of steps. A parameter without a gradient is skipped.

    Args:
        dynamic_loss_args: any of `init_scale`, `scale_factor` and `scale_window`.
    """

    _MASTERS_KEY = "fp32_groups_flat"

    def _check_optimizer(self) -> None:
        optimizer = self.optimizer
        if not isinstance(optimizer, (FusedAdam, fused_adam.FusedAdam)):
            raise TypeError(
                f"apex.optimizers.FP16_Optimizer wraps only FusedAdam, not {type(optimizer).__name__}. "
                "apex.fp16_utils.FP16_Optimizer takes any optimizer."
            )
        for index, group in enumerate(optimizer.param_groups):
            check_hyperparameters(f"param_groups[{index}]", group)
            for name in ("capturable", "master_weights", "state_dtype"):
                if group.get(name, getattr(optimizer, name, None)):
                    raise ValueError(f"FP16_Optimizer keeps masters and moments itself. Leave out {name}.")
            if group["weight_decay"] != 0 and not group.get("adam_w_mode", getattr(optimizer, "adam_w_mode", True)):
                raise ValueError("FP16_Optimizer has only AdamW's weight decay. Leave out adam_w_mode=False.")

    def _install_masters(self) -> None:
        self._check_weights()
        self.fp16_groups_flat: list[Tensor] = []
        self.fp32_groups_flat: list[Tensor] = []
        usual_device = next((weight.device for weight in self._weights()), torch.device("cpu"))
        for group, params in zip(self.param_groups, self.fp16_groups):
            device = params[0].device if params else usual_device
            master = _flatten(params, compute_dtype(param.dtype for param in params), device).requires_grad_()
            alike = [param for param in params if param.dtype is params[0].dtype]
            self.fp16_groups_flat.append(_flatten(alike, alike[0].dtype if alike else torch.float16, device))
            for param, view in zip(alike, _unflatten(self.fp16_groups_flat[-1], alike)):
                param.data = view
            self.fp32_groups_flat.append(master)
            group["params"] = [master]
            group["max_grad_norm"] = group.get("max_grad_norm") or 0.0

    def _check_weights(self) -> None:
        weights = self._weights()
        if any(self.state.get(param) for param in weights):
            raise ValueError(
                "The optimizer already has state for single parameters, which flat masters would lose. "
                "Wrap it before its first step, and load checkpoints into the wrapper."
            )
        for index, params in enumerate(self.fp16_groups):
            if len({param.device for param in params}) > 1:
                raise ValueError(f"Group {index} spans several devices. Make a group for each.")
        if any(clusters([param.data_ptr() for param in weights], list(map(extent, weights)))):
            raise ValueError("Some parameters share memory, which flattening would untie. Use one Parameter for both.")

    def _views(self, index: int, role: str, flat: Tensor) -> list[Tensor]:
        """The parameters' parts of a master or a moment. They are kept until someone replaces that tensor."""
        kept = vars(self).setdefault("_kept_views", {})
        form = (flat.data_ptr(), flat.dtype, flat.shape)
        if kept.get((index, role), [None])[0] != form:
            kept[index, role] = form, _unflatten(flat.detach(), self.fp16_groups[index])
        return kept[index, role][1]

    def _masters(self) -> Sequence[Sequence[Tensor]]:
        return [self._views(index, "master", flat) for index, flat in enumerate(self.fp32_groups_flat)]

    def _prepare_update(self, grads: Grads, norms: Sequence[Tensor | None]) -> Callable[[], Any]:
        self._check_optimizer()
        work: list[Work] = []
        states: dict[Tensor, State] = {}
        listed = zip(self.param_groups, self.fp32_groups_flat, self._masters(), self._fingerprints or ())
        for index, (group, flat, masters, prints) in enumerate(listed):
            if norms[index] is None:
                continue
            state = self.state.get(flat) or {COUNT_KEY: 0, **{key: wide_zeros(flat) for key in _old_adam.MOMENTS}}
            count, moments = int(state[COUNT_KEY]), [self._views(index, key, state[key]) for key in _old_adam.MOMENTS]
            columns = zip(zip(grads[index], masters, *moments), self.fp16_groups[index], prints)
            rows = [Row(position, count, *row) for position, row in enumerate(columns) if row[0][0] is not None]
            settings = _old_adam.settings(group, getattr(self.optimizer, "eps_mode", 1))
            control = _old_adam.control(group, [row.tensors[0] for row in rows], self.cur_scale, norms[index])
            work += prepare_update(_old_adam.UPDATE, settings, control, rows, index)
            states[flat] = {**state, COUNT_KEY: count + 1}
        return functools.partial(self._apply, work, states)

    def _apply(self, work: Sequence[Work], states: dict[Tensor, State]) -> None:
        for each in work:
            each()
        self.state.update(states)
        self.optimizer._opt_called = True  # or a scheduler on it would warn of a missing step
        if hasattr(self.optimizer, "_step_count"):
            self.optimizer._step_count += 1

    def _inner_state_dict(self) -> dict[str, Any]:
        return torch.optim.Optimizer.state_dict(self.optimizer)

    def _load_inner(self, saved: dict[str, Any]) -> None:
        groups, states = read_checkpoint(self.optimizer, saved, _old_adam.MOMENTS)
        _old_adam.require_counts(groups, states)
        enter_checkpoint(self.optimizer, groups, states)
        vars(self).pop("_kept_views", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_kept_views"}


def _flatten(params: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
    flat = torch.empty(sum(param.numel() for param in params), dtype=dtype, device=device)
    for view, param in zip(_unflatten(flat, params), params):
        view.copy_(param)
    return flat


def _unflatten(flat: Tensor, params: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([param.numel() for param in params]) if params else ()
    return [part.view(param.shape) for part, param in zip(parts, params)]
