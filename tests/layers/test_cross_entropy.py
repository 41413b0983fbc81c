"""Cross entropy against log_softmax in float64."""

import pytest
import torch
from torch.nn import functional

import xentropy_cuda
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from support.compare import BF16, F16, F32, F64, FLOATS, assert_rounded, exact, name_of
from support.machine import needs_torch, needs_torchscript

INF = float("inf")


def inputs(device, rows, width, dtype=F32):
    labels = torch.randint(width, (rows,))
    labels[:3] = torch.tensor([width - 1, -100, 0])
    return (2 * torch.randn(rows, width, dtype=F64)).to(device, dtype), labels.to(device)


def results(function, logits, grad):
    logits = logits.detach().requires_grad_()
    losses = function(logits)
    return losses.detach(), torch.autograd.grad(losses, logits, grad.to(losses))[0]


def textbook(logits, labels, smoothing):
    """torch 1.10's cross_entropy smooths even the rows that it should ignore."""
    logs = logits.log_softmax(1)
    losses = functional.nll_loss(logs, labels, reduction="none")
    return (1 - smoothing) * losses - smoothing * logs.mean(1) * (labels != -100) if smoothing else losses


def reference(logits, labels, smoothing, grad):
    return results(lambda x: textbook(x, labels.cpu(), smoothing), exact(logits), grad)


def check(logits, labels, smoothing=0.1, function=SoftmaxCrossEntropyLoss.apply):
    grad = torch.rand(len(labels)) + 1
    got = results(lambda x: function(x, labels, smoothing, -100), logits, grad)
    assert [result.dtype for result in got] == [F64 if logits.dtype is F64 else F32, logits.dtype]
    for mine, want in zip(got, reference(logits, labels, smoothing, grad)):
        assert_rounded(mine, want)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_dtypes(device, dtype):
    check(*inputs(device, 4, 1203, dtype))


@pytest.mark.parametrize("width", [1, 7, 64, 127, 1024, 4096, 8257, 65601])
def test_widths(device, width):
    check(*inputs(device, 3, width, F16))


def test_labels_on_both_sides_of_every_seam(device):
    logits, _ = inputs(device, 7, 1153, F16)  # the aligned part of row r starts at column 64 - r
    check(logits, torch.tensor([1024, 62, 62, 1084, 1084, 1146, 1146], device=device))


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :131], lambda x: x[:, 1:], lambda x: x[:, ::2], lambda x: x[0].expand(4, -1), lambda x: x.T[:4]],
    ids=["trimmed", "shifted", "stepped", "expanded", "transposed"],
)
def test_strides(device, view):
    logits = view(inputs(device, 4, 200, F16)[0])
    check(logits, torch.tensor([3, 9, -100, 9, 0, 9, 2, 9], device=device)[::2])


def test_class_zero_is_ignored_by_default_and_the_gradient_is_left_alone(device):
    logits, labels = inputs(device, 3, 9)
    labels[1], logits[2] = 4, float("nan")
    grad = torch.ones(3, device=device)
    losses, slopes = results(lambda x: SoftmaxCrossEntropyLoss.apply(x, labels), logits, grad)
    assert losses.ne(0).tolist() == slopes.ne(0).any(1).tolist() == [True, True, False]
    assert grad.tolist() == [1, 1, 1]


def test_masked_logits(device):
    logits, labels = inputs(device, 3, 1203)
    logits[0, :-2], logits[2, 2:] = -INF, torch.finfo(F32).min
    check(logits, labels, smoothing=0.0)


@pytest.mark.parametrize("value", [-1e9, 1e6, torch.finfo(F32).min])
def test_a_row_of_huge_logits(device, value):
    logits, labels = inputs(device, 3, 100)
    check(logits + value, labels, smoothing=0.0)


@pytest.mark.parametrize("value", [INF, float("nan")])
def test_overflow_reaches_the_loss_and_the_gradient(device, value):
    logits, labels = inputs(device, 3, 1203, F16)
    logits[0, 500] = logits[2, 1] = value
    losses, slopes = results(lambda x: SoftmaxCrossEntropyLoss.apply(x, labels, 0.0, -100), logits, torch.ones(3))
    assert losses.isfinite().tolist() == slopes.isfinite().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("label", [-1, 9, 2**32 + 1, -(2**62)])
def test_label_out_of_range(device, label, monkeypatch):
    logits, labels = inputs(device, 3, 9)
    labels[2] = label
    with pytest.raises(IndexError, match=f"labels holds {label},"), monkeypatch.context() as patch:
        patch.setattr("apogee._runtime.tensors._HOST", "cpu")
        SoftmaxCrossEntropyLoss.apply(logits.cpu(), labels.cpu(), 0.1, -100)
    monkeypatch.setattr("apogee._runtime.tensors._HOST", None)
    losses, slopes = results(lambda x: SoftmaxCrossEntropyLoss.apply(x, labels, 0.1, -100), logits, torch.ones(3))
    assert losses.isnan().tolist() == slopes.isnan().all(1).tolist() == [False, False, True]


@pytest.mark.parametrize(
    "logits, labels, name",
    [
        (torch.ones(2, 3, 4), torch.ones(2, 3).long(), "logits"),
        (torch.ones(2, 0), torch.ones(2).long(), "logits"),
        (torch.ones(2, 3).long(), torch.ones(2).long(), "logits"),
        (torch.ones(2, 3), torch.ones(2).int(), "labels"),
        (torch.ones(2, 3), torch.ones(3).long(), "labels"),
    ],
)
def test_bad_arguments(logits, labels, name):
    with pytest.raises(RuntimeError, match=name + " must"):
        SoftmaxCrossEntropyLoss.apply(logits, labels)


def test_no_rows(device):
    logits = torch.ones(0, 5, device=device, requires_grad=True)
    SoftmaxCrossEntropyLoss.apply(logits, torch.ones(0, device=device).long()).sum().backward()
    assert logits.grad.shape == (0, 5)


def test_second_derivatives(device):
    logits, labels = inputs(device, 3, 5, F64)
    direction, penalties = torch.randn_like(logits), []
    for function in (
        lambda x: SoftmaxCrossEntropyLoss.apply(x, labels, 0.1, -100),
        lambda x: textbook(x, labels, 0.1),
    ):
        x = logits.clone().requires_grad_()
        (slopes,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        penalties += torch.autograd.grad(slopes, x, direction)
    assert_rounded(penalties[0], exact(penalties[1]))


@pytest.mark.parametrize("half_to_float", [False, True])
def test_extension(device, half_to_float):
    logits, labels = inputs(device, 3, 77, BF16)
    labels[1], grad = 5, torch.full((1,), 2.0, device=device).expand(3)
    losses, log_sums = xentropy_cuda.forward(logits.requires_grad_(), labels, torch.tensor(0.25), half_to_float)
    slopes = xentropy_cuda.backward(grad, logits, log_sums, labels, 0.25)
    assert log_sums.dtype is (F32 if half_to_float else BF16)
    assert not losses.requires_grad and not slopes.requires_grad
    assert_rounded(log_sums, exact(logits).logsumexp(1))
    for got, want in zip((losses, slopes), reference(logits, labels, 0.25, grad)):
        assert_rounded(got, want)
    with pytest.raises(RuntimeError, match="max_log_sum_exp"):
        xentropy_cuda.backward(grad, logits, log_sums[:2], labels, 0.25)


@needs_torch(2, 4)
def test_compiles_whole(device):
    torch._dynamo.reset()
    function = torch.compile(lambda *args: SoftmaxCrossEntropyLoss.apply(*args), fullgraph=True, backend="aot_eager")
    check(*inputs(device, 3, 77), function=function)
    logits, labels = inputs(device, 4, 70)
    labels[1] = 1
    got = results(lambda x: function(x, labels), logits, torch.ones(4))
    for mine, want in zip(got, results(lambda x: SoftmaxCrossEntropyLoss.apply(x, labels), logits, torch.ones(4))):
        assert_rounded(mine, exact(want))


@needs_torch(2, 0)
def test_torch_func(device):
    logits, labels = inputs(device, 3, 9)
    got = torch.func.grad(lambda x: SoftmaxCrossEntropyLoss.apply(x, labels, 0.1, -100).sum())(logits)
    assert_rounded(got, reference(logits, labels, 0.1, torch.ones(3))[1])


def test_offsets_beyond_32_bits_and_no_float32_copy(gpu):
    rows, width = 2**31 // 50257 + 4, 50257
    if torch.cuda.mem_get_info()[0] < 5 * rows * width:
        pytest.skip("needs 11 GB of GPU memory")
    logits = torch.randn(rows, width, device=gpu, dtype=F16)
    labels, grad = torch.randint(width, (rows,), device=gpu), torch.ones(rows, device=gpu)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = results(lambda x: SoftmaxCrossEntropyLoss.apply(x, labels, 0.1, -100), logits, grad)
    assert torch.cuda.max_memory_allocated() - before < 2.1 * rows * width
    for mine, want in zip(got, reference(logits[-3:], labels[-3:], 0.1, grad[-3:])):
        assert_rounded(mine[-3:], want)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@needs_torchscript
def test_trace_follows_new_inputs(device):
    traced = torch.jit.trace(lambda x, y: SoftmaxCrossEntropyLoss.apply(x, y, 0.1, -100), inputs(device, 3, 9))
    with torch.jit.optimized_execution(False):
        check(*inputs(device, 5, 9), function=lambda x, y, *unused: traced(x, y))
