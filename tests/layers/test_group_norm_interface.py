"""GroupNorm under Apex's names, and with the rest of torch."""

import copy
import io
import pickle

import pytest
import torch
from test_group_norm import check, expected, formula, make, results

import group_norm_cuda
import group_norm_v2_cuda
from apex import amp
from apex.contrib.group_norm import GroupNorm, group_norm
from apogee import nn
from support.compare import BF16, assert_rounded, assert_same, exact
from support.machine import HAS_TORCHSCRIPT, needs_torch, needs_torchscript

SHAPE = (2, 24, 3, 5)


def assert_all_rounded(got, wanted):
    assert len(got) == len(wanted)
    for mine, want in zip(got, wanted):
        assert_rounded(mine, want, operations=32)


def test_a_new_module():
    layer = GroupNorm(16, 320, act="SiLU", dtype=BF16)
    assert repr(layer) == "GroupNorm(16, 320, eps=1e-05, affine=True, act=silu)"
    assert_same(dict(layer.state_dict()), dict(weight=torch.ones(320, dtype=BF16), bias=torch.zeros(320, dtype=BF16)))
    bare = GroupNorm(2, 4, affine=False)
    assert (bare.extra_repr(), bare.weight, bare.bias) == ("2, 4, eps=1e-05, affine=False", None, None)
    x = torch.zeros(1, 320, 8, 8)
    assert layer._check_legality(x.contiguous(memory_format=torch.channels_last))
    assert not layer._check_legality(x) and not layer._check_v2_legality(x)


def test_the_function_and_torchs_options(device):
    layer, x, _ = make(SHAPE, 4, device)
    lean = nn.GroupNorm(4, 24, eps=None, bias=False, device=device)
    assert list(lean.state_dict()) == ["weight"] and lean.extra_repr().endswith("affine=True, bias=False")
    want = torch.group_norm(exact(x / 1e4).contiguous(), 4, eps=2.0**-23)
    for module in (lean, torch.jit.script(lean)) if HAS_TORCHSCRIPT else (lean,):
        assert_rounded(module(x / 1e4), want, operations=32)
    assert_same(nn.functional.group_norm(x, 4, layer.weight, layer.bias, activation="silu"), layer(x))


def test_autocast_leaves_a_large_float32_input_alone(device):
    layer, x, grad = make(SHAPE, 4, device)
    with torch.autocast(device.type, dtype=torch.float16 if device.type == "cuda" else BF16):
        check(layer, x * 1e5, grad)


def test_bad_input(device):
    with pytest.raises(ValueError, match="divisible"):
        GroupNorm(5, 24)
    with pytest.raises(ValueError, match="relu"):
        GroupNorm(4, 24, act="relu")
    layer, x, grad = make(SHAPE, 4, device)
    with pytest.raises(RuntimeError, match=r"channels, must have shape \[12\], not \[24\]"):
        layer(x[:, :12])
    with pytest.raises(RuntimeError, match="int64"):
        layer(x.long())
    with pytest.raises(RuntimeError, match="meta"):
        layer(x.to("meta"))
    weight, bias = layer.parameters()
    for args in [(5, weight, bias, 1e-5), (4, weight[:4], bias, 1e-5), (4, weight, bias, 1e-5, "relu")]:
        with pytest.raises(AssertionError):
            group_norm.cuda_group_norm_nhwc_one_pass(x, *args)
    with pytest.raises(RuntimeError, match="16 float32"):
        group_norm_cuda.backward(grad, x.new_zeros(8), x, 4, weight, bias, 1e-5, 1, True)
    with pytest.raises(RuntimeError, match="gradient must have shape"):
        group_norm_cuda.backward(grad[:1], x.new_zeros(16), x, 4, weight, bias, 1e-5, 1, True)


def test_apexs_differentiable_functions(device):
    layer, x, grad = make(SHAPE, 4, device)
    inputs = [x.requires_grad_(), *layer.parameters()]
    for function in [
        group_norm.cuda_group_norm_nhwc_two_pass,
        group_norm.torch_group_norm,
        group_norm.GroupNormOnePass.apply,
        lambda *args: group_norm.GroupNormNHWC.apply(*args, group_norm_cuda.TwoPass),
        lambda *args: group_norm.group_norm_nhwc_fprop(*args)[0],
    ]:
        y = function(x, 4, layer.weight, layer.bias, layer.eps, "swish")
        assert_all_rounded([y, *torch.autograd.grad(y, inputs, grad)], expected(layer, x, grad))


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_the_extensions(device, layout):
    layer, x, grad = make(SHAPE, 4, device)
    x, (weight, bias), wanted = x.contiguous(memory_format=layout), layer.parameters(), expected(layer, x, grad)
    y, sums = group_norm_cuda.forward(x, 4, weight, bias, 1e-5, 2, True)
    first = [y, *group_norm_cuda.backward(grad, sums, x, 4, weight, bias, 1e-5, 2, True)]
    sums = torch.empty_like(sums)
    y = group_norm_v2_cuda.gn(x, weight, bias, 1e-5, True, 4, mean_var_out=sums)
    second = [y, *group_norm_v2_cuda.gn_bwd(grad, x, weight, bias, sums, 1e-5, True, 4)]
    assert_all_rounded(first + second, wanted * 2)
    assert not any(t.requires_grad for t in first + second)


@needs_torch(2, 4)
def test_apexs_registered_ops(device):
    layer, x, grad = make(SHAPE, 4, device)
    args, wanted = (x.requires_grad_(), 4, *layer.parameters(), 1e-5, "silu"), expected(layer, x, grad)
    y, sums = torch.ops.apex.group_norm_nhwc_fprop(*args)
    assert_all_rounded([y, *torch.ops.apex.group_norm_nhwc_bprop(grad, sums, *args)], wanted)
    assert_all_rounded(torch.autograd.grad(y, [x, *layer.parameters()], grad), wanted[1:])
    traced = torch.compile(lambda: torch.ops.apex.group_norm_nhwc_fprop(*args)[0], fullgraph=True, backend="aot_eager")
    assert_all_rounded(torch.autograd.grad(traced(), [x, *layer.parameters()], grad), wanted[1:])


def test_copies_and_pickles(device):
    layer, x, grad = make(SHAPE, 4, device)
    layer.__dict__["sm"] = 80  # which Apex stores
    data = pickle.dumps(layer, protocol=2)
    released = data.replace(b"apex.contrib.group_norm.group_norm", b"apogee.nn.group_norm")
    assert b"apogee" not in data and released != data
    for twin in (pickle.loads(data), pickle.loads(released), copy.deepcopy(layer)):
        assert_same(results(twin, x, grad), results(layer, x, grad))


@needs_torch(2, 4)
@pytest.mark.parametrize("affine", [True, False])
def test_compile(device, affine):
    torch._dynamo.reset()
    layer, x, grad = make(SHAPE, 4, device, affine=affine)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    check(layer, x, grad, compiled)
    check(layer, x.contiguous(), grad, compiled)
    check(layer, *make((3, 24, 4, 7), 4, device)[1:], compiled)  # with dynamic sizes


def test_inductor(gpu):
    torch._dynamo.reset()
    layer, x, grad = make(SHAPE, 4, gpu, BF16)
    assert_same(results(torch.compile(layer, fullgraph=True), x, grad), results(layer, x, grad))


@needs_torch(2, 4)
def test_export(device):
    layer, x, _ = make(SHAPE, 4, device)
    program = torch.export.export(layer, (x,))
    assert "apogee::" not in str([getattr(node.target, "_schema", "") for node in program.graph.nodes])
    assert_rounded(program.module()(x * x), expected(layer, x * x, x)[0], operations=32)


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("traced", [True, False], ids=["trace", "script"])
@needs_torchscript
def test_torchscript(device, traced, affine):
    layer, x, _ = make(SHAPE, 4, device, affine=affine)
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(layer, x) if traced else torch.jit.script(layer), file)
    file.seek(0)
    _, x, grad = make((3, 24, 4, 7), 4, device)
    check(layer, x, grad, torch.jit.load(file))


@needs_torch(2, 0)
def test_torch_func(device):
    layer, x, grad = make(SHAPE, 4, device)
    y, x_grad = expected(layer, x, grad)[:2]
    assert_rounded(torch.func.grad(lambda x: (layer(x) * grad).sum())(x), x_grad, operations=32)
    assert_rounded(torch.func.vmap(layer)(x[:, None])[:, 0], y, operations=32)
    parameters = [exact(parameter) for parameter in layer.parameters()]
    want = torch.func.jvp(lambda x: formula(layer, x, *parameters), (exact(x),), (exact(grad),))[1]
    assert_rounded(torch.func.jvp(layer, (x,), (grad,))[1], want, operations=32)


@needs_torch(2, 0)
def test_meta_tensors():
    layer, x, _ = make(SHAPE, 4, "cpu")
    y = layer.to("meta")(x.to("meta"))
    assert (y.shape, y.device.type) == (SHAPE, "meta")


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_neither_amp_nor_autocast_changes_the_result(device, layout):
    layer, x, grad = make(SHAPE, 4, device, BF16, torch.float32)
    x = x.contiguous(memory_format=layout)
    want = results(layer, x, grad)
    with torch.autocast(device.type, dtype=BF16):
        assert_same(results(layer, x, grad), want)
    amp.initialize(torch.nn.Linear(1, 1).to(device), opt_level="O1", verbosity=0)
    assert_same(results(layer, x, grad), want)


def test_symbolic_trace(device):
    layer, x, grad = make(SHAPE, 4, device)
    check(layer, x, grad, torch.fx.symbolic_trace(layer))


@needs_torch(2, 4)
def test_the_registered_op_keeps_torchs_rules(device):
    layer, x, _ = make(SHAPE, 4, device)
    torch.library.opcheck(torch.ops.apogee.group_norm, (x.requires_grad_(), layer.weight, None, 4, 1e-5, True))
