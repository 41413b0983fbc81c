"""A small model, each rank's data, and the gradients that one process computes for all ranks in float64."""

import contextlib
import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from support.compare import F64, assert_rounded, exact
from support.ranks import GROUPS, NCCL, SHARED_GPU, rank_device

PLACES = [*GROUPS, SHARED_GPU]
PAIRS = [2, NCCL, SHARED_GPU]


class Branches(nn.Module):
    """Each call names the layers that it runs."""

    def __init__(self, width=5, layers=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x, route=(0, 1, 2, 3)):
        for index in route:
            x = torch.sin(self.layers[index](x))
        return x


def branches(dtype=F64):
    return Branches().to(rank_device(), dtype)


def data(rank, step=0, dtype=F64):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(3, 5, generator=generator).to(rank_device(), dtype)


def mean_gradients(model, loss_of):
    """The mean over the ranks of the gradients of `loss_of(model, rank)`, or None where no rank has one."""
    twin = copy.deepcopy(model).double()
    for param in twin.parameters():
        param.grad = None
    world_size = dist.get_world_size()
    (sum(loss_of(twin, rank) for rank in range(world_size)) / world_size).backward()
    return [None if param.grad is None else exact(param.grad) for param in twin.parameters()]


def assert_gradients(model, wanted, operations=16):
    assert [param.grad is None for param in model.parameters()] == [want is None for want in wanted]
    for param, want in zip(model.parameters(), wanted):
        if want is not None:
            assert_rounded(param.grad, want, operations=operations)


def clear_gradients(model):
    for param in model.parameters():
        param.grad = None


def from_all_ranks(tensor):
    mine = tensor.detach().double().flatten().contiguous()
    parts = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, mine)
    return [part.cpu() for part in parts]


def flat_weights(model):
    return torch.cat([param.detach().double().flatten() for param in model.parameters()])


@contextlib.contextmanager
def recorded_collectives():
    """A list of the block's collectives on any group, each as its name and its last tensor's size."""
    record = []

    def noting(name):
        real = getattr(dist, name)

        def call(*args, **kwargs):
            record.append((name, [each.numel() for each in args if torch.is_tensor(each)][-1]))
            return real(*args, **kwargs)

        return call

    names = [name for name in dir(dist) if name.lstrip("_").startswith(("all_", "reduce_scatter"))]
    with mock.patch.multiple(dist, **{name: noting(name) for name in names if "object" not in name}):
        yield record
