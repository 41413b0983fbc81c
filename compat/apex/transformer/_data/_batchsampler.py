"""Batch samplers that give each data-parallel rank its part. A new `local_minibatch_size` applies to the next batch."""

from __future__ import annotations

from typing import Iterator

import torch


class _Sampler:
    _error: type[Exception]

    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        local_minibatch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
    ) -> None:
        if total_samples < 1 or consumed_samples < 0:
            raise self._error(f"Cannot sample from {total_samples} samples, of which {consumed_samples} are consumed.")
        if not 0 <= data_parallel_rank < data_parallel_size:
            raise self._error(f"There is no data-parallel rank {data_parallel_rank} among {data_parallel_size}.")
        self.total_samples, self.consumed_samples = total_samples, consumed_samples
        self.data_parallel_rank, self.data_parallel_size = data_parallel_rank, data_parallel_size
        self.local_minibatch_size = local_minibatch_size

    def __len__(self) -> int:
        return self.total_samples

    @property
    def local_minibatch_size(self) -> int:
        return self._local_minibatch_size

    @local_minibatch_size.setter
    def local_minibatch_size(self, size: int) -> None:
        self._check_size(size)
        self._local_minibatch_size = size

    @property
    def local_minibatch_times_data_parallel_size(self) -> int:
        return self.local_minibatch_size * self.data_parallel_size

    def _check_size(self, size: int) -> None:
        if size < 1:
            raise self._error(f"local_minibatch_size must be positive, not {size}.")


class MegatronPretrainingSampler(_Sampler):
    """The indices from `consumed_samples` on, in order."""

    _error = RuntimeError

    def __init__(
        self,
        total_samples: int,
        consumed_samples: int,
        local_minibatch_size: int,
        data_parallel_rank: int,
        data_parallel_size: int,
        drop_last: bool = True,
    ) -> None:
        super().__init__(total_samples, consumed_samples, local_minibatch_size, data_parallel_rank, data_parallel_size)
        if consumed_samples >= total_samples:
            raise RuntimeError(f"No samples are left: {consumed_samples} of {total_samples} are consumed.")
        self.drop_last = drop_last

    def get_start_end_idx(self) -> tuple[int, int]:
        start = self.data_parallel_rank * self.local_minibatch_size
        return start, start + self.local_minibatch_size

    def __iter__(self) -> Iterator[list[int]]:
        left = range(self.consumed_samples, self.total_samples)
        while len(left) >= (self.local_minibatch_times_data_parallel_size if self.drop_last else 1):
            start, end = self.get_start_end_idx()
            batch, left = left[start:end], left[self.local_minibatch_times_data_parallel_size :]
            yield list(batch)


class MegatronPretrainingRandomSampler(_Sampler):
    """The rest of an epoch. Each rank shuffles its own range of indices, seeded with the epoch."""

    _error = ValueError

    def _check_size(self, size: int) -> None:
        super()._check_size(size)
        if size * self.data_parallel_size > self.total_samples:
            raise ValueError(
                f"{self.total_samples} samples do not fill one batch of {size} on {self.data_parallel_size} ranks."
            )

    @property
    def last_batch_size(self) -> int:
        return self.total_samples % self.local_minibatch_times_data_parallel_size

    def __iter__(self) -> Iterator[list[int]]:
        ranks, used = self.data_parallel_size, self.total_samples - self.last_batch_size
        self.epoch, done = divmod(self.consumed_samples, used)
        order = torch.randperm(used // ranks, generator=torch.Generator().manual_seed(self.epoch), device="cpu")
        left = order.add_(self.data_parallel_rank * len(order))[done // ranks :]
        while len(left) >= self.local_minibatch_size:
            batch, left = left[: self.local_minibatch_size], left[self.local_minibatch_size :]
            self.consumed_samples += len(batch) * ranks
            yield batch.tolist()
