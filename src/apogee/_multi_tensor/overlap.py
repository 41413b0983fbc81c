"""Rows that share memory. Side by side they would race, so they take turns, as in a plain loop over the tensors."""

from __future__ import annotations

import itertools
import operator
from typing import Container, Iterator, NamedTuple, Sequence

from torch import Tensor


class Sharing(NamedTuple):
    waves: dict[int, int]  # for the rows that wait: how many turns
    tangled: frozenset[int]  # rows in which a written tensor overlaps a partner other than element for element


def extent(tensor: Tensor) -> int:
    """The bytes from a plain tensor's first element to the end of its last."""
    if tensor.is_contiguous() or tensor.numel() == 0:
        return tensor.numel() * tensor.element_size()
    return (1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))) * tensor.element_size()


def are_apart(starts: Sequence[int], lengths: Sequence[int]) -> bool:
    """A quick test, which may say no for an empty span that lies inside another."""
    ends = sorted(map(operator.add, starts, lengths))
    return all(map(operator.le, ends, sorted(starts)[1:]))


def clusters(starts: Sequence[int], lengths: Sequence[int]) -> Iterator[list[int]]:
    """The indices of each set of several spans that overlap, directly or through one another, by their starts."""
    members: list[int] = []
    reach = 0
    for index in sorted(filter(lengths.__getitem__, range(len(starts))), key=starts.__getitem__):
        if starts[index] >= reach:
            if len(members) > 1:
                yield members
            members = []
        members.append(index)
        reach = max(reach, starts[index] + lengths[index])
    if len(members) > 1:
        yield members


def find_sharing(addresses: Sequence[list[int]], extents: Sequence[list[int]], written: Container[int]) -> Sharing:
    """`addresses` and `extents` are by column and row."""
    columns = list(zip(addresses, extents))
    outputs = [column for position, column in enumerate(columns) if position in written]
    inputs = [column for position, column in enumerate(columns) if position not in written and column not in outputs]
    starts, lengths = ([*itertools.chain.from_iterable(each[part] for each in outputs + inputs)] for part in (0, 1))
    if not outputs or are_apart(starts, lengths):
        return Sharing({}, frozenset())
    count, tangled = len(addresses[0]), set()
    earlier: dict[int, set[int]] = {}
    for members in clusters(starts, lengths):
        if min(members) >= len(outputs) * count:  # all are only read
            continue
        rows = sorted({index % count for index in members})
        for before, row in zip(rows, rows[1:]):
            earlier.setdefault(row, set()).add(before)
        spans: dict[int, tuple[int, int]] = {}
        for index in members:
            span, other = (starts[index], lengths[index]), spans.get(index % count)
            if other is not None and other != span and span[0] < sum(other):
                tangled.add(index % count)
            spans[index % count] = span
    waves: dict[int, int] = {}
    for row in sorted(earlier):
        waves[row] = 1 + max(waves.get(before, 0) for before in earlier[row])
    return Sharing(waves, frozenset(tangled))
