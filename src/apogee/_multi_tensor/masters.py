"""Master weights: float32 values of which the model holds roundings. Either side may be written by anyone, unseen.

So we go by values. For each run of 128 elements, a fingerprint remembers the weights as we last left them. Where it
still holds, the master is right, whatever was done to it. Where it does not, someone wrote the weights, and each that
its master no longer rounds to replaces that master.
"""

from __future__ import annotations

from typing import Sequence, Tuple

import torch
from torch import Tensor

from apogee._multi_tensor.bits import fingerprint_count
from apogee._multi_tensor.operations import Operation
from apogee._multi_tensor.overlap import are_apart, clusters, extent
from apogee._multi_tensor.plan import Plan
from apogee._multi_tensor.tracing import Column, Job, Rows
from apogee._multi_tensor.values import Value, where
from apogee._runtime.shards import local_shards
from apogee._runtime.tensors import is_plain

Route = Tuple[Operation, ...]  # the roundings that a master passes on its way to the weight's own


def shown(master: Value, weight: Column, route: Route = ()) -> Value:
    """What the model gets of `master`."""
    for rounding in route:
        master = master.graph.apply(rounding, master)
    return master.rounded(weight.dtype)


def current(master: Column, weight: Column, fingerprints: Column, route: Route = ()) -> Value:
    held, seen = master.load(), weight.load()
    return where(fingerprints.differs_from(seen) & (shown(held, weight, route) != seen), seen, held)


# Jobs on [master, weight, fingerprints]


def reconcile(rows: Rows) -> None:
    """Let each side have what was written to the other."""
    master, weight, fingerprints = rows
    value = current(master, weight, fingerprints)
    master.store(value, seldom_changes=True)
    weight.store(value, seldom_changes=True)
    fingerprints.remember(shown(value, weight))


def reconcile_late(rows: Rows) -> None:
    """As `reconcile`. A row's total is 1 if that changes its weight."""
    master, weight, fingerprints = rows
    reconcile(rows)
    due, seen = shown(current(master, weight, fingerprints), weight), weight.load()
    rows.total(where((due == seen) | (due.isnan() & seen.isnan()), 0.0, 1.0), largest=True)


def publish(rows: Rows) -> None:
    """Overwrite the weights."""
    master, weight, fingerprints = rows
    weight.store(master.load())
    fingerprints.remember(shown(master.load(), weight))


def absorb(rows: Rows, route: Route = ()) -> None:
    """Let the masters have what was written to the weights."""
    master, weight, fingerprints = rows
    master.store(current(master, weight, fingerprints, route), seldom_changes=True)
    fingerprints.remember(weight.load())


def prefer_weights(rows: Rows) -> None:
    """From now on, a weight that its master does not round to counts as written."""
    master, weight, fingerprints = rows
    fingerprints.remember(shown(master.load(), weight))


def prefer_masters(rows: Rows) -> None:
    """From now on, the present weights count as unwritten."""
    _, weight, fingerprints = rows
    fingerprints.remember(weight.load())


def run(
    job: Job, masters: Sequence[Tensor], weights: Sequence[Tensor], prints: Sequence[Tensor], *route: Route
) -> Tensor | None:
    """Returns the job's totals, if it has any."""
    if not masters:
        return None
    written = [0, 1] if job in (reconcile, reconcile_late, publish) else [0]
    return Plan([masters, weights], _describe, written=written, untracked=True, fingerprints=prints).run(job, *route)


def _describe(column: int, row: int) -> str:
    return f"{('master', 'weight')[column]} number {row}"


def new_master(weight: Tensor, values: Tensor | None = None) -> Tensor:
    return torch.empty_like(weight.detach(), dtype=torch.float32).copy_((weight if values is None else values).detach())


def fingerprints_for(weight: Tensor, known: Tensor | None = None) -> Tensor:
    """`known` if it fits, and else memory for new ones."""
    (shard,) = local_shards([weight])
    count = fingerprint_count(shard.numel())
    if known is not None and (len(known), known.device) == (count, shard.device):
        return known
    return torch.zeros(count, dtype=torch.int64, device=shard.device)


def _spans(tensors: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    return [tensor.data_ptr() for tensor in tensors], list(map(extent, tensors))


def mirror_sharing(masters: Sequence[Tensor], weights: Sequence[Tensor], prints: Sequence[Tensor]) -> None:
    """Have masters share memory exactly where their weights do, so that tied weights add up all their updates."""
    rows = [row for row in zip(masters, weights, prints) if is_plain(row[0]) and is_plain(row[1])]
    rows = list({id(row[0]): row for row in rows}.values())
    spans = [_spans([row[column] for row in rows]) for column in (0, 1)]
    if all(are_apart(*each) for each in spans):
        return
    of_masters, of_weights = ({frozenset(members) for members in clusters(*each)} for each in spans)
    of_weights = {members for members in of_weights if len({rows[index][1].dtype for index in members}) == 1}
    for index in sorted(set().union(*(of_masters - of_weights))):
        rows[index][0].data = rows[index][0].detach().clone()
    for members in of_weights:
        tied = [rows[index] for index in sorted(members)]
        shifts = {m.data_ptr() * w.element_size() - w.data_ptr() * m.element_size() for m, w, _ in tied}
        if len(shifts) > 1 or any(master.stride() != weight.stride() for master, weight, _ in tied):
            _join(tied)


def _join(tied: Sequence[tuple[Tensor, Tensor, Tensor]]) -> None:
    masters, weights, prints = zip(*tied)
    run(absorb, masters, weights, prints)
    starts, lengths = _spans(weights)
    size, first = weights[0].element_size(), min(starts)
    whole = masters[0].new_empty((max(map(sum, zip(starts, lengths))) - first) // size)
    for master, weight, start in reversed(list(zip(masters, weights, starts))):  # so that the first keeps its bits
        master.data = whole.as_strided(weight.shape, weight.stride(), (start - first) // size).copy_(master.detach())
