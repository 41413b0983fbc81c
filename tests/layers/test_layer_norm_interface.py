"""Apex's ways into the norms: modules, Functions, functional forms, extensions and operators."""

import copy
import inspect
import pickle

import pytest
import torch

import fast_layer_norm
import fused_layer_norm_cuda as extension
from apex import amp
from apex.contrib.layer_norm import layer_norm as contrib
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
from apex.normalization import fused_layer_norm as forms
from apex.transformer import layers
from support.compare import BF16, F16, F32, assert_rounded, assert_same, exact
from support.machine import needs_half_on_this_device, needs_torch
from support.norms import KINDS, assert_norm, filled, reference, results

FORMS = {
    "fused_layer_norm_affine": (forms.FusedLayerNormAffineFunction, FusedLayerNorm, True, F32),
    "mixed_dtype_fused_layer_norm_affine": (forms.FusedLayerNormAffineMixedDtypesFunction, FusedLayerNorm, True, F16),
    "fused_layer_norm": (forms.FusedLayerNormFunction, FusedLayerNorm, False, F32),
    "fused_rms_norm_affine": (forms.FusedRMSNormAffineFunction, FusedRMSNorm, True, F32),
    "mixed_dtype_fused_rms_norm_affine": (forms.FusedRMSNormAffineMixedDtypesFunction, FusedRMSNorm, True, F16),
    "fused_rms_norm": (forms.FusedRMSNormFunction, FusedRMSNorm, False, F32),
}


@pytest.mark.parametrize("name", FORMS)
def test_functions_and_functional_forms(device, name):
    function, kind, affine, dtype = FORMS[name]
    layer, x = filled(kind(8, 1e-6, affine), device, F16), torch.randn(3, 8, device=device) / 100
    subclass, arguments = type("Subclass", (function,), {}), (*layer.parameters(), [8])
    for call in (
        lambda x: getattr(forms, name)(x, *arguments),
        lambda x: function.apply(x, *arguments, 1e-6),
        lambda x: subclass.apply(x, *arguments, 1e-6),
        lambda x: subclass.apply(x, *arguments, 1e-6, False),
    ):
        assert assert_norm(layer, x, function=call).dtype is dtype
    names = ["ctx", "input", *dict(layer.named_parameters()), "normalized_shape", "eps", "memory_efficient"]
    assert inspect.getfullargspec(function.forward).args == names


def test_a_subclass_gets_its_backward_called_and_no_wrong_second_derivative():
    class Doubled(forms.FusedRMSNormFunction):
        @staticmethod
        def backward(ctx, dy):
            return forms.FusedRMSNormFunction.backward(ctx, 2 * dy)

    layer, x = FusedRMSNorm(8, elementwise_affine=False), torch.randn(3, 8, requires_grad=True)
    dy = torch.randn(3, 8)
    assert_rounded(
        results(layer, x, dy, lambda x: Doubled.apply(x, [8], 1e-5, True))[1], 2 * reference(layer, x, dy)[1]
    )
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(Doubled.apply(x, [8], 1e-5, True), x, dy, create_graph=True)


def test_what_timm_passes():
    x = torch.randn(3, 8)
    assert_same(forms.fused_layer_norm_affine(x, None, None, (8,)), torch.layer_norm(x, [8], eps=1e-6))
    with torch.autocast("cpu", dtype=BF16):
        assert (forms.fused_rms_norm(x, (8,)).dtype, FusedLayerNorm(8)(x).dtype) == (BF16, F32)


@pytest.mark.parametrize("dtypes", [(F16, None, F32), (F16, F32, F32), (F32, BF16, BF16)])
def test_manual_rms_norm(dtypes):
    x, weight = torch.randn(3, 8).to(dtypes[0]), dtypes[1] and torch.ones(8, dtype=dtypes[1])
    y = forms.manual_rms_norm(x, (8,), weight, 1e-5)
    assert y.dtype is dtypes[2]
    assert_rounded(y, reference(FusedRMSNorm(8), x, x)[0])


@KINDS
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize("way", ["extension", pytest.param("operators", marks=needs_torch(2, 4))])
def test_explicit_passes(device, kind, affine, lean, way):
    layer, (x, dy) = filled(kind((2, 4), 1e-5, affine), device), torch.randn(2, 3, 2, 4, device=device)
    rms, suffix, parameters = kind is FusedRMSNorm, "_affine" * affine, list(layer.parameters())
    if way == "extension":
        forward, backward = (getattr(extension, "rms_" * rms + name + suffix) for name in ("forward", "backward"))
        y, *statistics = forward(x, [2, 4], *parameters, torch.tensor(1e-5))
        assert not y.requires_grad
    else:
        stem = f"fused_{'rms' if rms else 'layer'}_norm{suffix}"
        forward, backward = getattr(forms, stem + "_fwd"), getattr(torch.ops.apex, stem + "_bwd")
        assert_norm(layer, x, function=lambda x: forward(x, *parameters, [2, 4], 1e-5, lean)[0])
        y, *statistics = forward(x, *parameters, [2, 4], 1e-5)
    rows = exact(x).flatten(1)
    spread = rows.square().mean(1) if rms else rows.var(1, unbiased=False)
    for got, want in zip(statistics[::-1], [(spread + 1e-5).rsqrt(), rows.mean(1)]):
        assert_rounded(got, want)
    gradients = backward(dy, *statistics, y if lean else x, [2, 4], *parameters, 1e-5, lean)
    got, wanted = [y, *(gradients if affine else [gradients])], reference(layer, x, dy)
    assert len(got) == len(wanted)
    for mine, want in zip(got, wanted):
        assert_rounded(mine, want)


@pytest.mark.parametrize("lean", [False, True])
def test_the_fast_extension(device, lean):
    layer, (x, dy) = filled(contrib.FastLayerNorm(12), device), torch.randn(2, 3, 12, device=device)
    z, mu, rsigma = fast_layer_norm.ln_fwd(x, layer.weight, layer.bias, 1e-5)
    saved = (z, None, rsigma, layer.weight, layer.bias) if lean else (x, mu, rsigma, layer.weight, None)
    *gradients, weight_parts, bias_parts = fast_layer_norm.ln_bwd(dy, *saved, lean)
    wanted = reference(layer, x, dy)
    for got, want in zip([z, *gradients, weight_parts.sum(0), bias_parts.sum(0)], wanted + wanted[2:]):
        assert_rounded(got, want)


def test_fast_layer_norm_spans_whole_trailing_dimensions(device):
    layer, x = filled(contrib.FastLayerNorm(12), device), torch.randn(2, 12, device=device)
    subclass = type("Subclass", (contrib.FastLayerNormFN,), {})
    for call in (contrib._fast_layer_norm, contrib.FastLayerNormFN.apply, subclass.apply):
        assert_norm(layer, x, function=lambda x, f=call: f(x.view(2, 3, 4), *layer.parameters(), 1e-5).flatten(1))
    with pytest.raises(RuntimeError, match=r"\[3, 8\].* 12"):
        layer(x.view(3, 8))


@KINDS
def test_bad_input(device, kind):
    layer = kind(8).to(device)
    with pytest.raises(RuntimeError, match=r"(?s)(?=.*\[2, 4\])(?=.*\[8\])"):
        layer(torch.ones(2, 4, device=device))
    with pytest.raises(RuntimeError, match="int64"):
        layer(torch.ones(2, 8, device=device).long())
    with pytest.raises(RuntimeError, match="at least"):
        kind([]).to(device)(torch.ones(2, device=device))
    layer.weight = torch.nn.Parameter(torch.ones(1, device=device))
    with pytest.raises(RuntimeError, match=r"(?s)(?=.*\[1\])(?=.*\[8\])"):
        layer(torch.ones(2, 8, device=device))


def test_bad_input_to_the_extensions():
    x, row, column = torch.ones(3, 8), torch.ones(8), torch.ones(3)
    for message, call in {
        "gradient must have shape": lambda: extension.backward(x[:2], column, column, x, [8], 1e-5),
        "invvar of shape": lambda: extension.rms_backward(x, row, x, [8], 1e-5),
        "mean of shape": lambda: extension.backward(x, None, column, x, [8], 1e-5),
        "rows, 8": lambda: fast_layer_norm.ln_fwd(x[None], row, row, 1e-5),
        "negative": lambda: fast_layer_norm.ln_fwd(x, row, row, -1.0),
        "float16": lambda: fast_layer_norm.ln_fwd(x, row, row.half(), 1e-5),
        "beta is needed": lambda: fast_layer_norm.ln_bwd(x, x, None, column, row, None, True),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()


@KINDS
def test_modules(kind):
    layer = kind(8, dtype=BF16)
    assert kind.__bases__ == (torch.nn.Module,)
    assert layer.extra_repr() == "torch.Size([8]), eps=1e-05, elementwise_affine=True"
    state = {"weight": torch.ones(8, dtype=BF16), "bias": torch.zeros(8, dtype=BF16)}
    if kind is FusedRMSNorm:
        layer.variance_epsilon = 0.5
        assert layer.eps == layer.variance_epsilon == 0.5 and not hasattr(layer, "bias")
        del state["bias"]
    assert_same(dict(layer.state_dict()), state)
    del layer.memory_efficient  # as in an old pickle
    saved = pickle.dumps(layer, 2).replace(b"apogee.nn._norms", b"apex.normalization.fused_layer_norm")
    x = torch.randn(2, 8)
    assert_same([pickle.loads(saved)(x), copy.deepcopy(layer)(x)], [layer(x)] * 2)


@pytest.mark.parametrize("kind", [MixedFusedLayerNorm, MixedFusedRMSNorm])
def test_the_keywords_of_mixed_modules(kind):
    assert kind(8, sequence_parallel_enabled=True, dtype=F16).weight.dtype is F16
    with pytest.warns(UserWarning, match="elementwise_affine"), pytest.raises(RuntimeError, match="cannot be false"):
        kind(8, elementwise_affine=False)


@pytest.mark.parametrize("kind", [layers.FusedLayerNorm, layers.MixedFusedLayerNorm, layers.FastLayerNorm])
def test_sequence_parallel_tags(kind):
    layer = kind(8, sequence_parallel_enabled=True)
    assert all(each.sequence_parallel_enabled for each in (layer, layer.weight, layer.bias))
    assert not getattr(kind(8).weight, "sequence_parallel_enabled", False)


@KINDS
@needs_half_on_this_device
@pytest.mark.parametrize("dtype", [F16, F32])
def test_the_casts_of_o1_change_nothing(device, kind, dtype):
    layer, (x, dy) = filled(kind(8), device, dtype), torch.randn(2, 3, 8).to(device, dtype)
    before = results(layer, x, dy)
    amp.initialize(torch.nn.Linear(1, 1).to(device), opt_level="O1", verbosity=0)
    assert_same(results(layer, x, dy), before)
