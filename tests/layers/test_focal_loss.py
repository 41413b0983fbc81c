"""Focal loss against its textbook form in float64."""

import pytest
import torch
from torch.nn import functional

import focal_loss_cuda
from apex.contrib.focal_loss.focal_loss import FocalLoss, focal_loss
from apogee._runtime.tensors import is_on_host
from support.compare import F16, F32, F64, FLOATS, assert_rounded, assert_same, exact, name_of
from support.machine import needs_torch

CLASSES = 13


def inputs(device, dtype=F32, width=16):
    targets = (torch.arange(75) % (CLASSES + 2) - 2).view(3, 25)
    logits = 3 * torch.randn(3, 25, width, dtype=F64)
    return logits.to(device, dtype), targets.to(device), torch.tensor([5.0], device=device)


def textbook(logits, targets, positives, classes, alpha, gamma, smoothing=0.0):
    x = logits[..., :classes][targets != -2]
    hot = (targets[targets != -2][:, None] == torch.arange(classes)).double()
    soft = hot * (1 - smoothing) + smoothing / 2
    entropies = -soft * functional.logsigmoid(x) - (1 - soft) * functional.logsigmoid(-x)
    weights = hot * alpha * (-x).sigmoid() ** gamma + (1 - hot) * (1 - alpha) * x.sigmoid() ** gamma
    return (weights * entropies).sum() / positives.item()


def results(function, logits, *args, scale=3.0):
    logits = logits.detach().requires_grad_()
    loss = function(logits, *args)
    return loss.detach(), torch.autograd.grad(loss, logits, torch.full_like(loss, scale))[0]


def reference(logits, targets, *args, **options):
    return results(textbook, exact(logits), targets.cpu(), *args, **options)


def check(logits, targets, positives, settings=(0.25, 1.5, 0.1), function=focal_loss):
    args = (logits, targets, positives, CLASSES, *settings)
    got = results(function, *args)
    assert [result.dtype for result in got] == [F64 if logits.dtype is F64 else F32, logits.dtype]
    for mine, want in zip(got, reference(*args)):
        assert_rounded(mine, want)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_dtypes(device, dtype):
    check(*inputs(device, dtype))


@pytest.mark.parametrize("gamma", [0, 2])
def test_odd_width_and_strides(device, gamma):
    logits, targets, positives = inputs(device, width=15)
    check(logits.transpose(0, 1), targets.T, positives, (0.4, gamma), FocalLoss.apply)


@pytest.mark.parametrize("rows, width", [(2500, 1), (3, 5001)])
def test_many_rows_in_a_block_and_many_blocks_in_a_row(device, rows, width):
    logits, targets = torch.randn(rows, width, device=device), torch.randint(-1, width, (rows,), device=device)
    targets[:2] = torch.tensor([width - 1, 0])
    args = (logits, targets, torch.ones(1, device=device), width, 0.25, 2.0)
    for got, want in zip(results(focal_loss, *args), reference(*args)):
        assert_rounded(got, want)


def test_each_slope_keeps_its_digits(device):
    logits = torch.linspace(-12, 12, 1600, device=device).view(100, 16)
    args = (logits, torch.full((100,), -1, device=device), torch.ones(1, device=device), 16, 0.25, 1.0)
    ratios = exact(results(focal_loss, *args)[1]) / reference(*args)[1]
    assert (ratios - 1).abs().max() < 32 * torch.finfo(F32).eps  # exp magnifies the rounding of exponents up to 24


def test_extreme_logits_and_garbage_where_nothing_counts(device):
    logits, targets, positives = inputs(device)
    logits[0, 2:4, :2] = torch.tensor([[200.0, -200.0], [200.0, -200.0]], device=device)
    logits[..., CLASSES:], logits[targets == -2] = float("inf"), float("nan")
    check(logits, targets, positives)


def test_easy_negatives_keep_their_digits_under_a_loss_scale(device):
    logits, targets, positives = inputs(device, F16)
    args = (logits / 16 - 7, torch.full_like(targets, -1), positives, CLASSES, 0.25, 2.0)
    got, want = results(focal_loss, *args, scale=2.0**30), reference(*args, scale=2.0**30)
    assert_rounded(got[1], want[1], operations=64)  # exp magnifies the rounding of an exponent near -21


@pytest.mark.parametrize("target", [-3, CLASSES, 2**32 + 1])
def test_target_out_of_range(device, target, monkeypatch):
    logits, targets, positives = inputs(device)
    targets[1, 3] = target
    args = (logits, targets, positives, CLASSES, 0.25, 2.0)
    if is_on_host(targets):
        with pytest.raises(IndexError, match=f"holds {target},"):
            focal_loss(*args)
    monkeypatch.setattr("apogee._runtime.tensors._HOST", None)
    loss, slopes = results(focal_loss, *args)
    assert loss.isnan()
    assert slopes.isnan().any(2).nonzero().tolist() == [[1, 3]]


@pytest.mark.parametrize(
    "position, value, name",
    [
        (0, torch.ones(3, 25, 16).long(), "cls_output"),
        (1, torch.ones(75).long(), "cls_targets_at_level"),
        (1, torch.ones(3, 25).int(), "cls_targets_at_level"),
        (2, torch.ones(2), "num_positives_sum"),
        (2, torch.ones(1).half(), "num_positives_sum"),
        (2, 5.0, "num_positives_sum"),
        (3, 17, "num_real_classes"),
    ],
)
def test_bad_arguments(position, value, name):
    args = [*inputs("cpu"), CLASSES, 0.25, 2.0]
    args[position] = value
    with pytest.raises(RuntimeError, match=name + " must"):
        focal_loss(*args)


def test_no_rows(device):
    logits, targets, positives = inputs(device)
    loss, slopes = results(focal_loss, logits[:0], targets[:0], positives, CLASSES, 0.25, 2.0)
    assert (loss.item(), slopes.shape) == (0, (0, 25, 16))


def test_backward_repeats(device):
    logits, targets, positives = inputs(device)
    loss = focal_loss(logits.requires_grad_(), targets, positives, CLASSES, 0.25, 2.0)
    first = torch.autograd.grad(loss, logits, retain_graph=True)[0].clone()
    assert_same(torch.autograd.grad(loss, logits)[0], first)


def test_second_derivatives(device):
    logits, targets, positives = inputs(device, F64)
    logits[0, 3, :2], penalties = 0, []
    for function, x, y in (focal_loss, logits, targets), (textbook, exact(logits), targets.cpu()):
        loss = function(x.requires_grad_(), y, positives, CLASSES, 0.25, 1.5, 0.1)
        (slopes,) = torch.autograd.grad(loss.square(), x, create_graph=True)
        penalties += torch.autograd.grad(slopes.square().sum(), x)
    assert_rounded(*penalties)


def test_extension(device):
    logits, targets, positives = inputs(device, F16)
    args = (logits.requires_grad_(), targets, positives, CLASSES, 0.25, 1.5, 0.1)
    loss, partial = focal_loss_cuda.forward(*args)
    assert not loss.requires_grad and not partial.requires_grad
    for got, want in zip((loss, partial), reference(*args, scale=5.0)):
        assert_rounded(got, want)
    small = partial / 64
    want = exact(small) * 2**20 / 5
    assert_rounded(focal_loss_cuda.backward(torch.full_like(loss, 2**20), small, positives), want)
    assert_same(small, partial / 64)


@needs_torch(2, 4)
@pytest.mark.parametrize("function", [focal_loss, lambda *args: FocalLoss.apply(*args)], ids=["function", "class"])
def test_compiles_whole(device, function):
    torch._dynamo.reset()
    check(*inputs(device), function=torch.compile(function, fullgraph=True, backend="aot_eager"))
