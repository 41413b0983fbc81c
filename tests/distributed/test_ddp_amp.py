"""DistributedDataParallel under amp: the ranks stay identical through accumulation and overflows."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex import amp
from apex.optimizers import FusedSGD
from apex.parallel import DistributedDataParallel as DDP
from support.compare import F64, assert_same
from support.ranks import rank_device, run_on_ranks
from support.replicas import PLACES

SCALE = 2.0**8


class Weighted(nn.Module):
    """The gradient is the input. With small whole numbers, every result below is exact in float16."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((3,), 100.0 * dist.get_rank(), device=rank_device()))

    def forward(self, x):
        return (self.weight.float() * x.float()).sum()


def gradient(rank, micro_batch):
    return 3.0 * torch.tensor([rank, micro_batch, 1], dtype=F64)


def total_gradient(micro_batches):
    ranks = range(dist.get_world_size())
    return sum(gradient(rank, index) for rank in ranks for index in micro_batches)


def set_up(level, wrap_first=False, **options):
    model = Weighted()
    optimizer = FusedSGD(model.parameters(), lr=1.0)
    wrapper = DDP(model, gradient_average=False, **options) if wrap_first else None
    amp.initialize(wrapper or model, optimizer, opt_level=level, max_loss_scale=SCALE, verbosity=0)
    wrapper = wrapper or DDP(model, gradient_average=False, **options)
    return wrapper, optimizer


def backward(wrapper, optimizer, micro_batch, sync=True, overflow=False, **options):
    x = gradient(dist.get_rank(), micro_batch).float().to(rank_device())
    if overflow and dist.get_rank() == dist.get_world_size() - 1:
        x[0] = float("inf")
    with contextlib.nullcontext() if sync else wrapper.no_sync(), amp.scale_loss(
        wrapper(x), optimizer, **options
    ) as scaled:
        scaled.backward()


def assert_state(wrapper, total, skipped):
    assert_same(wrapper.module.weight.double(), -total)
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == SCALE / 2**skipped


def steps_with_accumulation(level, options, delay_unscale):
    wrapper, optimizer = set_up(level, **options)
    total, skipped = 0, 0
    for overflowing in (None, 0, None, 2, 1, None):
        for index in range(3):
            last = index == 2
            backward(wrapper, optimizer, index, last, index == overflowing, delay_unscale=delay_unscale and not last)
        if overflowing is None:
            (master,) = amp.master_params(optimizer)
            assert_same(master.grad.double(), total_gradient(range(3)))
            total = total + total_gradient(range(3))
        skipped += overflowing is not None
        optimizer.step()
        optimizer.zero_grad()
        assert_state(wrapper, total, skipped)


def a_reduction_by_hand(level):
    wrapper, optimizer = set_up(level)
    for overflow in (False, True):
        backward(wrapper, optimizer, 1, sync=False, overflow=overflow)
        wrapper.allreduce_fallback()
        (master,) = optimizer.param_groups[0]["params"]
        assert master.grad[2].item() == 3 * dist.get_world_size()
        optimizer.step()
        optimizer.zero_grad()
        assert_state(wrapper, total_gradient([1]), skipped=overflow)


def a_rank_without_a_loss(level):
    wrapper, optimizer = set_up(level)
    for overflow in (False, True):
        if dist.get_rank() == 0 and dist.get_world_size() > 1:
            with amp.scale_loss(torch.zeros(()), optimizer):
                wrapper.allreduce_fallback()
        else:
            backward(wrapper, optimizer, 1, overflow=overflow)
        optimizer.step()
        optimizer.zero_grad()
        absent = gradient(0, 1) * (dist.get_world_size() > 1)
        assert_state(wrapper, total_gradient([1]) - absent, skipped=overflow)


def local_gradients_are_unscaled_when_asked_for(level):
    wrapper, optimizer = set_up(level)
    backward(wrapper, optimizer, 1, sync=False)
    assert_same([master.grad.double() for master in amp.master_params(optimizer)], [gradient(dist.get_rank(), 1)])
    with pytest.raises(RuntimeError, match="missed their reduction"):
        backward(wrapper, optimizer, 2)
    optimizer.zero_grad()
    backward(wrapper, optimizer, 2)
    optimizer.step()
    assert_state(wrapper, total_gradient([2]), skipped=0)


def _all_cases():
    modes = [dict(), dict(delay_allreduce=True), dict(retain_allreduce_buffers=True), dict(wrap_first=True)]
    for level in ("O1", "O2"):
        for options, delay_unscale in itertools.product(modes, (False, True)):
            steps_with_accumulation(level, options, delay_unscale)
        a_reduction_by_hand(level)
        a_rank_without_a_loss(level)
        local_gradients_are_unscaled_when_asked_for(level)


@pytest.mark.parametrize("group", PLACES)
def test_all_ranks_take_and_skip_the_same_steps(group):
    run_on_ranks(_all_cases, group)
