"""Every rank starts all collectives in one order, and overlaps its buckets wherever that allows."""

import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from apex.parallel import DistributedDataParallel, SyncBatchNorm
from apogee._runtime.versions import TORCH
from apogee.distributed import _traffic
from support.compare import F32, assert_rounded
from support.ranks import SHARED_GPU, on_ranks
from support.replicas import Branches, branches, data, mean_gradients, recorded_collectives
from support.zero import DistributedFusedAdam

both_reducers = pytest.mark.parametrize("kind", ["ddp", "zero"])
REENTRANT = dict(use_reentrant=True) if TORCH >= (1, 11) else {}


class Reduced:
    """A model with a bucket for each layer, under either reducer."""

    def __init__(self, kind, model=None):
        self.model = self.call = model or branches(F32)
        self.optimizer = None
        if kind == "ddp":
            self.call = DistributedDataParallel(self.model, message_size=30)
        else:
            self.optimizer = DistributedFusedAdam(self.model.parameters())
            for layer in self.model.layers:
                self.optimizer.init_params_bucket(layer.parameters())

    def assert_gradients(self, wanted):
        for param, want in zip(self.model.parameters(), wanted):
            if self.optimizer is not None:
                assert_rounded(self.optimizer.grad_norm(param), torch.zeros(()) if want is None else want.norm())
            elif want is not None:
                assert_rounded(param.grad, want)


def batch(step=0):
    return data(dist.get_rank(), step, F32)


def record_backward(loss):
    """This rank's collectives, once all ranks are known to have the same."""
    with recorded_collectives() as record:
        loss.backward()
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, record)
    assert everyones == [record] * len(everyones), everyones
    return record


def buckets_before_the_first_layer(reduced):
    reduced.model.zero_grad()
    hidden, seen = reduced.call(batch(), (0,)), []
    loss = reduced.call(hidden, (1, 2, 3)).sum()
    with recorded_collectives() as record:
        hidden.register_hook(lambda grad: seen.append(len(record)))
        loss.backward()
    return seen[0]


def summing_in_backward(hidden, group=None):
    hidden.register_hook(lambda grad: dist.all_reduce(grad.new_ones(7), group=group))
    return hidden


@both_reducers
@pytest.mark.parametrize("between", ["batch norm", "batch norm that starts later", "the user's own"])
@on_ranks(2, 3, SHARED_GPU)
def test_a_head_that_one_rank_leaves_out(kind, between, device):
    reduced, norm = Reduced(kind), SyncBatchNorm(5, affine=False).to(device)
    for step in range(3):
        reduced.model.zero_grad()
        hidden = reduced.call(batch(step), (0, 1))
        if between == "the user's own":
            dist.all_reduce(hidden.new_ones(7))
            hidden = summing_in_backward(hidden)
        else:
            hidden = norm.train(step > 0 or between == "batch norm")(hidden)
        leaves_out = dist.get_rank() == 0 and (step > 0 or between == "batch norm")
        record_backward(reduced.call(hidden, (2,) if leaves_out else (2, 3)).sum())


@both_reducers
@on_ranks(2, SHARED_GPU)
def test_collectives_that_cannot_cross_the_buckets_leave_the_overlap(kind):
    """Those between the steps, and those that come before the first bucket is full."""
    reduced = Reduced(kind)
    for _ in range(2):
        dist.barrier()
        summing_in_backward(reduced.call(batch())).sum().backward()
    assert buckets_before_the_first_layer(reduced) == 3


@on_ranks(4)
def test_tensor_parallelism_leaves_the_overlap():
    rank = dist.get_rank()
    data_groups, model_groups = (
        [dist.new_group(each) for each in teams] for teams in ([[0, 2], [1, 3]], [[0, 1], [2, 3]])
    )
    reduced = Reduced("zero")
    reduced.optimizer = DistributedFusedAdam(reduced.model.parameters(), process_group=data_groups[rank % 2])
    for layer in reduced.model.layers:
        reduced.optimizer.init_params_bucket(layer.parameters())
    hidden = summing_in_backward(reduced.call(batch(), (0, 1)), model_groups[rank // 2])
    reduced.call(hidden, (2, 3)).sum().backward()
    assert buckets_before_the_first_layer(reduced) == 3


@on_ranks(2, SHARED_GPU)
def test_zero_overlaps_its_first_backward():
    assert buckets_before_the_first_layer(Reduced("zero")) == 3


@pytest.mark.parametrize("kinds", ["ddp ddp", "zero zero", "ddp zero"])
@on_ranks(2, SHARED_GPU)
def test_two_reducers_that_the_ranks_reach_in_opposite_orders(kinds, device):
    models = [Branches(width).to(device) for width in (5, 9)]
    pair = [Reduced(kind, model) for kind, model in zip(kinds.split(), models)]

    def loss_of(model, rank):
        weight = model.layers[0].weight if isinstance(model, Branches) else model.module.layers[0].weight
        return model(torch.full_like(weight, rank + 1.0)).sum()

    wanted = [mean_gradients(model, loss_of) for model in models]
    for _ in range(3):
        for model in models:
            model.zero_grad()
        record_backward(sum(loss_of(each.call, dist.get_rank()) for each in pair[:: 1 if dist.get_rank() else -1]))
        for each, want in zip(pair, wanted):
            each.assert_gradients(want)


@both_reducers
@on_ranks(2, SHARED_GPU)
def test_reentrant_checkpoints_make_one_round_even_around_the_wrapper(kind):
    def loss_of(model, rank, step=0):
        hidden = data(rank, 0, model.layers[0].weight.dtype).requires_grad_()
        for layer in model.layers[: 4 - (rank == step == 1)]:
            hidden = checkpoint(layer, hidden, **REENTRANT)
        return hidden.square().sum()

    reduced = Reduced(kind)
    for step in range(2):
        wanted = mean_gradients(reduced.model, lambda model, rank, step=step: loss_of(model, rank, step))
        reduced.model.zero_grad()
        record = record_backward(loss_of(reduced.model, dist.get_rank(), step))
        reduced.assert_gradients(wanted)
    assert len(record) == 4


def fail_after(reduced, layers_done):
    hidden = reduced.call(batch().requires_grad_() * 1, range(4 - layers_done))
    hidden.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        reduced.call(hidden, range(4 - layers_done, 4)).sum().backward()
    reduced.model.zero_grad()


def check_a_whole_backward(reduced):
    wanted = mean_gradients(reduced.model, lambda model, rank: model(data(rank)).sum())
    reduced.model.zero_grad()
    reduced.call(batch()).sum().backward()
    reduced.assert_gradients(wanted)


@both_reducers
@on_ranks(2, SHARED_GPU)
def test_a_backward_can_be_repeated_if_it_sent_nothing_or_failed_alike_on_all_ranks(kind):
    reduced = Reduced(kind)
    check_a_whole_backward(reduced)
    if dist.get_rank() == 0:
        fail_after(reduced, 0)
    check_a_whole_backward(reduced)
    fail_after(reduced, 2)
    check_a_whole_backward(reduced)


@both_reducers
@on_ranks(2)
def test_a_rank_that_failed_alone_gets_an_error_and_sends_nothing_more(kind):
    reduced = Reduced(kind)
    check_a_whole_backward(reduced)
    fail_after(reduced, 2)
    with mock.patch.object(_traffic, "PATIENCE", datetime.timedelta(seconds=0.05)), recorded_collectives() as record:
        for _ in range(2 * (dist.get_rank() == 0)):  # the other rank stands for one that is still in its backward
            with pytest.raises(RuntimeError, match="other ranks did not fail at the same point"):
                reduced.call(batch()).sum().backward()
    assert not record
    dist.barrier()
