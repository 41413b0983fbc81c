"""The tensor-parallel pieces, against whole tensors in float64."""

import contextlib
import io
import itertools
from unittest import mock

import pytest
import torch
from torch.nn import functional

from apex.transformer import tensor_parallel, utils
from apex.transformer._device import current_device
from apex.transformer.pipeline_parallel import utils as loop
from apex.transformer.tensor_parallel import ColumnParallelLinear, RowParallelLinear, cross_entropy, mappings
from apogee._runtime.versions import TORCH
from parallel_checks.common import assert_close, drawn, drawn_in_group, start_two_shards
from support.compare import BF16, F16, F32, F64, assert_same, exact

NO_ASYNC = dict(no_async_tensor_model_parallel_allreduce=True)


def built(kind, weight, dtype=F64, **options):
    sizes = weight.shape if kind is tensor_parallel.VocabParallelEmbedding else weight.shape[::-1]
    layer = kind(
        *sizes, init_method=lambda w: w.copy_(weight), use_cpu_initialization=True, params_dtype=dtype, **options
    )
    return layer.to(current_device())


def check_mappings_leave_strided_arguments_intact():
    rank, size = start_two_shards()
    operations = {
        "same": lambda each: each[rank],
        "sum": lambda each: each.sum(0),
        "split last": lambda each: each[rank].chunk(size, -1)[rank],
        "split first": lambda each: each[rank].chunk(size)[rank],
        "gather last": lambda each: torch.cat(list(each), -1),
        "gather first": lambda each: torch.cat(list(each)),
        "sum and split": lambda each: each.sum(0).chunk(size)[rank],
    }
    for (function, forward, backward), dtype in itertools.product(
        [
            (mappings.copy_to_tensor_model_parallel_region, "same", "sum"),
            (mappings.reduce_from_tensor_model_parallel_region, "sum", "same"),
            (mappings.scatter_to_tensor_model_parallel_region, "split last", "gather last"),
            (mappings.gather_from_tensor_model_parallel_region, "gather last", "split last"),
            (mappings.scatter_to_sequence_parallel_region, "split first", "gather first"),
            (mappings.reduce_scatter_to_sequence_parallel_region, "sum and split", "gather first"),
            (mappings.gather_from_sequence_parallel_region, "gather first", "sum and split"),
            (lambda x: mappings.gather_from_sequence_parallel_region(x, False), "gather first", "split first"),
        ],
        (F64, BF16),
    ):
        xs = drawn_in_group(1, size, 6, 4, dtype=dtype).transpose(1, 2)
        x = xs[rank].clone().requires_grad_()
        y = function(x)
        dys = drawn_in_group(2, size, *y.shape[::-1], dtype=dtype).transpose(1, 2)
        dy = dys[rank].clone()
        assert_close(y, operations[forward](exact(xs)))
        assert_close(torch.autograd.grad(y, x, dy)[0], operations[backward](exact(dys)))
        assert_same([x, dy], [xs[rank], dys[rank]])


def check_column_and_row_make_an_mlp():
    rank, size = start_two_shards()
    for options, leading, frozen in [
        ({}, (4, 2), False),
        (NO_ASYNC, (), False),
        ({}, (0,), False),
        ({}, (2, 1, 3), True),
        (dict(NO_ASYNC, sequence_parallel_enabled=True), (4, 2), False),
        (dict(NO_ASYNC, sequence_parallel_enabled=True), (4,), True),
    ]:
        by_sequence = options.get("sequence_parallel_enabled", False)
        up, down, bias = (drawn(i, *shape, dtype=F32).double() for i, shape in enumerate([(6, 3), (3, 6), (6,)]))
        whole = [t.clone().requires_grad_() for t in (drawn_in_group(3, *leading, 3), up, bias, down)]
        dy = drawn_in_group(4, *leading, 3)
        want = functional.linear(functional.linear(*whole[:3]).mul(2).tanh(), whole[3]) + 3
        dx, dup, dbias, ddown = torch.autograd.grad(want, whole, dy)

        def own(tensor, by_sequence=by_sequence):
            return tensor.chunk(size)[rank] if by_sequence else tensor

        column = built(ColumnParallelLinear, up, gather_output=False, **options)
        row = built(RowParallelLinear, down, bias=False, input_is_parallel=True, sequence_parallel_enabled=by_sequence)
        column.bias.data.copy_(bias.chunk(size)[rank])
        column.weight.requires_grad_(not frozen)
        x = own(whole[0]).detach().requires_grad_()
        y = row(column(x)[0].mul_(2).tanh())[0].add_(3)  # clients write into both results
        y.backward(own(dy))
        assert_close(y, own(want))
        assert_close(x.grad, own(dx))
        assert_close(column.bias.grad, dbias.chunk(size)[rank])
        assert_close(row.weight.grad, ddown.chunk(size, 1)[rank])
        if not frozen:
            assert_close(column.weight.grad, dup.chunk(size)[rank])


def check_strided_shards_whole_inputs_and_skipped_biases():
    rank, size = start_two_shards()
    weight, x = drawn(0, 8, 4, dtype=F32).double(), drawn_in_group(1, 3, 4)
    strided = built(ColumnParallelLinear, weight, stride=2, keep_master_weight_for_test=True)
    assert_same(strided.master_weight, weight)
    assert_same(strided.weight, torch.cat([half.chunk(size)[rank] for half in weight.chunk(2)]))
    for kind, skip in itertools.product((ColumnParallelLinear, RowParallelLinear), (False, True)):
        layer = built(kind, weight, skip_bias_add=skip)
        layer.bias.data.fill_(5)
        y, bias = layer(x)
        assert bias is (layer.bias if skip else None)
        assert_close(y, x @ weight.t() + (0 if skip else 5))


def check_fusion_adds_to_main_grad_under_autocast():
    rank, size = start_two_shards()
    # Small whole numbers, so that every product is exact.
    weight, x, dy = (drawn(i, *shape, dtype=F32).round() for i, shape in enumerate([(6, 3), (2, 2, 3), (2, 2, 6)]))
    for dtype in (F32, BF16):
        layer = built(ColumnParallelLinear, weight, F32, gradient_accumulation_fusion=True)
        with pytest.raises(RuntimeError, match="main_grad .* missing"):
            layer(x)[0].backward(dy)
        layer.weight.main_grad = torch.ones_like(layer.weight, dtype=dtype)
        x = x.detach().requires_grad_()
        with torch.autocast(x.device.type, dtype=BF16):
            y, _ = layer(x)
        y.backward(dy.to(BF16))
        assert (y.dtype, layer.weight.grad) == (BF16, None)
        assert_same(layer.weight.main_grad, (1 + dy.flatten(0, 1).t() @ x.flatten(0, 1)).chunk(size)[rank].to(dtype))
        assert_same(x.grad, dy @ weight)


def check_embedding():
    rank, size = start_two_shards()
    table = drawn(0, 8, 3, dtype=F32).double().requires_grad_()
    ids, dy = torch.tensor([[0, 7, 3], [4, 4, 1]], device=table.device), drawn_in_group(1, 2, 3, 3)
    layer = built(tensor_parallel.VocabParallelEmbedding, table.detach())
    y = layer(ids)
    y.backward(dy)
    assert_same(y, table[ids])
    assert_close(layer.weight.grad, torch.autograd.grad(table[ids], table, dy)[0].chunk(size)[rank])


def check_cross_entropy():
    rank, size = start_two_shards()
    target, dloss = torch.tensor([[0, 11, 5], [6, 2, 9]], device=current_device()), drawn(1, 2, 3, dtype=BF16)
    halves = [F16, BF16] if TORCH >= (2, 2) or target.is_cuda else [BF16]
    for dtype, smoothing, scale in itertools.product([F64, F32, *halves], (0.0, 0.2), (2, 1000)):
        whole = (scale * drawn_in_group(0, 2, 3, 12)).to(dtype)
        reference = exact(whole).requires_grad_()
        chosen = functional.one_hot(target.cpu(), 12).double()
        want = -(reference.log_softmax(-1) * (chosen * (1 - smoothing) + (1 - chosen) * smoothing / 11)).sum(-1)
        want.backward(exact(dloss))
        logits = whole.chunk(size, -1)[rank].detach().requires_grad_()
        with mock.patch.dict(cross_entropy._SCRATCH, cpu=48 // size, cuda=48 // size):  # blocks of 4 and 2 rows
            loss = tensor_parallel.vocab_parallel_cross_entropy(logits, target, smoothing)
            assert loss.dtype is dtype
            assert_close(loss, want, 16)
            large = [t.data_ptr() for t in loss.grad_fn.saved_tensors if t.numel() > target.numel()]
            assert large == [logits.data_ptr()]
            for _ in range(2):
                (grad,) = torch.autograd.grad(loss, logits, dloss.to(dtype), retain_graph=True)
                assert_close(grad, reference.grad.chunk(size, -1)[rank], 16)


def check_cross_entropy_with_a_shard_masked_out_and_a_target_out_of_range():
    rank, size = start_two_shards()
    whole = torch.tensor([[0.0, 1.0, -float("inf"), -float("inf")]] * 2, dtype=F64, device=current_device())
    logits = whole.chunk(size, -1)[rank].clone().requires_grad_()
    loss = tensor_parallel.vocab_parallel_cross_entropy(logits, torch.tensor([0, -100], device=whole.device))
    assert_close(loss, -whole[0].log_softmax(0)[:2])
    loss.mul_(2).sum().backward()
    assert_close(logits.grad, 2 * (whole.softmax(1) - whole.new_tensor([[1, 0, 0, 0], [0] * 4])).chunk(size, -1)[rank])


def check_broadcast_data():
    rank, _ = start_two_shards()
    for dtype in (torch.int64, torch.bool, BF16):
        shapes = dict(scalar=(), empty=(2, 0), deep=(1, 2, 1, 2, 3))
        data = {key: drawn_in_group(0, *shape).mul(2).trunc().to("cpu", dtype) for key, shape in shapes.items()}
        got = tensor_parallel.broadcast_data(list(data), None if rank else dict(data, dropped=None), dtype)
        assert_same(got, data)
        assert {tensor.device for tensor in got.values()} == {current_device()}
    for keys, text in ((["deep"], "bfloat16, not torch.float32"), (["lost"], "no tensor 'lost'")):
        with pytest.raises(AssertionError, match=text):
            tensor_parallel.broadcast_data(keys, None if rank else data, F32)


def check_norm_average_and_flat_chunks():
    _, size = start_two_shards()
    weight = drawn(0, 4, 6, dtype=F32)
    row, tied = built(RowParallelLinear, weight, F32), built(ColumnParallelLinear, weight, F32, bias=False)
    row.bias.data.fill_(3)
    tied.weight.shared = True
    assert loop.calc_params_l2_norm([row, tied], False) == pytest.approx(
        float(exact(weight).square().sum() + 36) ** 0.5
    )
    assert_same(utils.gather_split_1d_tensor(utils.split_tensor_into_1d_equal_chunks(weight)), weight.flatten())
    large = weight.new_full((), 60000 - 64 * (torch.distributed.get_rank() // 2), dtype=F16)  # the sum overflows
    assert loop.average_losses_across_data_parallel_group([large]).tolist() == [60000 - 32 * (size - 1)]


def check_reports():
    start_two_shards()
    rank, optimizer = torch.distributed.get_rank(), torch.optim.SGD([torch.tensor([3.0, -4.0])], 1)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        loop.print_params_min_max_norm(mock.Mock(optimizer=optimizer), 7)
        loop.report_memory("step")
    _, figures, *memory = printed.getvalue().splitlines()
    assert [float(figure) for figure in figures.split(",")] == [7, rank, 1, 0, -4, 3, 5]
    assert [line.partition(" |")[0] for line in memory] == ([f"[Rank {rank}] step memory (MB)"] if rank < 2 else [])


def check_bad_input():
    _, size = start_two_shards()
    x = drawn(0, 3, 5)
    for error, text, arguments in [
        (AssertionError, "not 1.0", (x, x[:, 0].long(), 1.0)),
        (RuntimeError, r"\(3, 5\) .* \(5,\)", (x, x[0].long())),
        (TypeError, "integer ids", (x, x[:, 0])),
    ]:
        with pytest.raises(error, match=text):
            tensor_parallel.vocab_parallel_cross_entropy(*arguments)
    if size == 1:
        return
    for use, text in [
        (lambda: ColumnParallelLinear(4, 5), "output_size is 5"),
        (lambda: RowParallelLinear(5, 4), "input_size is 5"),
        (lambda: tensor_parallel.VocabParallelEmbedding(5, 4), "num_embeddings is 5"),
        (lambda: mappings.scatter_to_tensor_model_parallel_region(x), "input is 5"),
        (lambda: mappings.reduce_scatter_to_sequence_parallel_region(x), "input is 3"),
    ]:
        with pytest.raises(AssertionError, match=text + ", which is not divisible by the 2"):
            use()
    with pytest.raises(RuntimeError, match="cannot be enabled at the same time."):
        ColumnParallelLinear(4, 4, sequence_parallel_enabled=True)
    with pytest.raises(RuntimeError, match=r"\[6, 4\].*\[3, 4\]"):  # a checkpoint of one rank
        built(ColumnParallelLinear, drawn(0, 6, 4)).load_state_dict(torch.nn.Linear(4, 6).state_dict())
