"""Starts and ends a round of reduction for each backward through a `DistributedDataParallel`."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from typing import Any, Callable, ContextManager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apogee._runtime import unreduced
from apogee._runtime.versions import eager_only
from apogee.distributed import _schedule
from apogee.distributed._bucket import Recipe
from apogee.distributed._groups import Lease, require_group, require_same_on_all_ranks
from apogee.distributed._round import Round
from apogee.distributed._schedule import Schedule
from apogee.distributed._watch import Watch, at_end_of_backward, fingerprint
from apogee.distributed._zero.hooks import takes_gradients_of

# A module is reduced by the wrapper that was built or called last. An older one may linger until a rank collects it.
_watches: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Watch]] = weakref.WeakKeyDictionary()


def nvtx_range(wanted: bool, name: str) -> ContextManager[Any]:
    return torch.cuda.nvtx.range(name) if wanted and torch.cuda.is_available() else contextlib.nullcontext()


def _no_round() -> None:
    return None


class Synchronizer:
    """All of the wrapper's state that cannot be copied. It reads the wrapper's options anew in each backward."""

    def __init__(self, wrapper: Any, lease: Lease) -> None:
        self.lease = lease
        self._wrapper: Any = weakref.proxy(wrapper)  # a cycle would keep a dropped wrapper reducing
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._running: Callable[[], Round | None] = _no_round  # a weak reference, which a failed backward kills
        self._seen: list[Any] = []
        self._params: list[Tensor] = []
        self._trainable: list[Tensor] = []
        self._layout: list[Any] = []
        self._schedule: Schedule | None = None
        self._watch = Watch(self._on_backward, self._on_gradient)
        self._find_parameters()

    @eager_only
    def after_forward(self, outputs: Any) -> None:
        self._find_parameters()
        if any(param.requires_grad for param in self._params):
            self._watch.follow_outputs(outputs)

    def reduce_now(self) -> None:
        self._find_parameters()
        self._finish(self._start())

    def _find_parameters(self) -> None:
        module = self._wrapper.module
        previous = _watches[module]() if module in _watches else None
        seen = fingerprint(module, [], set())
        if previous is self._watch and seen == self._seen:
            return
        if previous is not None and previous is not self._watch:
            previous.follow([])
        _watches[module] = weakref.ref(self._watch)
        self._params, self._seen = list(module.parameters()), seen
        self._watch.follow(self._params)

    def _on_backward(self) -> Round | None:
        with self._lock:
            running = self._running()
            if running is None and self._wrapper._disable_allreduce:
                unreduced.left_local(self._params)
            elif running is None:
                running = self._start()
                self._running = weakref.ref(running)
                at_end_of_backward(functools.partial(self._finish, running))
            return running

    def _on_gradient(self, param: Tensor) -> None:
        with self._lock:
            running = self._running() or self._on_backward()
            try:
                if running is not None:
                    running.arrive(param)
            except BaseException:
                self._running = _no_round  # the traceback keeps the round alive
                raise

    def _start(self) -> Round:
        wrapper = self._wrapper
        require_group("DistributedDataParallel")
        self._trainable = [param for param in self._params if param.requires_grad]
        if takes_gradients_of(self._trainable):
            raise RuntimeError(
                "DistributedFusedAdam reduces these gradients itself, and DistributedDataParallel would add some of "
                "them again. Leave the model unwrapped."
            )
        layout = [(id(param), param.dtype, param.device, param.shape) for param in self._trainable]
        if layout != self._layout:
            self._layout, wrapper.needs_refresh = layout, True
        if wrapper.needs_refresh or wrapper.delay_allreduce:
            self._schedule = None
        divisor = wrapper.gradient_predivide_factor
        after = divisor / dist.get_world_size() if wrapper.gradient_average else 1.0
        recipe = Recipe(1 / divisor, after, wrapper.allreduce_always_fp32, wrapper.retain_allreduce_buffers)
        return Round(self._schedule or Schedule([], self._trainable), recipe)

    def _finish(self, running: Round) -> None:
        self._running = _no_round
        with nvtx_range(self._wrapper.prof, "DistributedDataParallel.reduce"):
            self._reduce(running)
        unreduced.reduced(self._params)

    def _reduce(self, running: Round) -> None:
        wrapper, params, groups = self._wrapper, self._trainable, self.lease.groups
        if wrapper.needs_refresh:
            require_same_on_all_ranks(params, "trainable parameters", groups[0])
            wrapper.needs_refresh = False
        if self._schedule is None and params and not wrapper.delay_allreduce:
            triggers = wrapper.allreduce_trigger_params
            trigger_ids = None if triggers is None else set(map(id, triggers))
            running.schedule = _schedule.learn(params, running.arrivals, wrapper.message_size, trigger_ids, groups)
            self._schedule = running.schedule if running.schedule.buckets else None  # else the next one may teach more
        wrapper.allreduce_buffers = running.finish(groups[0])
