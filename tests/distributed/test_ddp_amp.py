"""Data parallelism under amp: the ranks stay identical through accumulation and overflows."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex import amp
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.optimizers import FusedSGD
from apex.parallel import DistributedDataParallel as DDP
from apex.parallel import Reducer
from apex.parallel.LARC import LARC
from support.compare import F64, assert_same
from support.machine import needs_fsdp, needs_torch
from support.ranks import NCCL, on_ranks, rank_device
from support.replicas import PAIRS

SCALE = 2.0**8
levels = pytest.mark.parametrize("level", ["O1", "O2"])


class Weighted(nn.Module):
    """The gradient is the input. With small whole numbers, every result below is exact in float16."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((3,), 100.1 * dist.get_rank(), device=rank_device()))

    def forward(self, x):
        return (self.weight.float() * x.float()).sum()


def gradient(rank, micro_batch):
    return 3.0 * torch.tensor([rank, micro_batch, 1], dtype=F64)


def mean_gradient(micro_batches):
    size = dist.get_world_size()
    return sum(gradient(rank, index) for rank in range(size) for index in micro_batches) / size


WRAPPERS = {
    "ours": DDP,
    "delayed": lambda model: DDP(model, delay_allreduce=True),
    "retained": lambda model: DDP(model, retain_allreduce_buffers=True),
    "torchs": nn.parallel.DistributedDataParallel,
    "torchs_views": lambda model: nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True),
}


def initialize(level, model, optimizer=None):
    optimizer = optimizer or FusedSGD(model.parameters(), lr=1.0)
    return amp.initialize(model, optimizer, opt_level=level, max_loss_scale=SCALE, verbosity=0)


def set_up(level, kind="ours"):
    if kind == "wrapped_first":
        return initialize(level, DDP(Weighted()))
    model, optimizer = initialize(level, Weighted())
    return WRAPPERS[kind](model), optimizer


def backward(model, optimizer, micro_batch, sync=True, overflow=False, **options):
    x = gradient(dist.get_rank(), micro_batch).float().to(rank_device())
    if overflow and dist.get_rank() == dist.get_world_size() - 1:
        x[0] = float("inf")
    with contextlib.nullcontext() if sync else (model if hasattr(model, "no_sync") else optimizer).no_sync():
        loss = model(x)
        with amp.scale_loss(loss, optimizer, **options) as scaled:
            scaled.backward()


def assert_state(model, total, skipped):
    (weight,) = model.state_dict().values()
    assert_same(weight.double().cpu(), -total)
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == SCALE / 2**skipped


@levels
@pytest.mark.parametrize("kind", [*WRAPPERS, "wrapped_first"])
@pytest.mark.parametrize("delay_unscale", [False, True])
@on_ranks(*PAIRS)
def test_all_ranks_take_and_skip_the_same_steps(level, kind, delay_unscale):
    wrapper, optimizer = set_up(level, kind)
    total, skipped = 0, 0
    for overflowing in (None, 0, None, 2, 1, None):
        for index in range(3):
            last = index == 2
            backward(wrapper, optimizer, index, last, index == overflowing, delay_unscale=delay_unscale and not last)
        if overflowing is None:
            (master,) = amp.master_params(optimizer)
            assert_same(master.grad.double().cpu(), mean_gradient(range(3)))
            total = total + mean_gradient(range(3))
        skipped += overflowing is not None
        optimizer.step()
        (wrapper if skipped % 2 else optimizer).zero_grad()
        assert_state(wrapper, total, skipped)


@levels
@pytest.mark.parametrize("way", ["allreduce_fallback", "Reducer", "all_reduce"])
@on_ranks(*PAIRS)
def test_a_reduction_after_the_block(level, way):
    model, optimizer = set_up(level) if way == "allreduce_fallback" else initialize(level, Weighted())
    reducer = None if way == "allreduce_fallback" else Reducer(model)
    for overflow in (False, True):
        backward(model, optimizer, 1, sync=reducer is not None, overflow=overflow)
        if way == "all_reduce":
            dist.all_reduce(model.weight.grad.div_(dist.get_world_size()))
        else:
            model.allreduce_fallback() if reducer is None else reducer.reduce()
        optimizer.step()
        optimizer.zero_grad()
        assert_state(model, mean_gradient([1]), skipped=overflow)


@levels
@on_ranks(*PAIRS)
def test_a_rank_without_a_loss(level):
    wrapper, optimizer = set_up(level)
    for overflow in (False, True):
        if dist.get_rank() == 0 and dist.get_world_size() > 1:
            with amp.scale_loss(torch.zeros(()), optimizer):
                wrapper.allreduce_fallback()
        else:
            backward(wrapper, optimizer, 1, overflow=overflow)
        optimizer.step()
        optimizer.zero_grad()
        absent = gradient(0, 1) * (dist.get_world_size() > 1) / dist.get_world_size()
        assert_state(wrapper, mean_gradient([1]) - absent, skipped=overflow)


@levels
@pytest.mark.parametrize("kind", ["ours", "torchs"])
@on_ranks(*PAIRS)
def test_local_gradients_are_unscaled_and_still_get_reduced(level, kind):
    wrapper, optimizer = set_up(level, kind)
    backward(wrapper, optimizer, 1, sync=False)
    for param in (wrapper.module.weight, *amp.master_params(optimizer)):
        assert_same(param.grad.double().cpu(), gradient(dist.get_rank(), 1))
    backward(wrapper, optimizer, 2)
    optimizer.step()
    assert_state(wrapper, mean_gradient([1, 2]), skipped=0)


@pytest.mark.parametrize("kind", ["ours", "torchs"])
@on_ranks(*PAIRS)
def test_o2_without_scale_loss(kind):
    wrapper, optimizer = set_up("O2", kind)
    for steps in (1, 2):
        for index in range(2):
            wrapper(gradient(dist.get_rank(), index).float().to(rank_device())).backward()
        optimizer.step()
        assert_state(wrapper, steps * mean_gradient(range(2)), skipped=0)


@on_ranks(*PAIRS)
def test_replicas_start_from_the_same_masters():
    model = Weighted()
    model.weight.data.fill_(1 + 2.0**-20 * dist.get_rank())  # the broadcast finds the 16-bit weights alike
    model, optimizer = initialize("O2", model)
    wrapper = DDP(model)
    backward(wrapper, optimizer, 1)
    optimizer.step()
    assert_state(wrapper, mean_gradient([1]) - 1, skipped=0)


@levels
@on_ranks(*PAIRS)
def test_the_sharded_optimizer(level):
    model = Weighted()
    nn.init.zeros_(model.weight)
    optimizer = DistributedFusedAdam(model.parameters(), lr=1.0, betas=(0.0, 0.0), eps=1.0, bucket_cap_mb=2**-10)
    initialize(level, model, optimizer)
    mean, steps = mean_gradient([0, 1]), 0
    for skipped, overflowing in [(0, None), (1, 0), (2, 1), (2, None)]:
        optimizer.zero_grad()
        for index in range(2):
            backward(model, optimizer, index, sync=index == 1, overflow=index == overflowing)
        optimizer.step()
        steps += overflowing is None
        want = -steps * mean / (mean + 1)
        torch.testing.assert_close(model.weight.detach().cpu(), want.to(model.weight.dtype))
        assert amp.state_dict()["loss_scaler0"]["loss_scale"] == SCALE / 2**skipped


@needs_fsdp
@pytest.mark.parametrize("delay_unscale", [False, True])
@on_ranks(2, NCCL)
def test_fsdp2_accumulates_while_the_scale_changes(delay_unscale):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    model = Weighted()
    nn.init.zeros_(model.weight)
    fully_shard(model, mesh=init_device_mesh(rank_device().type, (dist.get_world_size(),)))
    model, optimizer = initialize("O1", model)
    scaler = amp._amp_state.loss_scalers[0]
    for index in range(3):
        model.set_requires_gradient_sync(index == 2)
        backward(model, optimizer, index, delay_unscale=delay_unscale and index < 2)
        scaler._loss_scale /= 2
    optimizer.step()
    assert_same(model.weight.full_tensor().double().cpu(), -mean_gradient(range(3)))


@needs_torch(2, 5)
@pytest.mark.parametrize("reduce_op", ["sum", pytest.param("avg", marks=needs_torch(2, 8))])
@on_ranks(2, NCCL)
def test_larc_under_amp_on_gradients_that_are_still_terms(reduce_op):
    from torch.distributed.tensor import DTensor, Partial, Replicate, init_device_mesh

    size, start = dist.get_world_size(), torch.tensor([1.0, 2.0, 2.0], dtype=F64)
    mesh = init_device_mesh(rank_device().type, (size,))
    model = nn.ParameterList([nn.Parameter(DTensor.from_local(start.float().to(rank_device()), mesh, [Replicate()]))])
    _, optimizer = initialize("O1", model, LARC(FusedSGD(model.parameters(), lr=1.0, weight_decay=0.5), clip=False))
    for index in range(2):
        with amp.scale_loss(torch.zeros(()), optimizer):
            term = gradient(dist.get_rank(), index).float().to(rank_device()) * SCALE
            model[0].grad = DTensor.from_local(term, mesh, [Partial(reduce_op)])
    optimizer.step()
    grad = mean_gradient([0, 1]) * (size if reduce_op == "sum" else 1)
    want = start - (grad + 0.5 * start) * 0.02 * start.norm() / (grad.norm() + 0.5 * start.norm())
    torch.testing.assert_close(model[0].detach().to_local().cpu(), want.float())
