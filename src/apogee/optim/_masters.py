"""Full-precision copies of the parameters, kept in step with the groups and with writes by others."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from torch import Tensor

from apogee.ops.plan import Plan
from apogee.optim._checkpoint import MASTER_KEY
from apogee.optim._cohort import Group, State
from apogee.portable import scale
from apogee.runtime.shards import has_dtensor, local_shards
from apogee.runtime.tensors import compute_dtype


class WriteWatch:
    """Notices any write to parameters that autograd sees, and when a parameter or its memory is replaced."""

    def __init__(self) -> None:
        self._places: list[Any] = []
        self._accepted: list[Any] | None = None
        self._sharded = False  # whether some are DTensors, which do not see writes to their shards

    def __reduce__(self) -> tuple[Any, ...]:
        return WriteWatch, ()  # a copy has other parameters

    def changed(self, lists: Sequence[Sequence[Tensor]]) -> bool:
        places = [(list(map(id, params)), list(map(Tensor.data_ptr, params))) for params in lists]
        if places != self._places:
            self._places, self._sharded = places, any(map(has_dtensor, lists))
        return self._stamp(lists) != self._accepted

    def accept(self, lists: Sequence[Sequence[Tensor]]) -> None:
        """The writes since `changed` are our own."""
        self._accepted = self._stamp(lists)

    def _stamp(self, lists: Sequence[Sequence[Tensor]]) -> list[Any]:
        stamp = [self._places, [param._version for params in lists for param in params]]
        if self._sharded:
            stamp.append([(shard.data_ptr(), shard._version) for params in lists for shard in local_shards(params)])
        return stamp


class MasterWeights:
    """`groups` has one {'params': [...]} for each parameter group, with a master or None for each parameter."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self._owners: list[list[Tensor]] = []
        self._watch = WriteWatch()

    def align(self, param_groups: Sequence[Group], wanted: Callable[[Tensor], bool], refresh: bool = True) -> None:
        """Give each wanted parameter a master, and with `refresh` take over what others wrote to the parameters."""
        if not self._watch.changed([group["params"] for group in param_groups]):
            return
        known = {
            id(owner): master
            for owners, group in zip(self._owners, self.groups)
            for owner, master in zip(owners, group["params"])
        }
        del self.groups[len(param_groups) :]
        self.groups += [{"params": []} for _ in param_groups[len(self.groups) :]]
        self._owners = [list(group["params"]) for group in param_groups]
        for params, group in zip(self._owners, self.groups):
            group["params"][:] = [_master_of(p, known.get(id(p))) if wanted(p) else None for p in params]
        pairs = [
            (param, master)
            for params, group in zip(self._owners, self.groups)
            for param, master in zip(params, group["params"])
            if refresh and master is not None and master is known.get(id(param))
        ]
        if pairs:
            Plan(list(zip(*pairs)), written=[1]).run(scale.refresh_masters)

    def replace(self, param_groups: Sequence[Group], groups: list[Group]) -> None:
        """Take a client's own lists of masters."""
        self.groups, self._owners = groups, [list(group["params"]) for group in param_groups]
        self._watch = WriteWatch()

    def trust(self, param_groups: Sequence[Group]) -> None:
        """After `align` and a step, the parameters are what the masters round to."""
        self._watch.accept([group["params"] for group in param_groups])

    def file_in(self, states: Mapping[Tensor, State]) -> bool:
        """With DTensors, enter each master in its parameter's state, where torch.distributed.checkpoint looks."""
        if not any(map(has_dtensor, self._owners)):
            return False
        for params, group in zip(self._owners, self.groups):
            for param, master in zip(params, group["params"]):
                if master is not None and states.get(param):
                    states[param][MASTER_KEY] = master
        return True

    def load(self, saved: Sequence[Sequence[Tensor | None]]) -> None:
        """Take the saved masters, and the parameters themselves where there are none."""
        for params, group, values in zip(self._owners, self.groups, saved):
            for param, master, value in zip(params, group["params"], values):
                if master is not None:
                    master.copy_((param if value is None else value).detach())
        self._watch = WriteWatch()  # the model may get its weights before or after


def _master_of(param: Tensor, known: Tensor | None) -> Tensor:
    if known is not None and known.numel() == param.numel() and known.device == param.device:
        return known
    return param.detach().to(compute_dtype([param.dtype]), copy=True)
