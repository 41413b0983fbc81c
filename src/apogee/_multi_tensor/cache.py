"""A cache with a budget, so that a run whose tensors keep changing holds a bounded amount of memory."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Generic, Hashable, TypeVar

Value = TypeVar("Value")


class BoundedCache(Generic[Value]):
    """Drops the least recently used entries once their costs add up to more than `budget`."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._spent = 0
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: Value, cost: int) -> None:
        with self._lock:
            self._spent += cost - self._entries.pop(key, (value, 0))[1]
            self._entries[key] = (value, cost)
            while self._spent > self._budget and len(self._entries) > 1:
                self._spent -= self._entries.popitem(last=False)[1][1]
