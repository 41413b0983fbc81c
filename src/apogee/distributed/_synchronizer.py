"""The scheduler of a `DistributedDataParallel`, whose buckets are all-reduced."""

from __future__ import annotations

import collections
import contextlib
import itertools
import weakref
from typing import Any, ContextManager, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apogee._runtime import gradient_owners, unreduced
from apogee._runtime.versions import eager_only
from apogee.distributed._all_reduce import AllReduce, Recipe, buckets_for_existing_gradients, reduce_existing_gradients
from apogee.distributed._groups import Lease, control_device, require_group, require_same_on_all_ranks
from apogee.distributed._schedule import Bucket, Lesson, Schedule
from apogee.distributed._scheduler import Scheduler
from apogee.distributed._watch import Watch, fingerprint, follow_outputs

# A module is reduced by the wrapper that was built or called last. An older one may linger until a rank collects it.
_watches: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Watch]] = weakref.WeakKeyDictionary()


def nvtx_range(wanted: bool, name: str) -> ContextManager[Any]:
    return torch.cuda.nvtx.range(name) if wanted and torch.cuda.is_available() else contextlib.nullcontext()


class Synchronizer(Scheduler):
    """All of the wrapper's state that cannot be copied. It reads the wrapper's options anew in each backward."""

    def __init__(self, wrapper: Any, lease: Lease) -> None:
        super().__init__()
        self.lease = lease
        self._wrapper: Any = weakref.proxy(wrapper)  # a cycle would keep a dropped wrapper reducing
        self._seen: list[Any] = []
        self._all: list[Tensor] = []
        self._forms: list[Any] = []
        self._find_parameters()

    @eager_only
    def after_forward(self, outputs: Any) -> None:
        self._find_parameters()
        if any(param.requires_grad for param in self._all):
            follow_outputs(outputs, self.join_backward)

    def reduce_by_hand(self) -> None:
        self._find_parameters()
        params = [param for param in self._all if param.requires_grad]
        holders = unreduced.holders(params)
        if all(holder is param for holder, param in zip(holders, params)):
            self.reduce_now()
            return
        self.recover()
        reduce_existing_gradients(holders, self.lease.groups[0], self._read_recipe()._replace(retain=False))
        unreduced.reduced(params)

    def _find_parameters(self) -> None:
        module = self._wrapper.module
        previous = _watches[module]() if module in _watches else None
        seen = fingerprint(module, [], set())
        if previous is self.watch and seen == self._seen:
            return
        if previous is not None and previous is not self.watch:
            previous.follow([])
        _watches[module] = weakref.ref(self.watch)
        self._all, self._seen = list(module.parameters()), seen
        self.watch.follow(self._all)

    def _read_recipe(self) -> Recipe:
        wrapper = self._wrapper
        averaging = (dist.get_world_size(), wrapper.gradient_average, wrapper.gradient_predivide_factor)
        return Recipe(*averaging, wrapper.allreduce_always_fp32, wrapper.retain_allreduce_buffers)

    def on_backward(self) -> None:
        if not self.reduces():
            unreduced.left_local(self._all)

    def reduces(self) -> bool:
        return not self._wrapper._disable_allreduce

    def may_learn(self) -> bool:
        return not self._wrapper.delay_allreduce and super().may_learn()

    def trainable(self) -> Sequence[Tensor]:
        require_group("DistributedDataParallel")
        wrapper, params = self._wrapper, [param for param in self._all if param.requires_grad]
        if gradient_owners.by_id and gradient_owners.split(params)[0]:
            raise RuntimeError(
                "DistributedFusedAdam reduces these gradients itself, and DistributedDataParallel would add some of "
                "them again. Leave the model unwrapped."
            )
        forms = [(id(param), param.dtype, param.device, param.shape) for param in params]
        if forms != self._forms:
            self._forms, wrapper.needs_refresh = forms, True
        if wrapper.needs_refresh or wrapper.delay_allreduce:
            self.forget()
        self.group, self.device, self._recipe = self.lease.groups[0], control_device(params), self._read_recipe()
        return params

    def check_agreement(self) -> None:
        if self._wrapper.needs_refresh:
            require_same_on_all_ranks(self._params, "trainable parameters", self.group)
            self._wrapper.needs_refresh = False

    def arrange(self, lesson: Lesson | None) -> Sequence[Bucket]:
        triggers = self._wrapper.allreduce_trigger_params
        closers = set(map(id, triggers or ()))
        closed: list[list[Tensor]] = []
        filling: dict[Any, list[Tensor]] = {}
        elements: collections.Counter[Any] = collections.Counter()
        for param in () if lesson is None else lesson.regular:
            kind = (param.dtype, param.device)
            filling.setdefault(kind, []).append(param)
            elements[kind] += param.numel()
            if elements[kind] >= self._wrapper.message_size if triggers is None else id(param) in closers:
                closed.append(filling.pop(kind))
                del elements[kind]
        closed += filling.values()  # last, since one unfinished bucket holds up all behind it
        return [AllReduce(*pair) for pair in zip(closed, itertools.cycle(self.lease.groups))]

    def send(self, bucket: AllReduce) -> None:
        bucket.send(self._recipe)

    def late_buckets(self, finished: Schedule, learned: Schedule | None) -> Sequence[Bucket]:
        schedule = learned or finished
        complete = len(schedule.buckets_of) == len(self._params)
        irregular = [] if complete else [param for param in self._params if id(param) not in schedule.buckets_of]
        unsent = () if schedule is finished else schedule.buckets
        return [*unsent, *buckets_for_existing_gradients(irregular, self.group)]

    def receive(self, buckets: Sequence[AllReduce], is_complete: bool) -> None:
        with nvtx_range(self._wrapper.prof, "DistributedDataParallel.reduce"):
            if not is_complete:
                for bucket in buckets:
                    bucket.wait()
                return
            results = [bucket.receive(self._recipe) for bucket in buckets]
        self._wrapper.allreduce_buffers = [flat for flat in results if flat is not None]
