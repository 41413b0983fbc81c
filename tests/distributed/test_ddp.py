"""DistributedDataParallel against one process that has the data of all ranks."""

import copy
import dataclasses
import gc
import io
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex.parallel import DistributedDataParallel as DDP
from apex.parallel import SyncBatchNorm
from apogee._runtime.versions import TORCH
from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same, exact
from support.machine import needs_torch, needs_torchscript
from support.ranks import on_ranks, rank_device
from support.replicas import (
    PAIRS,
    PLACES,
    Branches,
    assert_gradients,
    branches,
    clear_gradients,
    data,
    flat_weights,
    from_all_ranks,
    mean_gradients,
)

MODES = [dict(), dict(message_size=1), dict(message_size=40, num_allreduce_streams=2), dict(delay_allreduce=True)]
REENTRANT = dict(use_reentrant=True) if TORCH >= (1, 11) else {}


def plain_loss(model, rank, step=0):
    return model(data(rank, step)).square().sum()


def check_backward(wrapper, loss_of, factor=1.0):
    wanted = mean_gradients(wrapper.module, loss_of)
    clear_gradients(wrapper)
    loss_of(wrapper, dist.get_rank()).backward()
    assert_gradients(wrapper, [want if want is None else want * factor for want in wanted])


def spy_on_all_reduce():
    return mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce)


@on_ranks(*PLACES)
def test_construction_copies_parameters_but_no_buffers():
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3).to(BF16)).to(rank_device())
    model[0].weight.requires_grad_(False)
    model[1].running_mean.fill_(dist.get_rank())
    first = from_all_ranks(flat_weights(model))[0]
    wrapper = DDP(model)
    assert_same(flat_weights(model).cpu(), first)
    assert model[1].running_mean.tolist() == [dist.get_rank()] * 3
    assert list(wrapper.state_dict()) == ["module." + key for key in model.state_dict()]


@on_ranks(*PLACES)
def test_any_rank_may_use_any_parameters_in_any_order():
    routes = [(0, 1, 2), (2, 1, 0), (0,), (1, 1), (), (2, 0)]
    for options, first in itertools.product([*MODES, dict(retain_allreduce_buffers=True)], [(0, 1, 2), None]):
        wrapper = DDP(branches(), **options)
        for step in range(8):

            def loss_of(model, rank, step=step, first=first):
                route = first if first and step == 0 else (3,) if step == 6 else routes[(step + 2 * rank) % 6]
                return model(data(rank, step).requires_grad_() * 2, route).square().sum()

            check_backward(wrapper, loss_of)


@on_ranks(*PLACES)
def test_a_rank_without_a_loss_joins_in():
    wrapper, last = DDP(branches(), message_size=1), dist.get_world_size() - 1
    check_backward(wrapper, plain_loss)
    wanted = mean_gradients(wrapper.module, lambda model, rank: plain_loss(model, rank) * (rank == last))
    clear_gradients(wrapper)
    plain_loss(wrapper, last).backward() if dist.get_rank() == last else wrapper.allreduce_fallback()
    assert_gradients(wrapper, wanted)


@on_ranks(*PLACES)
def test_other_collectives_may_come_between_the_buckets():
    """Rank 0 fills a bucket before the batch norm's backward, and the others only after it."""
    model = nn.ModuleList([branches(), SyncBatchNorm(5, affine=False).to(rank_device(), F64)])
    wrapper, rank = DDP(model[0], message_size=1), dist.get_rank()
    check_backward(wrapper, plain_loss)

    def joined_loss(twin, _):
        x = torch.cat([twin(data(each), (0,)) for each in range(dist.get_world_size())])
        parts = nn.functional.batch_norm(x, None, None, training=True).split(3)
        return sum(twin(part, (3,) * (each == 0)).pow(3).sum() for each, part in enumerate(parts)) / len(parts)

    wanted = mean_gradients(model[0], joined_loss)
    clear_gradients(wrapper)
    wrapper(model[1](wrapper(data(rank), (0,))), (3,) * (rank == 0)).pow(3).sum().backward()
    assert_gradients(wrapper, wanted, operations=1000)  # statistics of a few rows magnify roundings


@on_ranks(*PLACES)
def test_accumulation_sends_once():
    for options in MODES:
        wrapper, rank = DDP(branches(), **options), dist.get_rank()
        for _ in range(2):
            wanted = mean_gradients(wrapper.module, lambda model, r: sum(plain_loss(model, r, i) for i in range(3)))
            clear_gradients(wrapper)
            first = plain_loss(wrapper, rank, 0)
            with spy_on_all_reduce() as spy, wrapper.no_sync():
                with wrapper.no_sync():
                    first.backward()
                plain_loss(wrapper, rank, 1).backward()
                last = plain_loss(wrapper, rank, 2)
            assert spy.call_count == 0
            last.backward()
            assert_gradients(wrapper, wanted)


@on_ranks(*PAIRS)
def test_buckets_leave_during_the_backward():
    for options, early in [(dict(message_size=30), 3), (dict(delay_allreduce=True), 0)]:
        wrapper, seen = DDP(branches(), **options), []
        check_backward(wrapper, plain_loss)
        with spy_on_all_reduce() as spy:
            hidden = wrapper(data(0), (0,))
            hidden.register_hook(lambda grad, seen=seen, spy=spy: seen.append(spy.call_count))
            wrapper(hidden, (1, 2, 3)).sum().backward()
        assert (seen, spy.call_count) == ([early], 4 if early else 2)


@on_ranks(*PAIRS)
def test_sums_and_predivision():
    size = dist.get_world_size()
    for options, factor in [
        (dict(gradient_predivide_factor=8.0), 1),
        (dict(gradient_average=False), size),
        (dict(gradient_average=False, gradient_predivide_factor=4.0, prof=True), size / 4),
        (dict(num_allreduce_streams=2, allreduce_communicators=([dist.new_group(), None], [None, None])), 1),
    ]:
        wrapper = DDP(branches(), message_size=30, **options)
        for _ in range(2):
            check_backward(wrapper, plain_loss, factor)


class Scalars(nn.Module):
    """The gradient of each parameter is the input."""

    def __init__(self, *dtypes):
        super().__init__()
        self.values = nn.ParameterList(nn.Parameter(torch.ones(2, dtype=t, device=rank_device())) for t in dtypes)

    def forward(self, gradient):
        return sum(value.double().sum() * gradient for value in self.values)


@on_ranks(*PAIRS)
def test_every_dtype_is_reduced_and_only_widened():
    rank, size = dist.get_rank(), dist.get_world_size()
    for options in MODES:
        wrapper = DDP(Scalars(BF16, F64, F16, F32, F16), allreduce_always_fp32=True, **options)
        for _ in range(2):
            clear_gradients(wrapper)
            wrapper(49152 + 2.0**-20 + 512 * rank).backward()  # the sum would overflow in float16
            want = torch.full((2,), 49152 + 2.0**-20 + 256 * (size - 1), dtype=F64)
            assert_same(
                [param.grad for param in wrapper.parameters()], [want.to(p.dtype) for p in wrapper.parameters()]
            )
    wrapper = DDP(Scalars(F16, BF16), gradient_predivide_factor=size)
    wrapper(49152.0).backward()
    assert [param.grad.tolist() for param in wrapper.parameters()] == [[49152.0] * 2] * 2


@on_ranks(*PAIRS)
def test_large_gradients_are_averaged_too():
    for dtype in (F32, BF16):
        wrapper = DDP(nn.Linear(2**15, 1, bias=False).to(rank_device(), dtype), allreduce_always_fp32=True)
        wrapper.module.forward = lambda x, weight=wrapper.module.weight: weight * x
        wrapper(2.0 * dist.get_rank() + 1).sum().backward()
        assert wrapper.module.weight.grad.float().unique().tolist() == [dist.get_world_size()]


@needs_torchscript
@on_ranks(*PAIRS)
def test_a_scripted_module_is_reduced():
    wrapper = DDP(torch.jit.script(nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)).to(rank_device(), F64)))
    twin = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)).to(rank_device(), F64)
    twin.load_state_dict(wrapper.module.state_dict())
    plain_loss(wrapper, dist.get_rank()).backward()
    assert_gradients(wrapper, mean_gradients(twin, plain_loss))


@on_ranks(*PAIRS)
def test_retained_buffers_hold_the_gradients():
    wrapper = DDP(Scalars(BF16, F64, F16, F32, F16), delay_allreduce=True, retain_allreduce_buffers=True)
    wrapper(2.0).backward()
    assert [(flat.dtype, len(flat)) for flat in wrapper.allreduce_buffers] == [(F16, 4), (F32, 2), (F64, 2), (BF16, 2)]
    wrapper.allreduce_buffers[0].copy_(torch.arange(4))
    assert [wrapper.module.values[index].grad.tolist() for index in (2, 4)] == [[0, 1], [2, 3]]

    model = Scalars(*[F64] * 5)
    wrapper = DDP(model, 1, allreduce_trigger_params=[model.values[2]], retain_allreduce_buffers=True)
    for total in (1, 2):
        wrapper(1.0).backward()
        assert [flat.tolist() for flat in wrapper.allreduce_buffers] == [[total] * 6, [total] * 4]


@on_ranks(*PAIRS)
def test_gradients_keep_their_tensor_and_memory_format():
    model = nn.Conv2d(5, 2, 2).to(rank_device(), F64).to(memory_format=torch.channels_last)
    model.empty = nn.Parameter(model.weight.new_empty(0))

    def loss_of(net, rank):
        images = data(rank).view(3, 5, 1, 1) * torch.arange(9, device=rank_device()).view(3, 3)
        return net(images).sum() + getattr(net, "module", net).empty.sum()

    wrapper = DDP(model, message_size=1)
    check_backward(wrapper, loss_of)
    grad, once = model.weight.grad, exact(model.weight.grad)
    loss_of(wrapper, dist.get_rank()).backward()
    assert model.weight.grad is grad and grad.stride() == model.weight.stride()
    assert_rounded(grad, 2 * once)


@on_ranks(*PAIRS)
def test_every_backward_reduces_however_it_reaches_the_parameters():
    def with_penalty(model, rank):
        x = data(rank).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().sum()

    for options in MODES:
        wrapper = DDP(branches(), gradient_average=False, **options)
        for _ in range(2):
            check_backward(wrapper, with_penalty, dist.get_world_size())
            check_backward(wrapper, lambda net, r: plain_loss(getattr(net, "module", net), r), dist.get_world_size())
        wrapper = DDP(branches(), **options)
        wanted, loss = mean_gradients(wrapper.module, plain_loss), plain_loss(wrapper, dist.get_rank())
        loss.backward(retain_graph=True)
        loss.backward()
        assert_gradients(wrapper, [2 * want for want in wanted])


@on_ranks(*PAIRS)
def test_the_trainable_parameters_may_change():
    wrapper = DDP(branches(F32).requires_grad_(False), message_size=30).double()
    for frozen in [(0, 1), (0, 1), (), (), (3,), (3,)]:
        for index, layer in enumerate(wrapper.module.layers):
            layer.requires_grad_(index not in frozen)
        check_backward(wrapper, plain_loss)
    wrapper.module.layers[0] = nn.Linear(5, 5).to(rank_device(), F64)
    check_backward(wrapper, plain_loss)
    wrapper.needs_refresh = True
    check_backward(wrapper, plain_loss)
    assert wrapper.needs_refresh is False


@dataclasses.dataclass
class Output:
    values: dict


class Checkpointed(Branches):
    def forward(self, x, route):
        for index in route:
            x = checkpoint(self.layers[index], x, **REENTRANT).sin() if index else self.layers[0](x)
        return Output({"x": [checkpoint(self.layers[3], x, **REENTRANT)]})


@on_ranks(*PAIRS)
def test_reentrant_checkpoints_make_one_reduction():
    def loss_on(*route):
        return lambda model, rank: model(data(rank), route).values["x"][0].square().sum()

    wrapper = DDP(Checkpointed().to(rank_device(), F64), message_size=1, gradient_average=False)
    for route in [(0, 1, 2, 1), (0, 1, 2, 1), (0, 1, 1, 1, 2)]:
        check_backward(wrapper, loss_on(*route), dist.get_world_size())
    with pytest.raises(RuntimeError, match="second gradient in one backward"):
        check_backward(wrapper, loss_on(0, 2, 2))
    check_backward(wrapper, loss_on(0, 1, 2), dist.get_world_size())


@on_ranks(*PAIRS)
def test_a_failed_backward_leaves_nothing_behind():
    wrapper = DDP(branches(), message_size=1)
    check_backward(wrapper, plain_loss)
    hidden = wrapper(data(0), (0, 1))
    hidden.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        wrapper(hidden, (2, 3)).sum().backward()
    check_backward(wrapper, plain_loss)


@on_ranks(*PAIRS)
def test_copies_reduce_their_own_gradients():
    wrapper, file = DDP(branches(), message_size=1), io.BytesIO()
    check_backward(wrapper, plain_loss)
    torch.save(wrapper, file)
    file.seek(0)
    clear_gradients(wrapper)
    for twin in (copy.deepcopy(wrapper), torch.load(file, **({"weights_only": False} if TORCH >= (1, 13) else {}))):
        for _ in range(2):
            check_backward(twin, plain_loss)
    assert all(param.grad is None for param in wrapper.parameters())


@on_ranks(*PAIRS)
def test_a_dropped_wrapper_stops_and_frees_its_group():
    model = branches()
    gc.disable()  # nothing may depend on when a rank collects its cycles
    check_backward(DDP(model), plain_loss)
    with mock.patch.object(dist, "new_group") as new_group, spy_on_all_reduce() as spy:
        plain_loss(model, 0).backward()
        assert spy.call_count == 0
        check_backward(DDP(model), plain_loss)
    gc.enable()
    assert new_group.call_count == 0


@on_ranks(*PAIRS)
def test_a_module_wrapped_twice_is_reduced_once():
    model = branches()
    older, newer = DDP(model, gradient_average=False), DDP(model, gradient_average=False)
    for wrapper in (newer, older, newer):
        check_backward(wrapper, plain_loss, dist.get_world_size())


@on_ranks(*PAIRS[1:])
def test_gradients_from_other_streams_are_awaited():
    side = torch.cuda.Stream()

    def loss_of(model, rank):
        hidden = model(data(rank), (0, 1))
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            detour = model(data(rank, 1), (2, 3))
            detour.register_hook(lambda grad: torch.cuda._sleep(20_000_000))
        torch.cuda.current_stream().wait_stream(side)
        return (hidden * detour).sum()

    wrapper = DDP(branches())
    for _ in range(3):
        check_backward(wrapper, loss_of)


@on_ranks(*PAIRS)
def test_bad_arguments_change_nothing():
    torch.manual_seed(dist.get_rank())
    model = branches()
    before, some = flat_weights(model), [model.layers[0].bias]
    for error, message, options in [
        (ValueError, "shared_param", dict(shared_param=False)),
        (ValueError, "excludes", dict(delay_allreduce=True, allreduce_trigger_params=some)),
        (ValueError, "excludes", dict(delay_allreduce=True, num_allreduce_streams=2)),
        (ValueError, "no parameter", dict(allreduce_trigger_params=[torch.ones(1)])),
        (ValueError, "positive", dict(gradient_predivide_factor=0)),
        (AssertionError, "groups and streams", dict(allreduce_communicators=([None], [None]))),
        (AssertionError, "groups and", dict(num_allreduce_streams=2, allreduce_communicators=([None] * 2, [None]))),
    ]:
        with pytest.raises(error, match=message):
            DDP(model, **options)
    if dist.get_backend() == "nccl":
        with pytest.raises(AssertionError, match="only CUDA tensors"):
            DDP(Branches())
    elif dist.get_world_size() > 1:
        model.extra = nn.Parameter(before.new_zeros(dist.get_rank() + 1))
        with pytest.raises(RuntimeError, match="parameters differ between the ranks"):
            DDP(model)
    assert_same(flat_weights(model.layers), before)
    wrapper = DDP(nn.Embedding(3, 2, sparse=True).to(rank_device()))
    with pytest.raises(TypeError, match="Sparse gradients"):
        wrapper(torch.tensor([1], device=rank_device())).sum().backward()


@needs_torch(2, 0)
@on_ranks(2)
def test_a_compiled_wrapper_reduces():
    wrapper = DDP(branches(), message_size=30)
    compiled, wanted = torch.compile(wrapper, backend="aot_eager"), mean_gradients(wrapper.module, plain_loss)
    for _ in range(2):
        clear_gradients(wrapper)
        plain_loss(compiled, dist.get_rank()).backward()
        assert_gradients(wrapper, wanted)


def test_a_missing_process_group_is_named():
    with pytest.raises(RuntimeError, match="needs a process group.*init_process_group"):
        DDP(Branches())
