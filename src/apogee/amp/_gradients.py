"""Moving one optimizer's gradients through a backward: earlier ones aside, then new ones unscaled and added."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import jobs
from apogee._multi_tensor.plan import Plan
from apogee._runtime.versions import is_zero_tensor
from apogee.amp._scaler import LossScaler
from apogee.amp._stash import Stash
from apogee.optim import FusedSGD


def steps_on_scaled_gradients(optimizer: Any) -> bool:
    """FusedSGD can read the model's gradients and unscale them itself, so that the masters need none."""
    return isinstance(optimizer, FusedSGD) and optimizer._reads_model_gradients


def _accumulating_params(optimizer: Any) -> list[Tensor]:
    """The parameters whose own `.grad` holds the sum over backwards."""
    stash = optimizer._amp_stash
    return stash.direct_params + stash.model_params if steps_on_scaled_gradients(optimizer) else stash.direct_params


def set_aside(optimizer: Any) -> None:
    stash: Stash = optimizer._amp_stash
    for param in _accumulating_params(optimizer):
        grad = param.grad
        if grad is not None:
            # A view may be part of DistributedDataParallel's bucket, which the backward overwrites.
            stash.set_aside[id(param)], param.grad = (grad.clone() if grad._is_view() else grad), None
    for param in stash.model_params:
        param.grad = None


def put_back(optimizer: Any, done: set[int]) -> None:
    """Undo `set_aside`, dropping whatever a failed backward left. `done` has the parameters that others restored."""
    stash: Stash = optimizer._amp_stash
    for param in stash.direct_params + stash.model_params:
        if id(param) not in done:
            done.add(id(param))
            param.grad = stash.set_aside.get(id(param))
    stash.set_aside.clear()


def clear(params: Iterable[Tensor], set_to_none: bool) -> None:
    alike = defaultdict(list)  # a list of mixed dtypes would cost a launch for each tensor
    for param in params:
        grad = param.grad
        if grad is None:
            continue
        if set_to_none:
            param.grad = None
        elif grad.is_sparse or grad.requires_grad or is_zero_tensor(grad):
            param.grad = torch.zeros_like(grad)
        elif grad.numel():  # an empty tensor spoils the call on older torches
            alike[grad.device, grad.dtype].append(grad)
    for grads in alike.values():
        torch._foreach_zero_(grads)


def multiply(grads: Sequence[Tensor | None], factor: float) -> None:
    if factor != 1:
        Plan([[grad for grad in grads if grad is not None]], written=[0], sparse=[0]).run(jobs.scale, factor)


def unscale(optimizer: Any, scaler: LossScaler, new_scale: float, done: set[int]) -> None:
    """Leave new / new_scale + earlier where the step looks for it. `done` has the parameters that others unscaled."""
    stash: Stash = optimizer._amp_stash
    params = [param for param in _accumulating_params(optimizer) if id(param) not in done]
    done.update(map(id, params))
    earlier = [stash.set_aside.pop(id(param), None) for param in params]
    stash.set_aside.clear()
    if not steps_on_scaled_gradients(optimizer):
        targets = params + stash.masters
        earlier += [master.grad for master in stash.masters]
        _accumulate(params + stash.model_params, targets, earlier, scaler, (new_scale, 1.0, 1.0))
        return
    old_scale = optimizer.most_recent_scale
    out_scale = min(new_scale, old_scale) if optimizer.scale_set_by_backward else new_scale
    _accumulate(params, params, earlier, scaler, (new_scale, old_scale, out_scale))
    sums = [param.grad for param, old in zip(params, earlier) if old is not None and param.grad is not None]
    scaler.unscale(sums, sums, scale_override=1.0)  # still scaled, a sum can overflow though its terms did not
    optimizer.most_recent_scale, optimizer.scale_set_by_backward = out_scale, True


def _accumulate(
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    earlier: Sequence[Tensor | None],
    scaler: LossScaler,
    scales: tuple[float, float, float],
) -> None:
    """target.grad = out_scale * (source.grad / new_scale + earlier / old_scale)."""
    new_scale, old_scale, out_scale = scales
    in_place: list[Tensor] = []
    copies: tuple[list[Tensor], ...] = ([], [])
    sums: tuple[list[Tensor], ...] = ([], [], [])
    unchanged = []
    for source, target, old in zip(sources, targets, earlier):
        new = source.grad
        if new is None:
            target.grad = old
            unchanged.append(old)
        elif new.requires_grad and source is target:  # from create_graph: the graph has to see the division
            _append(copies, new.detach(), torch.empty_like(new))
            term = new * (out_scale / new_scale)
            target.grad = term if old is None else term + old * (out_scale / old_scale)
        elif old is not None and not is_zero_tensor(old):
            # The sum is dense unless both terms are sparse.
            target.grad = out = new.to(target.dtype) if old.is_sparse else old
            _append(sums, new, old, out)
        elif source is target:
            in_place.append(new)
        else:
            target.grad = out = torch.empty_like(new if new.is_sparse else target, dtype=target.dtype)
            _append(copies, new, out)
    scaler.unscale(in_place, in_place, scale_override=new_scale / out_scale)
    scaler.unscale(copies[0], copies[1], scale_override=new_scale / out_scale)
    scaler.unscale_with_stashed(sums[0], sums[1], sums[2], scale_override=scales)
    multiply(unchanged, out_scale / old_scale)


def _append(lists: Sequence[list[Tensor]], *row: Tensor) -> None:
    for tensors, tensor in zip(lists, row):
        tensors.append(tensor)
