import pytest
import torch
from torch import fx, nn

import instance_norm_nvfuser_cuda as extension
from apex.normalization import InstanceNorm3dNVFuser
from apex.normalization.instance_norm import InstanceNormNVFuserFunction
from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same, exact
from support.machine import DEVICES, needs_torchscript

FULL = dict(affine=True, track_running_stats=True)


def pair(**options):
    ours, theirs = InstanceNorm3dNVFuser(3, **options), nn.InstanceNorm3d(3, **options)
    for value in theirs.state_dict().values():
        value.copy_(torch.rand(value.shape) + 0.5)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@DEVICES
@pytest.mark.parametrize("options", [{}, FULL], ids=["bare", "full"])
def test_it_gives_torchs_bits(place, options):
    x, results = torch.randn(2, 3, 2, 3, 4, device=place, requires_grad=True), []
    for layer in pair(**options):
        y = layer.to(place)(x)
        grads = torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])
        results.append([y, grads, layer.eval()(x), dict(layer.state_dict())])
    assert_same(*results)


@DEVICES
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_the_dtype_and_the_layout_stay(place, dtype):
    ours, theirs = pair(**FULL)
    x = (torch.randn(2, 3, 2, 3, 4) + 3).to(place, dtype).contiguous(memory_format=torch.channels_last_3d)
    y = ours.to(place)(x)
    assert (y.dtype, y.stride()) == (dtype, x.stride())
    assert_rounded(y, exact(theirs.double()(exact(x))))
    assert_rounded(ours.running_var, theirs.running_var)


@needs_torchscript
def test_it_keeps_what_torchs_layer_can_do():
    (ours, theirs), x = pair(affine=True), torch.randn(2, 3, 2, 3, 4)
    for layer in (torch.jit.script(ours), torch.jit.trace(ours, x), fx.symbolic_trace(ours)):
        assert_same(layer(x), theirs(x))
    assert_same(ours(x[0]), theirs(x[:1])[0])
    assert isinstance(ours, nn.InstanceNorm3d)
    with pytest.raises(ValueError, match=r"expected 5D input \(got 3D input\)"):
        ours(x[0, 0])


@DEVICES
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("options, training", [({}, True), (FULL, True), (FULL, False)])
def test_the_extension_and_the_function(place, last, options, training):
    ours, theirs = (layer.double().train(training) for layer in pair(**options))
    x, grad, absent = torch.randn(2, 3, 2, 3, 4, dtype=F64), torch.randn(2, 3, 2, 3, 4, dtype=F64), torch.empty(())
    y = theirs(x.requires_grad_())
    wanted = torch.autograd.grad(y, [x, *theirs.parameters()], grad)
    kept = [ours.to(place).weight, ours.bias, ours.running_mean, ours.running_var] if options else [absent] * 4

    def given(tensor):
        return (tensor.movedim(1, -1) if last else tensor).detach().contiguous().to(place)

    output, mean, invstd = extension.forward(given(x), *kept, training, 0.1, 1e-5, last)
    grads = extension.backward(given(x), given(grad), kept[0], *kept[2:], mean, invstd, training, 1e-5, last)
    for got, want in zip([output, *grads], [given(y), given(wanted[0]), *wanted[1:]]):
        assert_rounded(got, exact(want))
    for got, want in zip(ours.buffers(), theirs.buffers()):
        assert_rounded(got.double(), exact(want))
    assert_rounded(InstanceNormNVFuserFunction.apply(x.to(place), *kept, training, 0.1, 1e-5), exact(y))
