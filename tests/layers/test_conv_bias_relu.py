import pytest
import torch
from torch.nn.functional import conv2d

from apex.contrib.conv_bias_relu import conv_bias_relu as module
from support.compare import BF16, F16, F32, F64, FLOATS, assert_rounded, exact, name_of
from support.machine import needs_torch

# name: (the operands after the input and the weight, the result from the convolution and those)
FORMS = {
    "ConvBias": (["bias"], lambda y, bias: y + bias),
    "ConvBiasReLU": (["bias"], lambda y, bias: (y + bias).relu()),
    "ConvBiasMaskReLU": (["bias", "mask"], lambda y, bias, mask: ((y + bias) * mask).relu()),
    "ConvFrozenScaleBiasReLU": (["scale", "bias"], lambda y, scale, bias: (y * scale.detach() + bias.detach()).relu()),
}
every_form = pytest.mark.parametrize("name", FORMS)
PADDING, STRIDE = 1, 2


def operands(name, device, dtype):
    def draw(*shape):
        # Small integers keep the result exact, and the half keeps it off ReLU's kink.
        return (torch.randint(-2, 3, shape) + (0.5 if shape[0] == 1 else 0.0)).to(device, dtype).requires_grad_()

    others = dict(bias=draw(1, 4, 1, 1), scale=(2 * draw(1, 4, 1, 1)).detach().requires_grad_())
    others["mask"] = torch.randint(-1, 3, (2, 4, 3, 3), dtype=torch.int8, device=device)
    return [draw(2, 3, 6, 5), draw(4, 3, 3, 3), *(others[key] for key in FORMS[name][0])]


def derivatives(y, args, order):
    leaves = [arg for arg in args if arg.requires_grad]
    if order == 1:
        return torch.autograd.grad(y, leaves, torch.ones_like(y), allow_unused=True)
    first = torch.autograd.grad(y.square().sum(), leaves[:2], create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves, allow_unused=True)


def check(name, function, args, dtype, order=1):
    y = function(*args, PADDING, STRIDE)
    assert y.dtype is dtype and y.is_contiguous(memory_format=torch.channels_last)
    copies = [exact(arg).requires_grad_(arg.requires_grad) for arg in args]
    want = FORMS[name][1](conv2d(*copies[:2], padding=PADDING, stride=STRIDE), *copies[2:])
    for mine, theirs in zip([y, *derivatives(y, args, order)], [want.detach(), *derivatives(want, copies, order)]):
        assert (mine is None) == (theirs is None)
        if mine is not None:
            assert_rounded(mine, theirs)


@every_form
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_values_and_derivatives(name, dtype, device):
    for function in (getattr(module, name), getattr(module, name + "_").apply):
        for order in (1, 2) if dtype is F64 else (1,):
            check(name, function, operands(name, device, dtype), dtype, order)


@every_form
def test_follows_autocast(name, device):
    dtype = F16 if device.type == "cuda" else BF16
    for function in (getattr(module, name), getattr(module, name + "_").apply):
        check(name, torch.autocast(device.type, dtype=dtype)(function), operands(name, device, F32), dtype)


@needs_torch(2, 4)
@every_form
def test_compiles_in_one_graph(name):
    function = torch.compile(getattr(module, name), fullgraph=True, backend="aot_eager")
    check(name, function, operands(name, "cpu", F32), F32)


@pytest.mark.parametrize("place, message", list(enumerate(["input", "weight", "bias", "mask"])))
def test_names_the_misshapen_argument(place, message):
    args = operands("ConvBiasMaskReLU", "cpu", F32)
    args[place] = args[place][0]
    with pytest.raises(RuntimeError, match=f"The {message} "):
        module.ConvBiasMaskReLU(*args, PADDING, STRIDE)
