"""Reducer, and the collectives on flat buffers."""

import pytest
import torch
import torch.distributed as dist

from apex.parallel import DistributedDataParallel, ReduceOp, Reducer
from apex.parallel import distributed as flat
from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same
from support.ranks import on_ranks, rank_device
from support.replicas import PLACES, assert_gradients, branches, data, mean_gradients


def _tensors(value):
    kinds = [(F32, (2, 3)), (BF16, ()), (F64, (0,)), (F32, (4,)), (F16, (2,)), (torch.int64, (2,))]
    tensors = [torch.full(shape, value, dtype=dtype, device=rank_device()) for dtype, shape in kinds]
    return [tensors[0].t(), *tensors[1:], torch.full((4,), value, dtype=torch.int32, device=rank_device())[::2]]


@on_ranks(*PLACES)
def test_flat_collectives():
    rank, size = dist.get_rank(), dist.get_world_size()
    for call, arguments, want in [
        (dist.all_reduce, None, size),
        (dist.all_reduce, (ReduceOp.SUM, None, True), size),
        (dist.all_reduce, (ReduceOp.MAX,), 2 * size - 1),
        (dist.broadcast, (size - 1,), 2 * size - 1),
    ]:
        tensors = _tensors(2 * rank + 1)
        assert flat.flat_dist_call(iter(tensors), call, arguments) is None
        assert_same(tensors, _tensors(want))
    if size > 2:
        pair, tensor = dist.new_group([0, 1]), torch.tensor([float(rank)])
        if rank < 2:
            flat.apply_flat_dist_call([tensor], dist.all_reduce, (ReduceOp.SUM, pair))
            assert tensor.item() == 0.5


@on_ranks(*PLACES)
def test_a_reducer_averages_nested_tensors():
    rank, size = dist.get_rank(), dist.get_world_size()
    first, second = data(rank), data(rank, 1)
    reducer = Reducer([(first, "text", None), {"key": second}])
    assert reducer.module is None and reducer.reduce() is None
    for step, got in enumerate([first, second]):
        assert_rounded(got, sum(data(each, step) for each in range(size)).cpu() / size)


@on_ranks(*PLACES)
def test_a_reducer_averages_a_modules_gradients():
    rank = dist.get_rank()

    def loss_of(model, rank):
        return model(data(rank), (0, 1 + rank % 2)).sum()

    torch.manual_seed(rank)
    reducer = Reducer(branches())
    wanted = mean_gradients(reducer.module, loss_of)
    loss_of(reducer.module, rank).backward()
    reducer.reduce()
    assert_gradients(reducer.module, wanted)


@on_ranks(*PLACES)
def test_a_mean_that_fits_float16_is_finite(device):
    model = torch.nn.Linear(1, 1, bias=False).to(device, F16)
    reducer, tensor = Reducer(model), torch.full((1, 1), 49152.0, dtype=F16, device=device)
    model.weight.grad = tensor.clone()
    reducer.reduce()
    Reducer([tensor]).reduce()
    wrapper = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).to(device, F16))
    (wrapper.module.weight.float() * 49152).sum().backward()
    assert [each.item() for each in (model.weight.grad, tensor, wrapper.module.weight.grad)] == [49152] * 3


def test_splitting_keeps_every_tensor():
    tensors = [torch.zeros(1, dtype=dtype) for dtype in (BF16, F64, F16, F32, F16)]
    by_type = flat.split_by_type(tensors)
    assert list(by_type) == [f"torch.{name}Tensor" for name in ("BFloat16", "Double", "Half", "Float")]
    assert [[t.dtype for t in alike] for alike in flat.split_half_float_double(tensors)] == [
        [F16, F16],
        [F32],
        [F64],
        [BF16],
    ]


def test_any_function_can_be_called_flat():
    tensors = [torch.arange(6.0).view(2, 3).t(), torch.ones(2, requires_grad=True)]
    flat.flat_dist_call(tensors, torch.Tensor.mul_, (2,))
    assert flat.flatten(tensors).tolist() == [0, 6, 2, 8, 4, 10, 2, 2]
    assert_same(flat.unflatten(flat.flatten(tensors), tensors), tensors)


def test_bad_input_changes_nothing():
    tensor = torch.ones(2)
    for call in (lambda: flat.flat_dist_call([tensor], dist.all_reduce), Reducer([tensor]).reduce):
        with pytest.raises(RuntimeError, match="needs a process group"):
            call()
    with pytest.raises(TypeError, match="Sparse"):
        flat.flat_dist_call([tensor, tensor.to_sparse()], torch.Tensor.mul_, (2,))
    assert tensor.tolist() == [1, 1]
