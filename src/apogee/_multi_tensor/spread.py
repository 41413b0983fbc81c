"""How the rows of parallel lists with DTensors are spread over ranks, worked out once and remembered.

All tensors of a row get the placements of its first written one. A plain tensor is whole on each rank.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch.distributed as dist
from torch import Tensor

from apogee._multi_tensor.cache import BoundedCache
from apogee._multi_tensor.layout import Describe
from apogee._multi_tensor.redistribute import Placements, is_linear, redistribute, settled
from apogee._runtime.shards import specs_of


class Axis(NamedTuple):
    """A group of ranks that hold different parts of some rows: dimension `dim` of the first row's mesh."""

    dim: int
    rows: list[int]


class Spread:
    """What the placements of some lists call for. It holds no tensor."""

    def __init__(
        self, specs: list[list[Any]], describe: Describe, written: Sequence[int], gradients: Sequence[int]
    ) -> None:
        self.specs = specs  # by column and row; None for a plain tensor
        self.is_partial = False  # whether a written row is a pending sum, so that its shards say nothing of its norm
        self.shard_numbers = [0] * len(specs[0])  # which part of each row this rank holds; replicas agree
        self._moves: dict[tuple[Any, ...], list[int]] = {}  # (column, target, what they share) -> rows
        axes: dict[tuple[int, ...], Axis] = {}  # by their ranks, since several meshes may have the same dimension
        ranks: dict[Any, list[tuple[int, ...] | None]] = {}
        lead = written[0] if written else 0
        for index, row in enumerate(zip(*specs)):
            _check_partners(row, lead, index, describe)
            if row[lead] is None or row[lead].mesh.get_coordinate() is None:  # outside its mesh, a DTensor is empty
                continue
            mesh, target = row[lead].mesh, tuple(row[lead].placements)
            if not written:
                target = settled(target)
            elif target != settled(target):
                _check_pending(target, set(written) <= set(gradients), describe(lead, index))
                self.is_partial = True
            for column, spec in enumerate(row):
                if spec.placements != target:
                    if column in written:
                        raise RuntimeError(
                            f"{describe(column, index)} is placed as {spec.placements}, "
                            f"but {describe(lead, index)} as {target}."
                        )
                    key = (column, target, mesh, spec.placements, spec.tensor_meta.dtype)
                    self._moves.setdefault(key, []).append(index)
            if mesh not in ranks:
                ranks[mesh] = [_ranks_along(mesh, dim) for dim in range(mesh.ndim)]
            for dim, (placement, peers) in enumerate(zip(target, ranks[mesh])):
                if peers is not None and not placement.is_replicate():
                    axes.setdefault(peers, Axis(dim, [])).rows.append(index)
                    self.shard_numbers[index] = self.shard_numbers[index] * len(peers) + mesh.get_coordinate()[dim]
        self.axes = list(axes.values())

    def mesh_of(self, axis: Axis) -> Any:
        return self.specs[0][axis.rows[0]].mesh

    def place(self, lists: Sequence[Sequence[Tensor]]) -> Sequence[Sequence[Tensor]]:
        """`lists`, with copies in place of the tensors that are placed otherwise than their rows."""
        if not self._moves:
            return lists
        placed = [list(column) for column in lists]
        for (column, target, *_), rows in self._moves.items():
            for row, tensor in zip(rows, redistribute([lists[column][row] for row in rows], target)):
                placed[column][row] = tensor
        return placed


def _ranks_along(mesh: Any, dim: int) -> tuple[int, ...] | None:
    """None if this rank is alone there, and so needs no collective."""
    return tuple(dist.get_process_group_ranks(mesh.get_group(dim))) if mesh.size(dim) > 1 else None


def _check_partners(row: Sequence[Any], lead: int, index: int, describe: Describe) -> None:
    """These depend on no shard's size, so all ranks raise alike, and none is left waiting in a collective."""
    model = row[lead]
    for column, spec in enumerate(row):
        if (spec is None) != (model is None):
            sharded, plain = (lead, column) if spec is None else (column, lead)
            raise RuntimeError(f"{describe(sharded, index)} is a DTensor, but {describe(plain, index)} is not.")
        if spec is not None and spec.mesh != model.mesh:
            raise RuntimeError(
                f"{describe(column, index)} is on {spec.mesh}, but {describe(lead, index)} is on {model.mesh}."
            )
        if spec is not None and spec.shape != model.shape:
            raise RuntimeError(
                f"Size mismatch: {describe(column, index)} has shape {tuple(spec.shape)}, "
                f"but {describe(lead, index)} has shape {tuple(model.shape)}."
            )


def _check_pending(placements: Placements, is_gradient: bool, name: str) -> None:
    if not (is_gradient and all(is_linear(each) for each in placements if each.is_partial())):
        raise RuntimeError(
            f"{name} is placed as {placements}, so it cannot be written shard by shard. "
            "Redistribute it to Shard or Replicate."
        )


_LOOKALIKES = 8  # spreads kept for lists that agree in length and in their first and last tensors
_spreads: BoundedCache[list[Spread]] = BoundedCache(budget=2**18)  # in tensors


def find_spread(
    lists: Sequence[Sequence[Tensor]], describe: Describe, written: Sequence[int], gradients: Sequence[int]
) -> Spread:
    """The spread of equally long `lists`. Of the `written` columns, only `gradients` may be pending sums."""
    specs = [specs_of(column) for column in lists]
    key = (len(specs), len(specs[0]), tuple(written), tuple(gradients), specs[0][0], specs[-1][-1])
    known = _spreads.get(key) or []
    for spread in known:
        if spread.specs == specs:
            spread.specs = specs  # most will be these very objects next time, and then the comparison runs no Python
            return spread
    spread = Spread(specs, describe, [column for column in written if column < len(specs)], gradients)
    known = [spread, *known[: _LOOKALIKES - 1]]
    _spreads.put(key, known, cost=len(known) * max(len(specs) * len(specs[0]), 32))
    return spread
