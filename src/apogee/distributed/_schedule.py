"""Which gradients travel together during a backward, and in which order. All ranks follow the same schedule."""

from __future__ import annotations

import collections
import itertools
from typing import Any, Collection, Sequence

import torch.distributed as dist
from torch import Tensor

from apogee.distributed._bucket import Bucket
from apogee.distributed._groups import sum_over_ranks


class Schedule:
    """`buckets` go out in their order, each as soon as it is full. `irregular` waits for the end of the backward."""

    def __init__(self, buckets: Sequence[Bucket], params: Sequence[Tensor]) -> None:
        self.buckets = buckets
        self.bucket_of = {id(param): index for index, bucket in enumerate(buckets) for param in bucket.params}
        self.irregular = [param for param in params if id(param) not in self.bucket_of]


def learn(
    params: Sequence[Tensor],
    arrivals: dict[int, int],
    message_size: int,
    triggers: Collection[int] | None,
    groups: Sequence[Any],
) -> Schedule:
    """Agree on a schedule, from how often each gradient arrived in one backward, by id and in the order of arrival.

    A gradient is regular if it arrived exactly once on every rank. The order is that of rank 0.
    """
    position = dict(zip(arrivals, itertools.count())) if dist.get_rank() == 0 else {}
    mine = [position.get(id(param), 0) for param in params] + [arrivals.get(id(param)) != 1 for param in params]
    agreed = sum_over_ranks(mine, params, groups[0])
    regular = sorted((index for index in range(len(params)) if not agreed[len(params) + index]), key=agreed.__getitem__)

    closed: list[list[int]] = []
    filling: dict[Any, list[int]] = {}
    elements: collections.Counter[Any] = collections.Counter()
    for index in regular:
        param = params[index]
        kind = (param.dtype, param.device)
        filling.setdefault(kind, []).append(index)
        elements[kind] += param.numel()
        if elements[kind] >= message_size if triggers is None else id(param) in triggers:
            closed.append(filling.pop(kind))
            del elements[kind]
    closed += filling.values()  # last, since one unfinished bucket holds up all behind it
    members = ([params[index] for index in bucket] for bucket in closed)
    return Schedule([Bucket(*pair) for pair in zip(members, itertools.cycle(groups))], params)
