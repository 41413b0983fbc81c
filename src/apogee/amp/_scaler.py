"""The loss scale, and the check that steers it."""

from __future__ import annotations

import math
import threading
import warnings
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import jobs
from apogee._multi_tensor.plan import Plan
from apogee._multi_tensor.tracing import Cell, Job

SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_HOPELESS_SCALE = 2.0**-24  # float16's smallest number: a scale below this cannot be what overflows
_FIRST_SCALE = 2.0**16
_lock = threading.RLock()  # threads may share a scaler, and scalers get pickled


class Check:
    """Runs jobs that write their last list and take a flag last, and gathers what they find on all devices."""

    def __init__(self, wanted: bool = True, flag: Tensor | None = None) -> None:
        self._wanted, self.flag = wanted, flag

    def run(self, job: Job, lists: Sequence[Sequence[Tensor]], *arguments: Any) -> None:
        if not lists[0]:
            return
        options: dict[str, Any] = dict(written=[len(lists) - 1], sparse=range(len(lists)), complexes=True)
        whole = Plan(lists, **options)
        if not self._wanted:
            whole.run(job, *arguments)
            return
        if self.flag is None:
            self.flag = _new_flag(whole.home)
        elif self.flag.device.type == "cpu":
            self.flag = self.flag.to(whole.home, non_blocking=True)
        for device in whole.layout.devices:
            plan = whole
            if len(whole.layout.devices) > 1:
                plan = Plan([[tensor for tensor in each if tensor.device == device] for each in lists], **options)
            flag = self.flag if device == self.flag.device else _new_flag(device)
            plan.run(job, *arguments, Cell(flag))
            plan.share_flag(flag)
            if flag is not self.flag:
                self.flag.logical_or_(flag.to(self.flag.device, non_blocking=self.flag.is_cuda))

    def found(self) -> bool:
        """Waits for the GPU."""
        return self.flag is not None and bool(self.flag.item())


def _new_flag(device: torch.device | str) -> Tensor:
    return torch.zeros(1, dtype=torch.int32, device=device)


class LossScaler:
    """A static scale, or with "dynamic" one that shrinks on overflow and grows after `scale_window` clean steps."""

    # Apex's pickles lack these.
    _scale_factor = 2.0
    _warned = False
    _fell_from: float | None = None  # the scale before the present run of overflows
    _is_blameless = False  # in that run, the loss itself was inf or NaN

    def __init__(
        self,
        loss_scale: float | str,
        init_scale: float = _FIRST_SCALE,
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
        self._overflow_buf = _new_flag("cpu")  # it moves to the gradients' device

    def loss_scale(self) -> float:
        return self._loss_scale

    def count_overflow(self, loss_is_broken: Callable[[], bool] = lambda: False) -> None:
        """Shrink the scale. It only goes below 1 for a loss that a smaller scale could help."""
        with _lock:
            smaller = self._loss_scale / self._scale_factor
            self._is_blameless = smaller < 1 and loss_is_broken()
            if self.is_hopeless() and not self._warned:
                self._warned = True
                warnings.warn(
                    f"The gradients are still inf or NaN at loss scale {self._loss_scale}, so the scale is not the "
                    "cause. Look for a NaN in the loss or the inputs. Steps are skipped until they are finite.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            self._fell_from, self._unskipped, self._has_overflow = self._fell_from or self._loss_scale, 0, True
            if not self._is_blameless:
                self._loss_scale = float(max(smaller, self._min_loss_scale or 0.0, SMALLEST_SCALE))

    def count_clean(self, largest_scaled: Callable[[], float] = lambda: math.inf) -> None:
        """Grow the scale when it is time, and undo a fall that the scale's size did not cause."""
        with _lock:
            # A scale that had to fall this far leaves gradients near float16's limit.
            if self._fell_from is not None and self._loss_scale <= 1 and (self._is_blameless or largest_scaled() < 1):
                self._loss_scale = self._fell_from
            self._fell_from, self._is_blameless, self._warned, self._has_overflow = None, False, False, False
            self._unskipped += 1
            if self.dynamic and self._unskipped >= self._scale_seq_len:
                self._loss_scale = float(min(self._max_loss_scale, self._loss_scale * self._scale_factor))
                self._unskipped = 0

    def is_hopeless(self) -> bool:
        """Whether a smaller scale is either not allowed or of no use."""
        return self._is_blameless or self._loss_scale <= max(self._min_loss_scale or 0.0, _HOPELESS_SCALE)

    def restore(self, loss_scale: float, unskipped: int) -> None:
        """A checkpoint may be from the midst of a fall, and Apex's scale could fall to 0."""
        self._loss_scale, self._unskipped = max(float(loss_scale), SMALLEST_SCALE), unskipped
        has_fallen = self.dynamic and self._loss_scale < 1
        self._fell_from, self._is_blameless = min(self._max_loss_scale, _FIRST_SCALE) if has_fallen else None, False

    # For clients that unscale themselves. What these find is in `_overflow_buf`, which they may read or replace.

    def clear_overflow_state(self) -> None:
        self._has_overflow = False
        self._overflow_buf.zero_()

    def checked(self, action: Callable[[Check], Any]) -> None:
        check = Check(flag=self._overflow_buf)
        action(check)
        self._overflow_buf = check.flag  # type: ignore[assignment]

    def unscale(
        self,
        model_grads: Sequence[Tensor],
        master_grads: Sequence[Tensor],
        unused_scale: Any = None,
        models_are_masters: bool = False,
        scale_override: float | None = None,
    ) -> None:
        """master = model / scale. Notes inf or NaN in `model_grads`."""
        factor = 1 / (self._loss_scale if scale_override is None else scale_override)
        self._run(jobs.scale, [model_grads, master_grads], factor)

    def unscale_with_stashed(
        self,
        model_grads: Sequence[Tensor],
        stashed_master_grads: Sequence[Tensor],
        master_grads: Sequence[Tensor],
        scale_override: tuple[float, float, float] | None = None,
    ) -> None:
        """master = model / scale + stashed. The override gives the scales of model, stashed and master."""
        model_scale, stashed_scale, out_scale = scale_override or (self._loss_scale, 1.0, 1.0)
        lists = [model_grads, stashed_master_grads, master_grads]
        self._run(jobs.axpby, lists, out_scale / model_scale, out_scale / stashed_scale)

    def _run(self, job: Job, lists: list[Sequence[Tensor]], *factors: float) -> None:
        if len(set(map(len, lists))) > 1:
            raise RuntimeError(f"Size mismatch among tensor lists: they have {[len(each) for each in lists]} tensors.")
        if not self._has_overflow:
            self.checked(lambda check: check.run(job, lists, *factors))

    def update_scale(self) -> bool:
        """Adjust the scale to what the unscaling found, and say whether to skip the step. Waits for the GPU once."""
        overflow = self.dynamic and (self._has_overflow or bool(self._overflow_buf.item()))
        if overflow:
            self.count_overflow()
        else:
            self.count_clean()
        return overflow
