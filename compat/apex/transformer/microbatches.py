"""How many microbatches make up a step."""

from __future__ import annotations

import abc
from typing import Any, Sequence


def _require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise AssertionError(f"{name} must be positive, not {size}.")


def _require_whole_microbatches(global_batch_size: int, micro_batch_size: int, data_parallel_size: int) -> None:
    if global_batch_size % (micro_batch_size * data_parallel_size):
        raise AssertionError(
            f"The global batch size {global_batch_size} is not divisible by the micro batch size {micro_batch_size} "
            f"times the {data_parallel_size} data-parallel ranks."
        )


class NumMicroBatchesCalculator(abc.ABC):
    def __init__(self) -> None:
        self.num_micro_batches: Any = None
        self.current_global_batch_size: Any = None
        self.micro_batch_size: Any = None

    def get(self) -> int:
        return self.num_micro_batches

    def get_current_global_batch_size(self) -> int:
        return self.current_global_batch_size

    @abc.abstractmethod
    def update(self, consumed_samples: int, consistency_check: bool) -> None: ...


class ConstantNumMicroBatches(NumMicroBatchesCalculator):
    def __init__(self, global_batch_size: int, micro_batch_size: int, data_parallel_size: int) -> None:
        _require_positive(
            global_batch_size=global_batch_size,
            micro_batch_size=micro_batch_size,
            data_parallel_size=data_parallel_size,
        )
        _require_whole_microbatches(global_batch_size, micro_batch_size, data_parallel_size)
        self.num_micro_batches = global_batch_size // (micro_batch_size * data_parallel_size)
        self.current_global_batch_size, self.micro_batch_size = global_batch_size, micro_batch_size

    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        pass


class RampupBatchsizeNumMicroBatches(NumMicroBatchesCalculator):
    """The batch grows to `global_batch_size` in equal steps, which are spread evenly over `ramup_samples` samples."""

    def __init__(
        self,
        start_batch_size: int,
        batch_size_increment: int,
        ramup_samples: int,
        global_batch_size: int,
        micro_batch_size: int,
        data_parallel_size: int,
    ) -> None:
        _require_positive(
            start_batch_size=start_batch_size,
            batch_size_increment=batch_size_increment,
            micro_batch_size=micro_batch_size,
            data_parallel_size=data_parallel_size,
        )
        if ramup_samples < 0:
            raise AssertionError(f"A ramp cannot last {ramup_samples} samples.")
        if global_batch_size < start_batch_size or (global_batch_size - start_batch_size) % batch_size_increment:
            raise AssertionError(
                f"Steps of {batch_size_increment} do not lead from batch size {start_batch_size} "
                f"to {global_batch_size}."
            )
        self.start_batch_size, self.global_batch_size = start_batch_size, global_batch_size
        self.batch_size_increment, self.ramup_samples = batch_size_increment, ramup_samples
        self.micro_batch_size, self.data_parallel_size = micro_batch_size, data_parallel_size
        self.update(0, False)

    def update(self, consumed_samples: int, consistency_check: bool) -> None:
        size = self.global_batch_size
        if consumed_samples < self.ramup_samples:
            steps = (size - self.start_batch_size) // self.batch_size_increment
            taken = int(consumed_samples * steps // self.ramup_samples)
            size = self.start_batch_size + taken * self.batch_size_increment
        if consistency_check:
            _require_whole_microbatches(size, self.micro_batch_size, self.data_parallel_size)
        self.current_global_batch_size = size
        self.num_micro_batches = size // (self.micro_batch_size * self.data_parallel_size)


def build_num_microbatches_calculator(
    rank: int,
    rampup_batch_size: Sequence[Any] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> NumMicroBatchesCalculator:
    """`rampup_batch_size` is None, or the first batch size, its increment, and the ramp's length in samples."""
    if rampup_batch_size is None:
        return ConstantNumMicroBatches(global_batch_size, micro_batch_size, data_parallel_size)
    if len(rampup_batch_size) != 3:
        raise AssertionError(f"rampup_batch_size must be (start, increment, samples), not {rampup_batch_size}.")
    start, increment, samples = map(int, rampup_batch_size)
    return RampupBatchsizeNumMicroBatches(
        start, increment, samples, global_batch_size, micro_batch_size, data_parallel_size
    )
