import pickle
from math import inf, nan

import pytest
import torch

import generic_scaled_masked_softmax_cuda as generic_ext
import scaled_masked_softmax_cuda as masked_ext
import scaled_softmax_cuda as plain_ext
import scaled_upper_triang_masked_softmax_cuda as causal_ext
from apex import amp
from apex.transformer import AttnMaskType
from apex.transformer.functional import FusedScaleMaskSoftmax
from apex.transformer.functional import fused_softmax as fused
from apogee._ops.softmax import launch
from apogee.nn.functional import softmax
from apogee.testing import gradcheck, gradgradcheck
from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same, exact, name_of
from support.machine import needs_torch

SCALE = 0.3  # 16 bits cannot hold it


def future(length):
    return torch.ones(length, length).triu(1).bool()


def reference(x, hidden, scale=SCALE, dim=-1):
    weights = (exact(x) * scale).exp().masked_fill(hidden.cpu() != 0, 0)
    return weights / weights.sum(dim, keepdim=True).clamp(min=1e-300)


def check(p, dx, x, dy, hidden):
    assert (p.dtype, dx.dtype) == (x.dtype, dy.dtype) and p.is_contiguous() and dx.is_contiguous()
    assert_rounded(p, reference(x, hidden))
    saved, grad = exact(p), exact(dy).masked_fill(hidden.cpu() != 0, 0)
    assert_rounded(dx, SCALE * saved * (grad - (saved * grad).sum(-1, keepdim=True)))
    assert not exact(p).masked_fill(hidden.cpu() == 0, 0).any()


@pytest.mark.parametrize(
    "dtype, keys", [(F16, 24), (BF16, 2004), (F32, 1), (F32, 67), (F64, 24), (F32, 8201)], ids=name_of
)
def test_masked_rows_of_any_length(device, dtype, keys):
    x, dy = torch.randn(2, 1, 2, 3, keys, device=device).to(dtype)
    mask = torch.rand(1, 1, 3, keys, device=device) < 0.3
    mask[0, 0, 1] = True
    mask[0, 0, 2, : keys * 2 // 3] = True
    kept = dy.clone()
    p = generic_ext.forward(x.requires_grad_(), mask, torch.tensor(SCALE, dtype=F64))
    check(p, generic_ext.backward(dy, p, SCALE), x, dy, mask)
    assert not p.requires_grad
    assert_same(dy, kept)


@pytest.mark.parametrize("dtype, length", [(BF16, 72), (F32, 19), (F64, 1)], ids=name_of)
def test_causal_ignores_whatever_the_future_holds(device, dtype, length):
    x, dy = (each.masked_fill(future(length), nan).to(device, dtype) for each in torch.randn(2, 2, length, length))
    p = causal_ext.forward(x, SCALE)
    check(p, causal_ext.backward(dy, p, SCALE), x, dy, future(length))


def check_both_hidden(device, dtype, queries, keys):
    x, dy = torch.randn(2, 2, queries, keys, device=device).to(dtype)
    mask = torch.rand(2, 1, keys, device=device) < 0.3
    later = torch.ones(queries, keys).triu(keys - queries + 1).bool()
    p = softmax(x.requires_grad_(), scale=SCALE, mask=mask, causal=True)
    check(p, torch.autograd.grad(p, x, dy)[0], x, dy, later | mask.cpu())


@pytest.mark.parametrize("queries", [3, 45])
def test_a_mask_with_causality_in_rows_of_several_slices(device, monkeypatch, queries):
    for name in ("forward_shape", "backward_shape"):
        monkeypatch.setattr(launch, name, lambda *sizes: (2, 2))
    check_both_hidden(device, F32, queries, 44)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=name_of)
def test_both_sides_of_every_change_of_launch(gpu, dtype):
    for power in range(3, 16):
        for keys in (2**power - 1, 2**power, 2**power + 8):
            check_both_hidden(gpu, dtype, 11, keys)


@pytest.mark.parametrize("scale", [-SCALE, 0.0])
def test_scales_that_are_not_positive(device, scale):
    x, mask = torch.randn(3, 8, device=device), torch.arange(8, device=device) == 2
    assert_rounded(softmax(x, scale=scale, mask=mask), reference(x, mask, scale))


@pytest.mark.parametrize("dim", [0, -2, 4])
@pytest.mark.parametrize("shape", [(8,), (2, 1, 8, 1), (8, 1, 3, 1, 8)], ids=str)
def test_any_rank_and_dimension(device, dim, shape):
    x, mask = torch.randn(8, 2, 3, 8, 8, device=device), torch.rand(shape, device=device) < 0.3
    assert_rounded(softmax(x, dim, scale=SCALE, mask=mask), reference(x, mask, dim=dim))


def test_one_number_and_one_row(device):
    x = torch.randn(8, device=device)
    assert_same([softmax(x[0]), softmax(x[0], mask=x[0] == x[0])], [torch.ones(()), torch.zeros(())])
    assert_rounded(softmax(x, scale=SCALE), reference(x, torch.zeros(1)))


def test_infinite_and_extreme_scores(device):
    low, mask = torch.finfo(F32).min, torch.tensor([False, False, True], device=device)
    x = torch.tensor([[low, low, 0], [-low, low, 0], [-inf, 1, inf], [-inf, -inf, 0], [inf, 0, 0]], device=device)
    want = torch.tensor([[0.5, 0.5, 0], [1, 0, 0], [0, 1, 0], [nan, nan, 0], [nan, nan, 0]])
    assert_same(softmax(x, scale=SCALE, mask=mask), want)


def test_a_subclass_of_a_function_gets_its_own_backward(device):
    class Doubled(fused.ScaledMaskedSoftmax):
        @staticmethod
        def backward(ctx, grad):
            return fused.ScaledMaskedSoftmax.backward(ctx, 2 * grad)

    x, mask = small_case(device)
    p, dy = Doubled.apply(x, mask, SCALE), torch.randn_like(x)
    check(p, torch.autograd.grad(p, x, dy)[0], x, 2 * dy, mask)


def test_any_strides(device):
    x, dy = torch.randn(2, 1, 24, 5, device=device).transpose(2, 3), torch.randn(24, device=device).expand(2, 1, 5, 24)
    p = plain_ext.forward(x, SCALE)
    check(p, plain_ext.backward(dy, p, SCALE), x, dy, torch.zeros(1))


@pytest.mark.parametrize("shape", [(2, 1, 3, 8), (1, 2, 3, 8), (2, 1, 1, 8), (2, 1, 3, 1), (3, 8), ()], ids=str)
def test_masks_broadcast_and_any_nonzero_value_hides(device, shape):
    x, mask = torch.randn(2, 2, 3, 8, device=device), torch.randint(0, 3, shape, device=device)
    for given in (mask.to(torch.uint8), mask * -10000.0, mask.byte().expand(x.shape)):
        assert_rounded(masked_ext.forward(x, given, SCALE), reference(x, mask))


def test_low_scores_beat_hidden_keys_and_nan_shows(device):
    x = torch.tensor([[[[-3e4, -3e4, 5.0], [nan, 0.0, 0.0]]]], device=device)
    p = masked_ext.forward(x, torch.tensor([False, False, True], device=device), 1.0)
    assert_same(p, torch.tensor([[[[0.5, 0.5, 0.0], [nan, nan, 0.0]]]]))


@pytest.mark.parametrize("shape", [(0, 2, 3, 3), (1, 2, 0, 0)], ids=str)
def test_empty(device, shape):
    x = torch.zeros(shape, device=device, requires_grad=True)
    (fused.scaled_masked_softmax(x, x > 0, 1) + fused.scaled_upper_triang_masked_softmax(x, None, 1)).sum().backward()
    assert x.grad.shape == shape


def every_form(x, mask):
    return (
        fused.scaled_masked_softmax(x, mask, SCALE),
        fused.scaled_upper_triang_masked_softmax(x, None, SCALE),
        fused.ScaledSoftmax.apply(x, SCALE),
        fused.GenericScaledMaskedSoftmax.apply(x, mask, SCALE),
        fused.ScaledUpperTriangMaskedSoftmax.apply(x[0], SCALE)[None],
    )


def small_case(device):
    x = torch.randn(1, 1, 3, 3, device=device, dtype=F64, requires_grad=True)
    return x, torch.tensor([[0, 1, 0], [1, 1, 1], [0, 0, 0]], device=device).bool()


def test_values_and_two_derivatives_of_every_form(device):
    x, mask = small_case(device)
    for got, hidden in zip(every_form(x, mask), (mask, future(3), torch.zeros(1), mask, future(3))):
        assert_rounded(got, reference(x, hidden))
    assert gradcheck(lambda x: torch.cat(every_form(x, mask)), x, fast_mode=True)
    assert gradgradcheck(lambda x: torch.cat(every_form(x, mask)), x, fast_mode=True)


@needs_torch(2, 4)
def test_compiles_in_one_graph(device):
    def run(x, mask, scale):
        return (*every_form(x, mask), fused.scaled_masked_softmax(x, mask, scale))

    torch._dynamo.reset()
    (x, mask), scale = small_case(device), torch.tensor(0.5)
    got, want = torch.compile(run, backend="aot_eager", fullgraph=True)(x, mask, scale), run(x, mask, scale)
    grads = [torch.randn_like(each) for each in want]
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got, x, grads), torch.autograd.grad(want, x, grads))


def test_amp_changes_nothing(device):
    x, mask = small_case(device)
    x = x.detach().half()
    want = every_form(x, mask)
    amp.initialize(torch.nn.Linear(1, 1).to(device), opt_level="O1", verbosity=0)
    assert_same(every_form(x, mask), want)


def test_autocast_reaches_only_the_functional_forms(gpu):
    x = torch.randn(1, 1, 3, 3, device=gpu)
    with torch.autocast("cuda", dtype=F16):
        assert [each.dtype for each in every_form(x, x > 0)] == [F16, F16, F32, F32, F32]


def hide(scores, mask):
    return scores.masked_fill(mask, -10000.0)


@pytest.mark.parametrize("fusion", [True, False])
@pytest.mark.parametrize("kind", list(AttnMaskType))
def test_both_paths_of_the_layer(device, kind, fusion):
    layer = pickle.loads(pickle.dumps(FusedScaleMaskSoftmax(False, True, kind, fusion, hide, True, SCALE)))
    x = torch.randn(2, 4, 32, 32, device=device).to(BF16)
    mask = torch.rand(2, 1, 32, 32, device=device) < 0.3 if kind is AttnMaskType.padding else None
    assert layer.is_kernel_available(mask, *x.shape) is fusion
    p = layer(x, mask)
    assert p.dtype is BF16
    assert_rounded(p, reference(x, future(32) if mask is None else mask))


@pytest.mark.parametrize("length", [32, 33])
def test_a_causal_layer_hides_both_the_future_and_the_mask(device, length):
    layer = FusedScaleMaskSoftmax(False, True, AttnMaskType.causal, True, hide, True, SCALE)
    x, mask = torch.randn(1, 8, length, length, device=device).to(BF16), torch.arange(length, device=device) % 3 == 1
    assert layer.is_kernel_available(mask, *x.shape) is (length == 32)
    assert_rounded(layer(x, mask), reference(x, future(length) | mask.cpu()))


def test_the_last_causal_query_sees_every_key():
    x, layer = (
        torch.randn(1, 1, 2, 5),
        FusedScaleMaskSoftmax(False, False, AttnMaskType.causal, True, hide, True, SCALE),
    )
    assert_rounded(layer(x, None), reference(x, future(5)[3:]))


def test_apex_rules_for_choosing_a_path():
    for power in range(16):
        for keys in (2**power // 2 + 1, 2**power):
            assert masked_ext.get_batch_per_block(4, keys, 1, 1) == 128 // min(2**power, 32) * (2 if power <= 7 else 1)
    layer = FusedScaleMaskSoftmax(True, False, AttnMaskType.padding, True, hide, True, None)
    for shape in [(1, 4, 8, 16), (1, 4, 8, 16388), (1, 4, 4, 32), (1, 2, 8, 32), (1, 4, 8, 34)]:
        assert not layer.is_kernel_available(None, *shape)
    for fusion in (True, False):
        generic = fused.GenericFusedScaleMaskSoftmax(False, False, fusion, hide, True, None)
        assert generic(torch.zeros(1, 1, 1, 1), torch.ones(1, dtype=torch.bool)).item() == (0 if fusion else 1)


X = torch.zeros(1, 2, 3, 4)


@pytest.mark.parametrize(
    "error, word, call",
    [
        (RuntimeError, "input must have shape", lambda: plain_ext.forward(X[0], 1)),
        (RuntimeError, "input must be float", lambda: plain_ext.forward(X.long(), 1)),
        (RuntimeError, "length, length", lambda: causal_ext.forward(X[0], 1)),
        (RuntimeError, "mask has shape", lambda: masked_ext.forward(X, X[..., :3], 1)),
        (RuntimeError, "mask is on", lambda: masked_ext.forward(X, X.to("meta"), 1)),
        (RuntimeError, "scale", lambda: plain_ext.forward(X, torch.ones(2))),
        (RuntimeError, "softmax_results", lambda: plain_ext.backward(X, X[:, :1], 1)),
        (AssertionError, "length, length", lambda: fused.scaled_upper_triang_masked_softmax(X, None, 1)),
        (RuntimeError, "both", lambda: FusedScaleMaskSoftmax(True, True, AttnMaskType.causal, True, hide, True, 1)),
        (RuntimeError, "fp32", lambda: FusedScaleMaskSoftmax(True, False, AttnMaskType.causal, True, hide, False, 1)),
        (RuntimeError, "mask must be bool", lambda: softmax(X, mask=X)),
        (RuntimeError, "mask has shape", lambda: softmax(X, 1, mask=X[None] > 0)),
        (RuntimeError, "queries, keys", lambda: softmax(X[0, 0, 0], causal=True)),
        (RuntimeError, "up to 2", lambda: softmax(torch.zeros(1).expand(2**30 + 1))),
        (IndexError, "dim must", lambda: softmax(X, 4)),
        (ValueError, "keys last", lambda: softmax(X, 2, causal=True)),
        (ValueError, "no gradient", lambda: softmax(X, scale=torch.ones((), requires_grad=True))),
        (ValueError, "attn_mask_type", lambda: FusedScaleMaskSoftmax(True, False, 2, True, hide, True, 1)),
    ],
)
def test_bad_input(error, word, call):
    with pytest.raises(error, match=word):
        call()
