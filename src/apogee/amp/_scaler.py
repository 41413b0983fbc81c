"""The loss scale, and unscaling by it."""

from __future__ import annotations

import warnings
from typing import Any, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import jobs
from apogee._multi_tensor.plan import Plan
from apogee._multi_tensor.tracing import Cell

SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_HOPELESS_SCALE = 2.0**-24  # float16's smallest number: a scale below this cannot be what overflows


class LossScaler:
    """A static scale, or with "dynamic" one that shrinks on overflow and grows after `scale_window` clean steps."""

    # Apex's pickles lack these.
    _scale_factor = 2.0
    _warned = False

    def __init__(
        self,
        loss_scale: float | str,
        init_scale: float = 2.0**16,
        scale_factor: float = 2.0,
        scale_window: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        self.dynamic = loss_scale == "dynamic"
        self._loss_scale = float(min(max_loss_scale, init_scale) if self.dynamic else loss_scale)
        self._scale_factor, self._scale_seq_len = scale_factor, scale_window
        self._min_loss_scale, self._max_loss_scale = min_loss_scale, max_loss_scale
        self._unskipped, self._has_overflow = 0, False
        self._overflow_buf = torch.zeros(1, dtype=torch.int32, device="cpu")  # it moves to the gradients' device

    def loss_scale(self) -> float:
        return self._loss_scale

    def clear_overflow_state(self) -> None:
        self._has_overflow = False
        self._overflow_buf.zero_()

    def unscale(
        self,
        model_grads: Sequence[Tensor],
        master_grads: Sequence[Tensor],
        unused_scale: Any = None,
        models_are_masters: bool = False,
        scale_override: float | None = None,
    ) -> None:
        """master = model / scale. Notes inf or NaN in `model_grads`."""
        if self._has_overflow:
            return
        factor = 1 / (self._loss_scale if scale_override is None else scale_override)
        in_place = len(model_grads) == len(master_grads) and all(a is b for a, b in zip(model_grads, master_grads))
        if in_place and factor == 1 and not self.dynamic:
            return
        for plan, flag in self._plans([model_grads] if in_place else [model_grads, master_grads]):
            plan.run(jobs.scale, factor, Cell(flag))
            self._collect(plan, flag)

    def unscale_with_stashed(
        self,
        model_grads: Sequence[Tensor],
        stashed_master_grads: Sequence[Tensor],
        master_grads: Sequence[Tensor],
        scale_override: tuple[float, float, float] | None = None,
    ) -> None:
        """master = model / scale + stashed. The override gives the scales of model, stashed and master."""
        if self._has_overflow:
            return
        model_scale, stashed_scale, out_scale = scale_override or (self._loss_scale, 1.0, 1.0)
        for plan, flag in self._plans([model_grads, stashed_master_grads, master_grads]):
            plan.run(jobs.axpby, out_scale / model_scale, out_scale / stashed_scale, Cell(flag))
            self._collect(plan, flag)

    def update_scale(self) -> bool:
        """Adjust the scale to what the unscaling found, and say whether to skip the step. Waits for the GPU once."""
        if not self.dynamic:
            self._unskipped += 1
            return False
        self._has_overflow = self._has_overflow or bool(self._overflow_buf.item())
        if self._has_overflow:
            self._shrink()
            return True
        self._unskipped, self._warned = self._unskipped + 1, False
        if self._unskipped >= self._scale_seq_len:
            self._loss_scale = float(min(self._max_loss_scale, self._loss_scale * self._scale_factor))
            self._unskipped = 0
        return False

    def is_hopeless(self) -> bool:
        """Whether a smaller scale is either not allowed or of no use."""
        return self._loss_scale <= max(self._min_loss_scale or 0.0, _HOPELESS_SCALE)

    def restore(self, loss_scale: float, unskipped: int) -> None:
        """Apex's scale could sink to 0, and its checkpoints keep that."""
        self._loss_scale, self._unskipped = max(float(loss_scale), SMALLEST_SCALE), unskipped

    def _shrink(self) -> None:
        if self.is_hopeless() and not self._warned:
            self._warned = True
            warnings.warn(
                f"The gradients are still inf or NaN at loss scale {self._loss_scale}, so the scale is not the cause. "
                "Look for a NaN in the loss or the inputs. Steps are skipped until the gradients are finite.",
                RuntimeWarning,
                stacklevel=2,
            )
        self.restore(max(self._loss_scale / self._scale_factor, self._min_loss_scale or 0.0), 0)

    def _plans(self, lists: list[Sequence[Tensor]]) -> list[tuple[Plan, Tensor]]:
        """A plan and a flag for each device."""
        if not any(lists):
            return []
        if len(set(map(len, lists))) > 1:
            raise RuntimeError(f"Size mismatch among tensor lists: they have {[len(each) for each in lists]} tensors.")
        options: dict[str, Any] = dict(written=[len(lists) - 1], sparse=range(len(lists)), complexes=True)
        whole = Plan(lists, **options)
        devices = whole.layout.devices
        if self._overflow_buf.device.type == "cpu" and devices[0].type != "cpu":
            self._overflow_buf = self._overflow_buf.to(devices[0], non_blocking=True)
        if devices == [self._overflow_buf.device]:
            return [(whole, self._overflow_buf)]
        shares = [[[tensor for tensor in each if tensor.device == device] for each in lists] for device in devices]
        flags = [torch.zeros(1, dtype=torch.int32, device=device) for device in devices]
        return [(Plan(share, **options), flag) for share, flag in zip(shares, flags)]

    def _collect(self, plan: Plan, flag: Tensor) -> None:
        plan.share_flag(flag)
        if flag is not self._overflow_buf:
            self._overflow_buf.logical_or_(flag.to(self._overflow_buf.device, non_blocking=self._overflow_buf.is_cuda))
