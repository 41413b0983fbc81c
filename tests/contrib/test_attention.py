"""multihead_attn, fmha and OpenFold's attention, against the definition in float64."""

import importlib
import itertools
import math
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import fmhalib
from apex.contrib import multihead_attn, openfold_triton
from apex.contrib.fmha import FMHAFun, _packed
from apex.contrib.fmha.fmha import FMHA
from apex.contrib.multihead_attn import EncdecMultiheadAttn, SelfMultiheadAttn
from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same, exact
from support.machine import DEVICES

WIDTH, HEADS = 16, 2
DTYPES = pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)


def assert_alike(ours, reference, tensors):
    """The result and the gradients are within a few roundings of the largest value, in the tensors' own dtype."""
    results, grad = [], None
    for function, given in ((ours, tensors), (reference, map(exact, tensors))):
        leaves = [each.detach().requires_grad_() for each in given]
        y = function(*leaves)
        grad = torch.randn(y.shape).to(y.dtype) if grad is None else grad
        results.append([y, *torch.autograd.grad(y, leaves, grad.to(y))])
    assert results[0][0].dtype is tensors[0].dtype
    for got, want in zip(*results):
        assert_rounded(got, want.detach(), got.dtype, 4 if got.dtype in (F16, BF16) else 32)


def attention(q, k, v, term=0):
    return (q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1]) + term).softmax(-1) @ v


def torchs_twin(module):
    """torch's module with the same weights, whose rows it keeps in another order."""
    twin, values = nn.MultiheadAttention(WIDTH, HEADS).double(), {k: exact(v) for k, v in module.state_dict().items()}
    for kind in ("weight", "bias"):
        names = [f"q_{kind}", f"k_{kind}", f"v_{kind}", *(f"in_proj_{kind}{end}" for end in ("", "_q", "_kv"))]
        parts = [values[name].unflatten(0, (HEADS, -1, WIDTH // HEADS)) for name in names if name in values]
        getattr(twin, f"in_proj_{kind}").data = torch.cat(parts, 1).transpose(0, 1).flatten(0, 2)
        getattr(twin.out_proj, kind).data = values[f"out_proj_{kind}"]
    return twin


def filled(module):
    for param in module.parameters():
        nn.init.uniform_(param, -0.4, 0.4)
    return module


@DEVICES
@pytest.mark.parametrize("mask", ["none", "padding", "time"])
@pytest.mark.parametrize(
    "kind, options",
    [
        (SelfMultiheadAttn, {}),
        (SelfMultiheadAttn, dict(separate_qkv_params=True, include_norm_add=True)),
        (EncdecMultiheadAttn, dict(include_norm_add=True, impl="default")),
    ],
)
def test_the_modules_are_torchs(place, kind, options, mask):
    module, keys = filled(kind(WIDTH, HEADS, 0.5, bias=True, **options)), 3 if kind is SelfMultiheadAttn else 5
    twin, norm = torchs_twin(module), [exact(p) for name, p in module.named_parameters() if "nrm" in name]
    masks = {
        "none": {},
        "padding": {"key_padding_mask": torch.arange(keys) >= torch.tensor([[keys], [2]])},
        "time": {"attn_mask": torch.ones(3, keys).triu(1).bool()},
    }[mask]

    def ours(query, *memory):
        key, given = (*memory, query)[0], {name: each.to(place, torch.uint8) for name, each in masks.items()}
        return module.to(place)(query, key, None, is_training=False, **given)[0]

    def reference(query, *memory):
        z = functional.layer_norm(query, [WIDTH], *norm) if norm else query
        return twin(z, *[(*memory, z)[0]] * 2, **masks)[0] + (query if norm else 0)

    inputs = [torch.randn(2, length, WIDTH, device=place).transpose(0, 1) for length in sorted({3, keys})]
    assert_alike(ours, reference, inputs)


@DEVICES
def test_a_sample_that_is_all_padding_spoils_nothing(place):
    module, x = SelfMultiheadAttn(WIDTH, HEADS).to(place), torch.randn(3, 2, WIDTH, device=place)
    y = module(x, x, x, torch.tensor([[0, 0, 0], [1, 1, 1]], device=place).bool())[0]
    y.sum().backward()
    assert not y.detach()[:, 1].any() and module.in_proj_weight.grad.isfinite().all()


def test_dropout_follows_is_training_and_keeps_the_mean():
    module, x = SelfMultiheadAttn(WIDTH, HEADS, 0.5).eval(), torch.randn(3, 1, WIDTH)
    draws = module(x.expand(-1, 4000, -1), None, None)[0]
    error = (draws.mean(1, True) - module(x, x, x, is_training=False)[0]).abs()
    assert draws.std(1).min() > 0 and (error < 5 * draws.std(1, keepdim=True) / math.sqrt(4000)).all()


@pytest.mark.parametrize("kind", [SelfMultiheadAttn, EncdecMultiheadAttn])
@pytest.mark.parametrize("impl, norm", [("default", False), ("fast", False), ("fast", True)])
def test_each_function_is_its_module(kind, impl, norm):
    is_self, is_default = kind is SelfMultiheadAttn, impl == "default"
    module = filled(kind(WIDTH, HEADS, 0.25, (is_self or is_default) and not norm, norm, impl))
    x, memory, mask = torch.randn(3, 2, WIDTH), torch.randn(3, 2, WIDTH), torch.eye(3).bool()
    params = list(module.parameters())
    arguments = [*[module.scaling] * is_default, x, *[memory] * (not is_self)]
    arguments += [*(params[-2:] + params[:-2] if norm else params), mask, *[False] * (is_self and not norm), 0.25]
    torch.manual_seed(1)
    wanted = module(x, memory, memory, attn_mask=mask)[0]
    torch.manual_seed(1)
    assert_same(module.attn_func(True, True, HEADS, *arguments), wanted)


def test_stacked_weights_start_within_the_bound_of_a_square_one():
    for module in (SelfMultiheadAttn(64, 2), EncdecMultiheadAttn(64, 2)):
        assert all(0.99 < param.abs().max() / math.sqrt(3 / 64) <= 1 for param in module.parameters())


@DEVICES
@DTYPES
@pytest.mark.parametrize("additive", [False, True])
def test_the_masked_softmax(place, dtype, additive):
    mask = torch.randn(2, 5).to(dtype) if additive else torch.arange(5) >= torch.tensor([[5], [2]])
    term = exact(mask) if additive else torch.zeros(2, 5, dtype=F64).masked_fill(mask, -math.inf)
    assert_alike(
        lambda x: multihead_attn.fast_mask_softmax_dropout_func(False, 3, x, mask.to(place), additive, 0.5),
        lambda x: (x + term.repeat_interleave(3, 0)[:, None]).softmax(-1),
        [torch.randn(6, 4, 5).to(place, dtype)],
    )


def test_bad_masks_and_inputs():
    module, x = SelfMultiheadAttn(WIDTH, HEADS, mask_additive=True), torch.randn(3, 2, WIDTH)
    for arguments, message in [
        ((x, x, x, torch.zeros(3, 2)), r"shape \(2, 3\), not \(3, 2\)"),
        ((x, x, x, torch.zeros(2, 3).bool()), "must hold floats"),
        ((x[0], x, x), r"\[position, batch, feature\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            module(*arguments)


def test_a_clients_subclass_of_a_function_gets_its_own_backward():
    class Stopped(importlib.import_module("apex.contrib.multihead_attn.mask_softmax_dropout_func").MaskSoftmaxDropout):
        @staticmethod
        def backward(ctx, grad):
            return None, None, torch.full_like(grad, 7), None, None, None

    x = torch.randn(1, 2, 2, requires_grad=True)
    Stopped.apply(False, 1, x, None, False, 0.0).sum().backward()
    assert (x.grad == 7).all()


# fmha


def by_sequence(qkv, bounds):
    parts = [attention(*qkv[a:b].permute(1, 2, 0, 3)).transpose(0, 1) for a, b in zip(bounds, bounds[1:])]
    return torch.cat([qkv[: bounds[0], 0] * 0, *parts, qkv[bounds[-1] :, 0] * 0])


@DEVICES
@DTYPES
@pytest.mark.parametrize(
    "bounds", [[0, 6, 12, 18], [0, 5, 11, 18], [0, 0, 1, 8, 8, 18, 18], [1, 2, 2, 14, 15, 17], [0, 0]], ids=str
)
def test_fmha_attends_within_each_sequence(place, dtype, bounds):
    cu_seqlens = torch.tensor(bounds, dtype=torch.int32, device=place)
    qkv = torch.randn(18, 3, HEADS, 8).to(place, dtype)
    assert_alike(lambda x: FMHAFun.apply(x, cu_seqlens, 0.5, 12, False, True), lambda x: by_sequence(x, bounds), [qkv])


def test_fmhas_module_after_a_call_in_inference_mode():
    module = FMHA(types.SimpleNamespace(attention_probs_dropout_prob=0.0, num_attention_heads=2, hidden_size=WIDTH))
    cu_seqlens, qkv = torch.tensor([0, 3, 7]), torch.randn(7, 3 * WIDTH)
    with torch.inference_mode():
        module(qkv, cu_seqlens, 4)
    assert_alike(
        lambda x: module(x, cu_seqlens, 4), lambda x: by_sequence(x.view(7, 3, 2, 8), [0, 3, 7]).flatten(1), [qkv]
    )


def test_one_long_sequence_does_not_pad_the_many_short_ones():
    bounds = (0, *itertools.accumulate([4000, *range(1, 100)]))
    packing = _packed._packing(bounds, bounds[-1], torch.device("cpu"))
    assert len(packing.gather) <= 1.5 * bounds[-1] and len(packing.batches) < 8


@pytest.mark.parametrize(
    "bounds, p, message",
    [([0, 5], 0, "0 has 5 tokens; max_s is 4"), ([0, 3, 2], 0, "1 has -1"), ([4, 8], 0, "7 tokens"), ([0], 1, "below")],
)
def test_fmha_refuses(bounds, p, message):
    with pytest.raises(RuntimeError, match=message):
        FMHAFun.apply(torch.zeros(7, 3, 1, 8), torch.tensor(bounds), p, 4, True, False)


@DEVICES
@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_the_extensions_backward_repeats_the_dropout(place, dtype):
    """The output is linear in the values, so with the same dropout <dout, out> equals <dv, v>."""
    qkv, dout = torch.randn(9, 3, HEADS, 8).to(place, dtype), torch.randn(9, HEADS, 8).to(place, dtype)
    cu_seqlens = torch.tensor([0, 4, 9], dtype=torch.int32, device=place)
    out, saved = fmhalib.fwd(qkv, cu_seqlens, 0.5, 5, True, False, False, None)
    assert not torch.equal(out, fmhalib.fwd(qkv, cu_seqlens, 0.5, 5, True, False, False, None)[0])
    state = torch.get_rng_state()
    for backward in (fmhalib.bwd, fmhalib.bwd_nl):
        dqkv = backward(dout, qkv, saved, cu_seqlens, 0.5, 5, False)[0]
        assert_rounded(exact(dqkv * qkv)[:, 2].sum(), exact(dout * out).sum(), dtype, out.numel())
    assert torch.equal(state, torch.get_rng_state())
    plain = fmhalib.fwd(qkv, cu_seqlens, 0.5, 5, False, True, False, None)[0]
    assert_rounded(plain, by_sequence(exact(qkv), [0, 4, 9]), dtype, 4 if dtype is F16 else 16)


# OpenFold


@DEVICES
@DTYPES
@pytest.mark.parametrize("leading, bias_leading", [((1, 3), (1, 1)), ((3,), (3,)), ((2, 3), (2, 1))], ids=str)
def test_openfolds_attention_with_a_row_that_is_all_masked(place, dtype, leading, bias_leading):
    mask = torch.tensor([[1.0, 1, 1, 1, 1], [1, 0, 1, 0, 0], [0, 0, 0, 0, 0]]).view(3, 1, 1, 5)
    term = (mask.double() - mask.amax(-1, True)) * 1e9
    tensors = [torch.randn(*leading, HEADS, length, 8) for length in (4, 5, 5)]
    tensors = [each.to(place, dtype) for each in (*tensors, torch.randn(*bias_leading, HEADS, 4, 5))]
    assert_alike(
        lambda q, k, v, bias: openfold_triton.AttnTri(q, k, v, mask.to(place), bias, 1e9, False),
        lambda q, k, v, bias: attention(q, k, v, bias + term),
        tensors,
    )
    assert_alike(
        lambda *qkv: openfold_triton.AttnNoBiasJIT(*qkv, mask.to(place, dtype), 2.0),
        lambda *qkv: attention(*qkv, (mask.double() - 1) * 2),
        tensors[:3],
    )


@DEVICES
def test_openfolds_norm_of_a_transposed_input(place):
    norm = openfold_triton.LayerNormSmallShapeOptImpl.apply
    tensors = [torch.randn(2, 3, 4, 8, device=place).transpose(1, 2), *torch.randn(2, 8, device=place)]
    assert_alike(
        lambda x, w, b: norm(x, (8,), w, b, 0.1), lambda x, w, b: functional.layer_norm(x, [8], w, b, 0.1), tensors
    )
    assert norm(tensors[0], (8,), *tensors[1:]).is_contiguous()
