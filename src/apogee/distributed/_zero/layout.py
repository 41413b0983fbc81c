"""Which elements of which parameter lie where in which bucket. It is the same on all ranks, with no communication."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import warnings
from typing import Any, Iterable, Iterator, Optional, Sequence, Tuple

import torch
from torch import Tensor

from apogee._runtime.tensors import is_dense, memory_order, width_of
from apogee.distributed._zero.options import Dtypes, Storage
from apogee.distributed._zero.team import Team
from apogee.optim._groups import parameter_name

Range = Tuple[int, int]  # half-open
_ALIGNMENT_BYTES = 128
_LEAST_USE = 0.7


def alignment(grad_sync_dtype: torch.dtype) -> int:
    return _ALIGNMENT_BYTES // width_of(grad_sync_dtype)


def cut(flat: Tensor, span: Range | None) -> Tensor:
    assert span is not None
    return flat if span[1] - span[0] == flat.numel() else flat[span[0] : span[1]]


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


@dataclasses.dataclass
class ParameterFragment:
    """The piece of a flattened parameter that lies in one bucket. The last three ranges are this rank's part of it."""

    param_group_id: int
    param_id: int
    bucket_id: int
    param_range: Range
    bucket_range: Range
    in_local_shard: bool
    shard_range: Optional[Range] = None
    shard_bucket_range: Optional[Range] = None
    shard_param_range: Optional[Range] = None


class Slot:
    """A parameter, and the order in which its elements are flattened: that of its memory when it was placed."""

    def __init__(self, param: Tensor, group_id: int, param_id: int) -> None:
        self.param, self.group_id, self.param_id, self.shape = param, group_id, param_id, param.shape
        self.name = parameter_name(group_id, param_id)
        self.fragments: list[ParameterFragment] = []
        self._is_vector = len(self.shape) == 1
        self.has_gradient = False  # since zero_grad
        self.take_order()

    def take_order(self) -> None:
        param, dense = self.param, is_dense(self.param)
        self._order = memory_order(param) if dense and not param.is_contiguous() else None
        self._strides = (param if dense else torch.empty(self.shape, device="meta")).stride()

    @property
    def active(self) -> bool:
        return self.has_gradient or self.param.requires_grad

    def ordered(self, tensor: Tensor) -> Tensor:
        return tensor if self._order is None else tensor.permute(self._order)

    def flat(self, tensor: Tensor, device: torch.device) -> Tensor:
        """A tensor of the parameter's shape as a vector on `device`. It is a view if it can be. Use no_grad."""
        if self._order is None and tensor.is_contiguous() and tensor.device == device:
            return tensor if self._is_vector else tensor.view(-1)
        return self.ordered(tensor.detach()).to(device).contiguous().view(-1)

    def shaped(self, flat: Tensor, start: int = 0) -> Tensor:
        """The inverse of `flat`, as a view from `start` on. It may reach beyond `flat` into the same storage."""
        return flat.as_strided(self.shape, self._strides, flat.storage_offset() + start)


class StateBucket:
    """A run of `bucket_size` elements that is communicated as one, and this rank's share of its state."""

    def __init__(self, dtypes: Dtypes, shard_size: int, team: Team, storage: Storage) -> None:
        self.dtype, self.grad_sync_dtype, self.param_sync_dtype = dtypes
        self.shard_size, self.bucket_size = shard_size, shard_size * team.size
        self.filled_size, self.able_to_fill = 0, True
        self.members: list[tuple[Slot, ParameterFragment]] = []
        self.local_members: list[tuple[Slot, ParameterFragment]] = []

        def zeros(dtype: torch.dtype) -> Tensor:
            return torch.zeros(shard_size, dtype=dtype, device=team.device)

        has_master = storage.masters or dtypes.param_sync is not storage.dtypes.param_sync
        self.params_shard = zeros(self.dtype) if has_master else None
        self.fingerprints: list[Tensor] = []  # beside a master: of the weights of each local member
        self.leading_rows: set[int] = set()  # the local members whose masters may hold what their weights do not
        self.kept_update: Any = None
        self.kept_delivery: Any = None
        self._cuts: tuple[int, list[int], list[int]] = (-1, [], [])  # for how many members; the starts; the sizes
        self.param_remainders_shard = zeros(torch.int16) if storage.remainders and not has_master else None
        self.exp_avg_shard, self.exp_avg_sq_shard = zeros(self.dtype), zeros(self.dtype)
        self.grads_shard = zeros(self.grad_sync_dtype)
        # With scaled states: for the master and each moment, a factor for each of the first local members
        self.scales = torch.ones(3, 0, device=team.device) if storage.scaled else None
        # The whole bucket within a contiguous buffer
        self.grad_buffer: Tensor | None = None
        self.param_buffer: Tensor | None = None

    @property
    def fragments(self) -> list[ParameterFragment]:
        return [fragment for _, fragment in self.members]

    def dtypes(self) -> Dtypes:
        return Dtypes(self.dtype, self.grad_sync_dtype, self.param_sync_dtype)

    def split(self, whole: Tensor) -> dict[int, Tensor]:
        """Views of each member's range and of each gap, by where they start."""
        if self._cuts[0] != len(self.members):
            edges = sorted({0, self.bucket_size}.union(*(fragment.bucket_range for _, fragment in self.members)))
            self._cuts = (len(self.members), edges[:-1], [stop - start for start, stop in zip(edges, edges[1:])])
        return dict(zip(self._cuts[1], whole.split_with_sizes(self._cuts[2])))


class Layout:
    """All parameters and all buckets."""

    def __init__(self, team: Team, storage: Storage, bucket_cap_mb: float) -> None:
        self.team, self.storage, self.device = team, storage, team.device
        self._bucket_cap_mb = bucket_cap_mb
        self.slots: dict[int, Slot] = {}  # by the parameter's id, in group order
        self.unplaced: dict[int, Slot] = {}
        self.buckets: list[StateBucket] = []
        self._last: dict[Dtypes, int] = {}

    def shard_size(self, grad_sync_dtype: torch.dtype) -> int:
        unit = alignment(grad_sync_dtype)
        elements = int(self._bucket_cap_mb * 2**20 / width_of(grad_sync_dtype) / self.team.size)
        return max(elements // unit, 1) * unit

    def add(self, slot: Slot) -> None:
        self.slots[id(slot.param)] = self.unplaced[id(slot.param)] = slot

    def waiting(self, params: Iterable[Tensor]) -> list[Slot]:
        """The slots of those `params` that are ours and have no place yet."""
        return [self.unplaced[key] for key in dict.fromkeys(map(id, params)) if key in self.unplaced]

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undo the block's placements if it fails. A parameter with a place but no master would turn to zeros."""
        count, last, unplaced = len(self.buckets), dict(self._last), dict(self.unplaced)
        filling = [self.buckets[index] for index in last.values()]
        before = [{key: copy.copy(x) if isinstance(x, list) else x for key, x in vars(b).items()} for b in filling]
        try:
            yield
        except BaseException:
            del self.buckets[count:]
            self._last, self.unplaced = last, unplaced
            for bucket, attributes in zip(filling, before):
                vars(bucket).update(attributes)
            for slot in unplaced.values():
                slot.fragments.clear()
            raise

    def place(self, slots: Sequence[Slot], dtypes: Dtypes, apart: bool) -> None:
        """Append `slots` to the buckets of these dtypes or, if `apart`, give them one bucket of their own size."""
        unit = alignment(dtypes.grad_sync)
        total = sum(round_up(slot.shape.numel(), unit) for slot in slots)
        if apart and total:
            self.open_bucket(dtypes, round_up(total, unit * self.team.size) // self.team.size)
        for slot in slots:
            slot.take_order()
            self._append(slot, dtypes, unit)
            del self.unplaced[id(slot.param)]
        if apart and total:
            self.buckets[-1].able_to_fill = False

    def warn_of_waste(self) -> None:
        filled, held = (sum(getattr(bucket, key) for bucket in self.buckets) for key in ("filled_size", "bucket_size"))
        if filled < _LEAST_USE * held:
            warnings.warn(
                f"The parameters fill only {filled / held:.1%} of the buckets of DistributedFusedAdam, and the rest is "
                "stored and sent too. Consider decreasing the bucket_cap_mb argument.",
                stacklevel=2,
            )

    def check_unchanged(self, groups: Sequence[dict[str, Any]]) -> None:
        """The shards would no longer belong to parameters that were swapped or resized."""
        listed = [(index, id(param)) for index, group in enumerate(groups) for param in group["params"]]
        if listed != [(slot.group_id, key) for key, slot in self.slots.items()]:
            raise RuntimeError(
                "The parameters in param_groups have been changed, which DistributedFusedAdam cannot follow. "
                "Add parameters with add_param_group, or build a new optimizer."
            )
        for slot in self.slots.values():
            if slot.param.shape != slot.shape:
                raise RuntimeError(f"{slot.name} had shape {tuple(slot.shape)}, and now has {tuple(slot.param.shape)}.")

    def open_bucket(self, dtypes: Dtypes, shard_size: int) -> StateBucket:
        self.buckets.append(StateBucket(dtypes, shard_size, self.team, self.storage))
        self._last[dtypes] = len(self.buckets) - 1
        return self.buckets[-1]

    def _append(self, slot: Slot, dtypes: Dtypes, unit: int) -> None:
        done = 0
        while done < slot.shape.numel():
            bucket = self.buckets[self._last[dtypes]] if dtypes in self._last else None
            if bucket is None or not bucket.able_to_fill:
                bucket = self.open_bucket(dtypes, self.shard_size(dtypes.grad_sync))
            done = self.attach(slot, done, self._last[dtypes], round_up(bucket.filled_size, unit))
            bucket.able_to_fill = round_up(bucket.filled_size, unit) < bucket.bucket_size

    def attach(self, slot: Slot, done: int, index: int, start: int) -> int:
        """Put the slot's elements from `done` on at `start` of a bucket. Returns how many have a place now."""
        bucket = self.buckets[index]
        stop = min(start + slot.shape.numel() - done, bucket.bucket_size)
        shift, base = done - start, self.team.rank * bucket.shard_size
        first, last = max(start, base), min(stop, base + bucket.shard_size)
        place = (slot.group_id, slot.param_id, index)
        fragment = ParameterFragment(*place, (done, stop + shift), (start, stop), first < last)
        if fragment.in_local_shard:
            fragment.shard_range, fragment.shard_bucket_range = (first - base, last - base), (first, last)
            fragment.shard_param_range = (first + shift, last + shift)
            bucket.local_members.append((slot, fragment))
        slot.fragments.append(fragment)
        bucket.members.append((slot, fragment))
        bucket.filled_size = stop
        return stop + shift
