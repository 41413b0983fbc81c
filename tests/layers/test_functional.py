"""`apogee.nn.functional` in torch's conventions. test_samples.py has what holds for every op."""

import math

import pytest
import torch
from torch.nn import functional as torchs

from apex import amp
from apogee._ops.linear_cross_entropy import chunks
from apogee.nn import functional
from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same, exact, name_of
from support.machine import HAS_GPU, needs_half_on_this_device
from support.samples import outcome, widened


def assert_like(ours, theirs, inputs, **tolerance):
    for got, want in zip(outcome(ours, inputs), outcome(theirs, widened(inputs))):
        assert_rounded(got, want.detach(), **tolerance)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(6, 5), (2, 5, 3), (2, 5, 1, 3)], ids=str)
def test_cross_entropy_has_its_classes_second_and_counts_only_some_labels(device, shape, reduction):
    logits = torch.randn(shape, device=device, requires_grad=True)
    target, options = (
        torch.arange(6, device=device).view(shape[:1] + shape[2:]) % 3,
        dict(ignore_index=2, reduction=reduction),
    )
    assert_like(
        lambda x, y: functional.cross_entropy(x, y, **options),
        lambda x, y: torchs.cross_entropy(x, y, **options),
        [logits, target],
    )


def test_cross_entropy_of_one_row_and_of_none_that_count(device):
    logits, label = torch.randn(5, device=device, requires_grad=True), torch.tensor(3, device=device)
    assert_like(functional.cross_entropy, lambda x, y: -x.log_softmax(0)[y], [logits, label])
    loss, slopes = outcome(functional.cross_entropy, [logits, label - 103])
    assert loss.isnan() and not slopes.any()


@pytest.mark.parametrize("cap", [30.0, 64.0, 1e6])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=name_of)
def test_a_soft_cap_on_small_large_and_masked_logits(device, dtype, cap):
    logits = torch.randn(4, 301) * torch.tensor([[0.01], [1.0], [30.0], [3000.0]])
    logits[3] = -logits[3].abs()
    logits[:, 5::7] = -math.inf
    assert_like(
        lambda x, y: functional.cross_entropy(x, y, softcap=cap, reduction="none"),
        lambda x, y: torchs.cross_entropy(cap * (x / cap).tanh(), y, reduction="none"),
        [logits.to(device, dtype).requires_grad_(), torch.tensor([0, 77, 300, 150], device=device)],
    )


def head(device, dtype, rows=300, classes=37):
    hidden, weight, bias = (torch.randn(shape, device=device).to(dtype) for shape in [(rows, 8), (classes, 8), classes])
    target = torch.randint(classes, (rows,), device=device)
    target[::3] = -100
    return hidden.requires_grad_(), (weight / 4).requires_grad_(), target, bias.requires_grad_()


def unfused(hidden, weight, target, bias, **options):
    return torchs.cross_entropy(torchs.linear(hidden, weight, bias), target, **options)


def relative_errors(got, want):
    return [float((exact(mine) - theirs.detach()).norm() / theirs.detach().norm()) for mine, theirs in zip(got, want)]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_head_in_several_chunks(device, monkeypatch, reduction):
    monkeypatch.setattr(chunks, "chunk_rows", lambda *_: 128)
    ours, theirs = (lambda *x, f=f: f(*x, reduction=reduction) for f in (functional.linear_cross_entropy, unfused))
    assert_like(ours, theirs, head(device, F64), operations=256)


def test_hundreds_of_chunks_in_bfloat16_lose_nothing(device, monkeypatch):
    monkeypatch.setattr(chunks, "chunk_rows", lambda *_: 2)
    inputs = head(device, BF16, rows=500, classes=5)
    errors = relative_errors(outcome(functional.linear_cross_entropy, inputs), outcome(unfused, widened(inputs)))
    assert max(errors) < torch.finfo(BF16).eps


@needs_half_on_this_device
def test_a_loss_scale_lifts_float16_gradients_that_would_vanish(device):
    inputs = head(device, F16, rows=40, classes=3000)

    def scaled(loss):
        return lambda *x: loss(*x, reduction="sum") * 2.0**6

    got, want = outcome(scaled(functional.linear_cross_entropy), inputs), outcome(scaled(unfused), widened(inputs))
    absent = torch.ones(3000, dtype=torch.bool).index_fill(0, inputs[2].cpu().clamp(min=0), False)
    assert max(relative_errors([got[2][absent], *got], [want[2][absent], *want])) < 2 * torch.finfo(F16).eps


def test_the_heads_backward_can_be_repeated_and_a_frozen_weight_gets_no_buffer(device):
    hidden, weight, target, _ = head(device, F32)
    loss = functional.linear_cross_entropy(hidden, weight.detach(), target)
    assert [each.shape for each in loss.grad_fn.saved_tensors[4:] if each is not None] == [(), hidden.shape]
    assert_same(*(torch.autograd.grad(3 * loss, hidden, retain_graph=True) for _ in range(2)))
    with torch.no_grad():
        assert_rounded(functional.linear_cross_entropy(hidden, weight, target), exact(loss))


@pytest.mark.parametrize("rows", [0, 3])
def test_a_head_with_no_label_that_counts(device, rows):
    hidden, weight, target, bias = head(device, F32, rows)
    loss, *gradients = outcome(functional.linear_cross_entropy, [hidden, weight, target.fill_(-100), bias])
    assert loss.isnan() and not any(each.any() for each in gradients)


def test_the_head_follows_autocast(device):
    inputs = head(device, F32)
    with torch.autocast(device.type, dtype=BF16):
        loss = functional.linear_cross_entropy(*inputs)
    narrow = [each.to(BF16) if each.is_floating_point() else each for each in inputs]
    assert_same(loss, functional.linear_cross_entropy(*narrow))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("dtype", [F16, F32], ids=name_of)
def test_gates_far_from_zero(device, activation, dtype):
    gate = torch.tensor([-6e4, -100, 100, 6e4], device=device, dtype=dtype, requires_grad=True)
    y = functional.gated_activation(gate, torch.full_like(gate, 0.5), activation=activation)
    assert_rounded(y, exact(gate).clamp(min=0) / 2)
    assert_rounded(torch.autograd.grad(y.sum(), gate)[0], torch.tensor([0, 0, 0.5, 0.5], dtype=F64))


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_more_than_2_to_the_31_elements(gpu):
    x = torch.empty(16760, 128256, device=gpu, dtype=BF16).normal_().requires_grad_()
    labels, angles = torch.randint(128256, (16760,), device=gpu), torch.randn(1, 1, 1, 128, device=gpu)
    for function in (
        lambda x: functional.cross_entropy(x, labels[-len(x) :], reduction="none"),
        lambda x: functional.gated_activation(x),
        lambda x: functional.rotary(x.view(len(x), 1, -1, 128), angles.cos(), angles.sin()),
    ):
        y, last = function(x), x[-2:].detach().requires_grad_()
        found, alone = [y[-2:], torch.autograd.grad(y, x, y)[0][-2:].clone()], function(last)
        torch.testing.assert_close(found, [alone, *torch.autograd.grad(alone, last, alone)])
        del y, found
    del x
    torch.cuda.empty_cache()


X, Y = torch.ones(2, 4), torch.zeros(2, dtype=torch.int64)


@pytest.mark.parametrize(
    "error, message, call",
    [
        (ValueError, "reduction must be", lambda: functional.cross_entropy(X, Y, reduction="average")),
        (ValueError, "label_smoothing", lambda: functional.cross_entropy(X, Y, label_smoothing=2)),
        (ValueError, "softcap", lambda: functional.cross_entropy(X, Y, softcap=math.nan)),
        (ValueError, "class index", lambda: functional.cross_entropy(X, X)),
        (IndexError, "holds 4, out of range", lambda: functional.cross_entropy(X, Y + 4)),
        (IndexError, "holds 2, out of range", lambda: functional.linear_cross_entropy(X, X, Y + 2)),
        (ValueError, "leading shape", lambda: functional.linear_cross_entropy(X, X, Y[:1])),
        (RuntimeError, "hidden must have shape", lambda: functional.linear_cross_entropy(X, X.t(), Y)),
        (RuntimeError, "weight is torch.float64", lambda: functional.linear_cross_entropy(X, X.double(), Y)),
        (ValueError, "activation must be", lambda: functional.gated_activation(X, activation="relu")),
        (RuntimeError, "an even one", lambda: functional.gated_activation(X[:, :3])),
        (RuntimeError, "up must have shape", lambda: functional.gated_activation(X, X[0])),
        (RuntimeError, "four dimensions", lambda: functional.rotary(X, X, X)),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()


@needs_half_on_this_device
def test_linear_cross_entropy_follows_amps_casts(device):
    head, hidden = torch.nn.Linear(8, 5).to(device), torch.randn(4, 8, device=device).half()
    labels = torch.arange(4, device=device)
    wanted = functional.linear_cross_entropy(hidden, head.weight.half(), labels, head.bias.half())
    amp.initialize(head, opt_level="O1", verbosity=0)
    found = functional.linear_cross_entropy(hidden, head.weight, labels, head.bias)
    assert_same([found, *torch.autograd.grad(found, head.weight)], [wanted, *torch.autograd.grad(wanted, head.weight)])
