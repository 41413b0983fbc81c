"""Random streams, and checkpoints that replay them."""

import pytest
import torch
from torch.nn import functional

from apex.transformer import tensor_parallel
from apex.transformer._device import current_device
from apex.transformer.testing import commons
from parallel_checks.common import drawn, start_two_shards
from support.compare import BF16, F32, assert_same

tracker = tensor_parallel.get_cuda_rng_tracker()


def draw(**options):
    return torch.rand(3, device=current_device(), **options)


def check_each_stream_continues_from_its_seed():
    rank, _ = start_two_shards()
    host = torch.get_rng_state()
    tensor_parallel.model_parallel_cuda_manual_seed(7)
    shared, own = (torch.Generator(current_device()).manual_seed(seed) for seed in (7, 7 + 2718 + rank))
    for _ in range(2):
        assert_same(draw(), draw(generator=shared))
        with tracker.fork():
            assert_same(draw(), draw(generator=own))
    assert torch.equal(host, torch.get_rng_state()) == torch.cuda.is_available()
    with pytest.raises(ValueError, match="already"):
        tracker.add("other", 7 + 2718 + rank)


def check_layers_draw_their_shards_from_the_ranks_own_stream():
    rank, size = start_two_shards()
    tracker.reset()
    with pytest.raises(RuntimeError, match="model_parallel_cuda_manual_seed"):
        tensor_parallel.RowParallelLinear(4, 3)
    commons.set_random_seed(1)
    layer = tensor_parallel.RowParallelLinear(4, 3, init_method=torch.nn.init.normal_)
    own = torch.Generator(current_device()).manual_seed(1 + 2718 + rank)
    assert_same(layer.weight, torch.randn(3, 4 // size, device=current_device(), generator=own))


def check_checkpoint_changes_no_result():
    start_two_shards()

    def results(call, input_needs_grad):
        tensor_parallel.model_parallel_cuda_manual_seed(3)
        weight, x = drawn(0, 8, 8, dtype=F32).requires_grad_(), drawn(1, 4, 8, dtype=F32)

        def block(x, rate, nothing):
            with tracker.fork():
                hidden = functional.dropout(functional.linear(x, weight).float(), rate)
            return {"y": [functional.dropout(hidden, rate)], "unused": hidden * 2, "count": x.numel(), "mask": x > 0}

        with torch.autocast(x.device.type, dtype=BF16):
            outputs = call(block, x.requires_grad_(input_needs_grad), 0.5, None)
        between = draw()
        outputs["y"][0].square().sum().backward()
        with tracker.fork():
            later = draw()
        return outputs, weight.grad, x.grad, between, later, draw()

    for input_needs_grad in (True, False):
        got = results(lambda function, *args: tensor_parallel.checkpoint(function, False, *args), input_needs_grad)
        assert_same(got, results(lambda function, *args: function(*args), input_needs_grad))


def check_a_weight_used_in_and_after_a_checkpoint_gets_both_gradients():
    weight, x = torch.ones(2, 2, device=current_device(), requires_grad=True), torch.ones(1, 2, device=current_device())
    with torch.autocast(x.device.type, dtype=BF16):
        y = tensor_parallel.checkpoint(lambda x: x.mm(weight), False, x) + x.mm(weight)
    y.sum().backward()
    assert_same(weight.grad, torch.full_like(weight, 2))


def check_checkpoint_refuses_autograd_grad():
    x = drawn(0, 2).requires_grad_()
    with pytest.raises(RuntimeError, match="torch.autograd.grad"):
        torch.autograd.grad(tensor_parallel.checkpoint(torch.sin, False, x).sum(), x)
