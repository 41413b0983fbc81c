"""What a benchmark suite consists of."""

from __future__ import annotations

import importlib.util
from typing import Any, Callable, Mapping, NamedTuple

Call = Callable[[], Any]
Setup = Callable[[], Call]  # allocates the inputs, and returns the call to time


class Job(NamedTuple):
    name: str
    size: str
    floor_bytes: int  # the fewest bytes that the job must move; 0 if memory does not bound it
    contenders: Mapping[str, Setup]  # "apogee" comes first
    whole_step: bool = False  # of training: its figures are wall time and all the memory that it takes
    calls: int = 10  # in each timed loop on a GPU
    alone: bool = False  # the contenders do not fit in memory together, or would change each other

    @property
    def label(self) -> str:
        return f"{self.name}/{self.size}"


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
