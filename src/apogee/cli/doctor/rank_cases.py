"""What the ranks compute together, and the same in one process with torch's own classes.

No case has a matrix product, which a GPU may take in TF32.
"""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apogee import distributed, optim

_WIDTH, _LAYERS, _STEPS = 1000, 4, 3  # the first step finds the gradients' order, and later ones overlap
_ADAM: dict[str, Any] = dict(lr=0.5, eps=1.0, weight_decay=0.1)  # with a small eps, Adam would hide a wrong mean


class RankCase(NamedTuple):
    together: Callable[[torch.device], list[Tensor]]
    alone: Callable[[], list[Tensor]]  # in float64 on the CPU: what this rank should have got


def _random(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _batches(step: int, *shape: int) -> list[Tensor]:
    """One for each rank."""
    return list(_random(step, dist.get_world_size(), *shape))


def _sum_together(device: torch.device) -> list[Tensor]:
    part = _batches(0, _WIDTH)[dist.get_rank()].to(device)
    dist.all_reduce(part)
    return [part]


def _sum_alone() -> list[Tensor]:
    return [torch.stack(_batches(0, _WIDTH)).double().sum(0)]


class _Chain(nn.Module):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList([nn.Parameter(row.clone()) for row in _random(seed, _LAYERS, _WIDTH)])

    def forward(self, x: Tensor) -> Tensor:
        for weight in self.weights:
            x = (x + weight).tanh()
        return x.square().sum(1).mean()


def _train(model: nn.Module, optimizer: Any, batch: Callable[[list[Tensor]], Tensor]) -> list[Tensor]:
    for step in range(_STEPS):
        optimizer.zero_grad()
        model(batch(_batches(step, 2, _WIDTH))).backward()
        optimizer.step()
    return list(model.parameters())


def _own_chain(device: torch.device) -> _Chain:
    return _Chain(100 + dist.get_rank()).to(device)  # they differ until rank 0's weights are broadcast


def _ddp(device: torch.device) -> list[Tensor]:
    model = distributed.DistributedDataParallel(_own_chain(device), message_size=_WIDTH)
    return _train(model, optim.FusedAdam(model.parameters(), **_ADAM), lambda parts: parts[dist.get_rank()].to(device))


def _zero(device: torch.device) -> list[Tensor]:
    model = _own_chain(device)
    optimizer = distributed.DistributedFusedAdam(model.parameters(), bucket_cap_mb=6 * _WIDTH / 2**20, **_ADAM)
    return _train(model, optimizer, lambda parts: parts[dist.get_rank()].to(device))


def _train_alone() -> list[Tensor]:
    model = _Chain(100).double()
    return _train(model, torch.optim.AdamW(model.parameters(), **_ADAM), lambda parts: torch.cat(parts).double())


def _unequal(seed: int) -> Iterator[Tensor]:
    return (part[: 2 + rank % 3] + rank % 5 for rank, part in enumerate(_batches(seed, 4, 8, 3)))


def _normalize(norm: nn.Module, x: Tensor, cotangent: Tensor, rows: slice) -> list[Tensor]:
    y = norm(x.requires_grad_())
    (gradient,) = torch.autograd.grad(y, x, cotangent)
    return [y[rows], gradient[rows], norm.get_buffer("running_mean"), norm.get_buffer("running_var")]


def _norm_together(device: torch.device) -> list[Tensor]:
    x, cotangent = (list(_unequal(seed))[dist.get_rank()].to(device) for seed in (0, 1))
    return _normalize(distributed.SyncBatchNorm(8).to(device), x, cotangent, slice(None))


def _norm_alone() -> list[Tensor]:
    sizes, rank = [len(part) for part in _unequal(0)], dist.get_rank()
    x, cotangent = (torch.cat(list(_unequal(seed))).double() for seed in (0, 1))
    return _normalize(nn.BatchNorm1d(8).double(), x, cotangent, slice(sum(sizes[:rank]), sum(sizes[: rank + 1])))


# The first has nothing of ours in it, so its failure points at the network.
RANK_CASES = {
    "all_reduce": RankCase(_sum_together, _sum_alone),
    "DDP": RankCase(_ddp, _train_alone),
    "ZeRO": RankCase(_zero, _train_alone),
    "SyncBatchNorm": RankCase(_norm_together, _norm_alone),
}
