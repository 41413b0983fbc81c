"""The group batch norms and the bottleneck, on one rank and on several, against torch's operators in float64."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from apex.contrib import bottleneck
from apex.contrib.cudnn_gbn import GroupBatchNorm2d
from apex.contrib.groupbn import BatchNorm2d_NHWC
from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same, exact
from support.machine import DEVICES
from support.ranks import SHARED_GPU, rank_device, run_on_ranks


def nhwc(tensor):
    return tensor.permute(0, 2, 3, 1).contiguous()


def filled(module):
    for name, value in module.state_dict().items():
        if value.is_floating_point():
            value.copy_(torch.rand(value.shape) + 0.5 if "var" in name else torch.randn(value.shape) / 2)
    return module


def assert_batch_norm(layer, x, mine=slice(None), sum_over_ranks=lambda grad: None):
    """`layer` gets the rows `mine` of the float64 batch `x`. Two forward passes come before the backward pass."""
    twin = nn.BatchNorm2d(4, layer.eps, layer.momentum, layer.affine, layer.track_running_stats).double()
    twin.load_state_dict(layer.state_dict())
    is_nhwc, like = isinstance(layer, BatchNorm2d_NHWC), dict(device=layer.place, dtype=F64)
    form = nhwc if is_nhwc else torch.clone
    z, grad, whole = torch.randn_like(x).requires_grad_(), torch.randn_like(x), x.clone().requires_grad_()
    inputs = [form(each.detach()[mine]).to(**like).requires_grad_() for each in ([x, z] if is_nhwc else [x])]
    y, wanted = layer(*inputs), twin.train(layer.training)(whole)
    wanted = (wanted + z).relu() if is_nhwc else wanted
    layer(2 * inputs[0].detach()), twin(2 * x)
    y.backward(form(grad[mine]).to(**like))
    wanted.backward(grad)
    for got, want in zip([y, *(each.grad for each in inputs)], [wanted, whole.grad, z.grad]):
        assert_rounded(got, form(exact(want)[mine]), operations=64)
    for got, want in zip(layer.parameters(), twin.parameters()):
        sum_over_ranks(got.grad)
        assert_rounded(got.grad, want.grad, operations=64)
    for got, want in zip(layer.buffers(), twin.buffers()):
        assert_rounded(got.double(), exact(want))
    if layer.training:
        variance, mean = torch.var_mean(2 * x, (0, 2, 3), unbiased=False)
        assert_rounded(layer.minibatch_mean, mean)
        assert_rounded(layer.minibatch_riv if is_nhwc else layer.minibatch_inv_var, (variance + layer.eps).rsqrt())


def placed(layer, place):
    layer.place = place
    return filled(layer).to(place, F64)


@DEVICES
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "build",
    [
        lambda: BatchNorm2d_NHWC(4, fuse_relu=True),
        lambda: GroupBatchNorm2d(4, 1, 0.1, momentum=None),
        lambda: GroupBatchNorm2d(4, 1, affine=False, track_running_stats=False),
    ],
)
def test_a_batch_norm_on_one_rank(place, build, training):
    assert_batch_norm(placed(build(), place).train(training), torch.randn(3, 4, 2, 5, dtype=F64) + 1)


@DEVICES
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("cast", [False, True], ids=["float32 layer", "cast layer"])
def test_16_bit_images_are_rounded_once(place, dtype, cast):
    layer, x = BatchNorm2d_NHWC(8).to(place, dtype if cast else F32), (torch.randn(3, 8, 2, 5) + 2).to(dtype)
    y, twin = layer(nhwc(x).to(place)), nn.BatchNorm2d(8).double()
    assert y.dtype is dtype and y.is_contiguous()
    assert_rounded(y, nhwc(exact(twin(exact(x)))))
    assert_rounded(layer.running_mean, twin.running_mean)


def test_what_the_batch_norms_refuse():
    x = torch.zeros(2, 3, 3, 4)
    for call, error, message in [
        (lambda: BatchNorm2d_NHWC(4)(x, x), AssertionError, "fuse_relu"),
        (lambda: BatchNorm2d_NHWC(3)(x), RuntimeError, "4 channels, and this norm 3"),
        (lambda: BatchNorm2d_NHWC(4)(x[:1, :1, :1]), ValueError, "more than 1 value"),
        (lambda: GroupBatchNorm2d(3, 1)(x[0]), ValueError, "4D"),
        (lambda: GroupBatchNorm2d(3, 2), RuntimeError, "init_process_group"),
    ]:
        with pytest.raises(error, match=message):
            call()


def plain_block(values, x, stride):
    def stage(x, conv, norm, **geometry):
        y = functional.conv2d(x, values[f"{conv}.weight"], **geometry)
        mean, variance, weight, bias = (
            values[f"{norm}.{name}"].view(-1, 1, 1) for name in ("running_mean", "running_var", "weight", "bias")
        )
        return (y - mean) / variance.sqrt() * weight + bias

    y = stage(stage(stage(x, "conv1", "bn1", stride=stride).relu(), "conv2", "bn2", padding=1).relu(), "conv3", "bn3")
    return (
        y + (stage(x, "downsample.0", "downsample.1", stride=stride) if "downsample.0.weight" in values else x)
    ).relu()


def assert_block(block, place, rank=0, size=1):
    """`block` gets its slice of the images' height."""
    form, back = (nhwc, lambda w: w.permute(0, 3, 1, 2)) if block.explicit_nhwc else (torch.clone, torch.clone)
    values = {key: exact(back(value) if value.dim() == 4 else value) for key, value in block.state_dict().items()}
    weights = [values[name].requires_grad_() for name, _ in block.named_parameters()]
    x = torch.randn(2, 4, 4 * size, 3, dtype=F64, requires_grad=True)
    wanted = plain_block(values, x, block.stride)
    grad = torch.randn_like(wanted)
    wanted.backward(grad)

    def mine(tensor):
        return form(tensor.detach().chunk(size, 2)[rank])

    own = mine(x).to(place).requires_grad_()
    y = block(own)
    y.backward(mine(grad).to(place))
    assert_rounded(y, mine(wanted), operations=64)
    assert_rounded(own.grad, mine(x.grad), operations=64)
    for param, weight in zip(block.parameters(), weights):
        if size > 1:
            dist.all_reduce(param.grad)
        assert_rounded(param.grad, form(weight.grad), operations=64)


@DEVICES
@pytest.mark.parametrize("explicit_nhwc", [False, True])
@pytest.mark.parametrize("sizes", [(4, 3, 4), (4, 3, 5, 2)], ids=str)
def test_the_bottleneck(place, sizes, explicit_nhwc):
    assert_block(filled(bottleneck.Bottleneck(*sizes, explicit_nhwc=explicit_nhwc)).to(place, F64), place)


def test_hooks_on_the_bottlenecks_layers_are_called():
    block, seen = filled(bottleneck.Bottleneck(4, 3, 4)).double(), []
    for layer in (block.conv1, block.bn2):
        layer.register_forward_hook(lambda module, *_: seen.append(module))
    assert_block(block, "cpu")
    assert seen == [block.conv1, block.bn2]


def test_the_kept_scales_hold_until_they_are_refilled():
    block, x = filled(bottleneck.Bottleneck(4, 3, 4, use_cudnn=True)).double(), torch.randn(1, 4, 3, 3, dtype=F64)
    refill, before = block.get_scale_bias_callable(), block(x)
    block.bn3.weight *= 2
    assert_same(block(x), before)
    refill()
    assert_block(block, "cpu")


def on_ranks():
    rank, size, place = dist.get_rank(), dist.get_world_size(), rank_device()
    pairs = [dist.new_group([first, first + 1]) for first in range(0, size, 2)]
    batches = torch.randn(size // 2, 5, 4, 2, 3, dtype=F64) + 1
    for layer in (BatchNorm2d_NHWC(4, True, bn_group=2), GroupBatchNorm2d(4, 2)):
        unequal = slice(2, None) if rank % 2 else slice(2)
        layer = copy.deepcopy(placed(layer, place))
        assert_batch_norm(
            layer, batches[rank // 2], unequal, lambda grad: dist.all_reduce(grad, group=pairs[rank // 2])
        )
    assert (layer.group_id, layer.group_rank) == divmod(rank, 2)
    assert_batch_norm(placed(GroupBatchNorm2d(4, 1), place), batches[0] + rank)
    with pytest.raises(AssertionError, match=f"{size}.* 3"):
        BatchNorm2d_NHWC(4, bn_group=3)

    ranks = list(range(size))
    for exchanger, stride, explicit_nhwc in [
        (bottleneck.HaloExchangerSendRecv(ranks, rank), 1, False),
        (bottleneck.HaloExchangerAllGather(ranks, rank, dist.group.WORLD), 2, False),
        (bottleneck.HaloExchangerPeer(ranks, rank, None, True), 2, True),
    ]:
        spatial = (size, rank, None, exchanger, 1, False)
        block = bottleneck.SpatialBottleneck(
            4, 3, 4, stride, explicit_nhwc=explicit_nhwc, spatial_parallel_args=spatial
        )
        assert_block(filled(block).to(place, F64), place, rank, size)
        halo = torch.full((2,), rank + 1.0, dtype=BF16, device=place)
        received = [each[0].item() for each in exchanger.left_right_halo_exchange(-halo, halo)]
        assert received == [rank, -(rank + 2) * (rank < size - 1)]
    with pytest.raises(RuntimeError, match="stride of 2 divides, not 3"):
        block(torch.zeros(1, 3, 4, 4, dtype=F64, device=place))


@pytest.mark.parametrize("group", [4, SHARED_GPU])
def test_on_several_ranks(group):
    run_on_ranks(on_ranks, group)
