"""Stopwatches that wait for the device."""

from __future__ import annotations

import time
from typing import Any, Iterable

import torch

from apex.transformer._printing import print_rank_last


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class _Timer:
    def __init__(self, name: str) -> None:
        self.name_ = name
        self.reset()

    def reset(self) -> None:
        self.elapsed_, self.started_, self.start_time = 0.0, False, 0.0

    def start(self) -> None:
        if self.started_:
            raise AssertionError(f"Timer {self.name_!r} is already running.")
        self.started_, self.start_time = True, _now()

    def stop(self) -> None:
        if not self.started_:
            raise AssertionError(f"Timer {self.name_!r} is not running.")
        self.started_, self.elapsed_ = False, self.elapsed_ + _now() - self.start_time

    def elapsed(self, reset: bool = True) -> float:
        """The seconds so far. A running timer goes on."""
        now = _now() if self.started_ else self.start_time
        seconds = self.elapsed_ + (now - self.start_time)
        if reset:
            self.elapsed_, self.start_time = 0.0, now
        return seconds


class _Timers:
    def __init__(self) -> None:
        self.timers: dict[str, _Timer] = {}

    def __call__(self, name: str) -> _Timer:
        return self.timers.setdefault(name, _Timer(name))

    def _read(self, names: Iterable[str], normalizer: float, reset: bool) -> dict[str, float]:
        if normalizer <= 0:
            raise AssertionError(f"normalizer must be positive, not {normalizer}.")
        return {name: self.timers[name].elapsed(reset) / normalizer for name in names}

    def write(
        self, names: Iterable[str], writer: Any, iteration: int, normalizer: float = 1.0, reset: bool = False
    ) -> None:
        for name, seconds in self._read(names, normalizer, reset).items():
            writer.add_scalar(name + "-time", seconds, iteration)

    def log(self, names: Iterable[str], normalizer: float = 1.0, reset: bool = True) -> None:
        readings = self._read(names, normalizer, reset).items()
        print_rank_last(" | ".join(["time (ms)", *(f"{name}: {1000 * seconds:.2f}" for name, seconds in readings)]))
