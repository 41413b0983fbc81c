"""GroupNorm's values and gradients, against float64."""

import itertools

import pytest
import torch

from apex.contrib.group_norm import GroupNorm
from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same, exact, name_of


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def make(shape, groups, device, dtype=F32, parameter_dtype=None, act="silu", affine=True):
    layer = GroupNorm(groups, shape[1], affine=affine, act=act)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    x, grad = (channels_last(t.to(device, dtype)) for t in (torch.randn(shape) * 0.5 - 2.3, torch.randn(shape)))
    return layer.to(device, parameter_dtype or dtype), x, grad


def formula(layer, x, weight=None, bias=None):
    rows = x.reshape(len(x), layer.num_groups, -1)
    centred = rows - rows.mean(2, keepdim=True)
    y = (centred / (centred.pow(2).mean(2, keepdim=True) + layer.eps).sqrt()).reshape(len(x), x.shape[1], -1)
    y = y if weight is None else y * weight[:, None]
    y = y if bias is None else y + bias[:, None]
    return (y / (1 + (-y).exp()) if layer.act else y).reshape(x.shape)


def results(layer, x, grad):
    x = x.detach().requires_grad_()
    y = layer(x)
    return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], grad)]


def expected(layer, x, grad):
    inputs = [exact(t).requires_grad_() for t in (x, *layer.parameters())]
    y = formula(layer, *inputs)
    return [y.detach(), *torch.autograd.grad(y, inputs, exact(grad))]


def check(layer, x, grad, run=None):
    given = [x.clone(), grad.clone()]
    got = results(layer if run is None else run, x, grad)
    assert [t.dtype for t in got] == [t.dtype for t in (x, x, *layer.parameters())]
    for mine, want in zip(got, expected(layer, x, grad)):
        assert_rounded(mine, want, operations=32)
    assert_same([x, grad], given)
    return got


@pytest.mark.parametrize(
    ("shape", "groups", "act"),
    [
        ((2, 320, 3, 5), 32, "silu"),
        ((2, 72, 23, 25), 3, "Swish"),  # several bands, the last one short
        ((3, 15, 7), 5, None),
        ((2, 6, 2, 3, 4), 6, ""),
        ((1, 1030, 2, 2), 1, "silu"),  # a group that takes a launch of its own to fold
    ],
)
def test_channels_last_input_of_any_size(device, shape, groups, act):
    y, x_grad = check(*make(shape, groups, device, act=act))[:2]
    assert y.movedim(1, -1).is_contiguous() and x_grad.movedim(1, -1).is_contiguous()


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (F16, F32), (F32, BF16), (F64, F64), (F16, F64)], ids=name_of)
def test_any_pair_of_dtypes(device, dtypes):
    check(*make((2, 24, 5, 7), 4, device, *dtypes))


@pytest.mark.parametrize("absent", [["weight", "bias"], ["weight"], ["bias"]], ids="-".join)
def test_absent_parameters(device, absent):
    layer, x, grad = make((2, 24, 5, 7), 4, device)
    for name in absent:
        setattr(layer, name, None)
    parameters = {name: exact(value).requires_grad_() for name, value in layer.named_parameters()}
    wide = exact(x).requires_grad_()
    y = formula(layer, wide, **parameters)
    wanted = [y.detach(), *torch.autograd.grad(y, [wide, *parameters.values()], exact(grad))]
    for mine, want in zip(results(layer, x, grad), wanted):
        assert_rounded(mine, want, operations=32)


@pytest.mark.parametrize("shape", [(3, 24), (2, 24, 1, 1), (2, 24, 5, 6)])
@pytest.mark.parametrize("affine", [True, False])
def test_other_layouts(device, shape, affine):
    layer, x, grad = make(shape, 2, device, BF16, F32, affine=affine)
    assert check(layer, x.contiguous(), grad)[0].is_contiguous()
    check(layer, x[::2], grad[::2])
    if len(shape) == 4:
        check(layer, x.transpose(2, 3), grad.transpose(2, 3))


@pytest.mark.parametrize("shape", [(1, 4, 4100), (1, 1030, 4)], ids=str)
def test_contiguous_input_with_long_rows_or_wide_groups(device, shape):
    layer, x, grad = make(shape, 1, device)
    check(layer, x.contiguous(), grad)


@pytest.mark.parametrize("dtypes", [(BF16, F32), (F32, F32), (F64, F64)], ids=name_of)
def test_every_way_of_launching(gpu, dtypes):
    sizes = itertools.product([(3, 3), (8, 1), (24, 2), (66, 66), (136, 8), (2056, 2)], [1, 5, 264, 1032, 4100])
    for (channels, groups), positions in sizes:
        layer, x, grad = make((2, channels, positions), groups if positions > 5 else 1, gpu, *dtypes)
        check(layer, x, grad)
        check(layer, x.contiguous(), grad)


def test_gradients_of_any_layout_and_views_at_odd_addresses(device):
    layer, x, grad = make((2, 24, 5, 7), 4, device)
    check(layer, x, grad.contiguous())
    check(layer, x, grad[:1, :, :1, :1].expand_as(x))
    shifted = x.new_empty(x.numel() + 1)[1:].view(2, 5, 7, 24).movedim(-1, 1).copy_(x)
    layer.weight.data = torch.randn(48, device=device)[::2]
    check(layer, shifted, grad)


@pytest.mark.parametrize("shape", [(0, 8, 3, 3), (2, 8, 0, 3)])
def test_empty_input(device, shape):
    y, x_grad, *parameter_grads = results(*make(shape, 2, device))
    assert y.shape == x_grad.shape == shape
    assert_same(parameter_grads, [torch.zeros(8)] * 2)


def test_a_large_mean_with_a_small_variance(device):
    layer, x, grad = make((2, 16, 47, 47), 2, device, act=None, affine=False)
    x = x / 5 + 1000
    # float32 holds the mean to 3e-5, which is 3e-4 of the deviation. E[x^2] - E[x]^2 would keep no digit.
    for mine, want in zip(results(layer, x, grad), expected(layer, x, grad)):
        assert (exact(mine) - want).abs().max() < 1e-3 * want.abs().max()


def test_an_outlier_in_the_first_position(device):
    layer, x, grad = make((1, 16, 47, 47), 2, device)
    x[:, :, 0, 0] = 1e4
    check(layer, x, grad)


def test_a_constant_input_gives_the_bias(device):
    layer, x, _ = make((2, 8, 3, 3), 2, device, act=None)
    assert_rounded(layer(x * 0), exact(layer.bias).view(8, 1, 1).expand(x.shape))


def test_a_nan_stays_in_its_group(device):
    layer, x, _ = make((2, 8, 3, 3), 2, device)
    x[1, 5, 2, 2] = float("nan")
    want = torch.zeros(x.shape, dtype=torch.bool)
    want[1, 4:] = True
    assert_same(layer(x).isnan(), want)


def test_second_derivatives(device):
    layer, x, grad = make((2, 6, 3, 2), 2, device, F64)

    def penalty_grads(function, inputs):
        first = torch.autograd.grad(function(*inputs), inputs, grad.to(inputs[0].device), create_graph=True)
        return torch.autograd.grad(sum(g.pow(2).sum() for g in first), inputs)

    inputs = [x.requires_grad_(), *layer.parameters()]
    wanted = penalty_grads(lambda *args: formula(layer, *args), [exact(t).requires_grad_() for t in inputs])
    for mine, want in zip(penalty_grads(lambda x, *_: layer(x), inputs), wanted):
        assert_rounded(mine, want, operations=256)


def test_only_the_weights_gradient_is_asked_for(device):
    layer, x, grad = make((2, 8, 3, 3), 2, device)
    (found,) = torch.autograd.grad(layer(x.requires_grad_()), layer.weight, grad)
    assert_rounded(found, expected(layer, x, grad)[2], operations=32)


def test_the_result_may_be_changed_in_place(device):
    layer, x, grad = make((2, 8, 3, 3), 2, device)
    x.requires_grad_()
    layer(x).mul_(2).backward(grad)
    assert_rounded(x.grad, expected(layer, x, 2 * grad)[1], operations=32)


@pytest.mark.parametrize(("shape", "dtype"), [((4, 320, 64, 64), BF16), ((8, 128, 256, 256), F32)], ids=name_of)
def test_long_sums_are_accurate_and_repeat(gpu, shape, dtype):
    layer, x, grad = make(shape, 32, gpu, dtype)
    got = results(layer, x, grad)
    inputs = [t.detach().double().requires_grad_() for t in (x, *layer.parameters())]
    y = formula(layer, *inputs)
    for mine, want in zip(got, [y.detach(), *torch.autograd.grad(y, inputs, grad.double())]):
        allowed = torch.finfo(dtype).eps / 2 * want.abs() + 32 * torch.finfo(F32).eps * want.abs().max()
        assert bool(((mine - want).abs() <= allowed).all())
    assert all(map(torch.equal, got, results(layer, x, grad)))


def test_cuda_graphs(gpu):
    layer, x, grad = make((2, 320, 9, 9), 32, gpu, BF16)
    results(layer, x, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = results(layer, x, grad)
    x.normal_()
    graph.replay()
    assert_same(captured, results(layer, x, grad))


def test_more_than_two_to_the_31_elements(gpu):
    if torch.cuda.mem_get_info(gpu)[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    layer, x, grad = make((1, 128, 3, 1200), 32, gpu, BF16, F32)
    copies = 5376  # Repeating the rows keeps the statistics, and multiplies the parameters' gradients.
    large = [t.movedim(1, -1).repeat(1, copies, 1, 1).movedim(-1, 1) for t in (x, grad)]
    got, wanted = results(layer, *large), expected(layer, x, grad)
    for mine, want in zip(got[:2], wanted[:2]):
        assert_rounded(mine[:, :, :3], want, operations=32)
        assert_rounded(mine[:, :, -3:], want, operations=32)
    for mine, want in zip(got[2:], wanted[2:]):
        assert_rounded(mine, want * copies, operations=32)
