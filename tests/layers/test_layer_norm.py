"""The values of LayerNorm and RMSNorm, against float64."""

import itertools
import weakref

import pytest
import torch

from apex.contrib.layer_norm import FastLayerNorm
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
from apogee._ops import layer_norm as op
from apogee._runtime import versions
from support.compare import BF16, F16, F32, F64, FLOATS, assert_rounded, assert_same, exact, name_of
from support.norms import KINDS, assert_norm, filled, formula, reference, results

both_modes = pytest.mark.parametrize("lean", [False, True], ids=["from_input", "from_output"])


@KINDS
@pytest.mark.parametrize("dtype, weight_dtype", list(itertools.product(FLOATS, FLOATS)), ids=name_of)
def test_every_pair_of_dtypes(device, kind, dtype, weight_dtype):
    x = torch.randn(2, 3, 20).to(device, dtype)
    y = assert_norm(filled(kind(20), device, weight_dtype), x)
    narrowed = kind is FusedRMSNorm and dtype is F32 and weight_dtype in (F16, BF16)
    assert y.dtype is (weight_dtype if narrowed else dtype)
    assert y.is_contiguous() and y._base is None


@pytest.mark.parametrize("kind", [MixedFusedLayerNorm, MixedFusedRMSNorm, FastLayerNorm])
@pytest.mark.parametrize("dtype, weight_dtype", [(F32, F16), (BF16, F32), (F64, BF16), (F16, F64)], ids=name_of)
def test_mixed_norms_give_the_weights_dtype(device, kind, dtype, weight_dtype):
    y = assert_norm(filled(kind(20), device, weight_dtype), torch.randn(3, 20).to(device, dtype))
    assert y.dtype is weight_dtype


LAYOUTS = {
    "two_dimensions": (lambda d: torch.randn(2, 4, 6, device=d), (4, 6)),
    "one_row": (lambda d: torch.randn(4, 6, device=d), (4, 6)),
    "vector": (lambda d: torch.randn(24, device=d), 24),
    "sliced_rows": (lambda d: torch.randn(5, 31, device=d)[:, 3:27], 24),
    "sliced_block": (lambda d: torch.randn(4, 9, device=d)[:, :6], (4, 6)),
    "permuted": (lambda d: torch.randn(2, 24, 3, 2, device=d).permute(0, 2, 3, 1), 24),
    "expanded": (lambda d: torch.randn(1, 24, device=d).expand(3, 24), 24),
}


@KINDS
@both_modes
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, kind, lean, layout):
    make, shape = LAYOUTS[layout]
    layer = filled(kind(shape, memory_efficient=lean), device)
    layer.weight.data = torch.stack([layer.weight.data] * 2, -1)[..., 0]
    y = assert_norm(layer, make(device), dy=make(device))
    assert y.is_contiguous() and y._base is None


@KINDS
@both_modes
def test_without_parameters(device, kind, lean):
    x = torch.randn(3, 20, device=device)
    layer = kind(20, elementwise_affine=False, memory_efficient=lean)
    assert_norm(layer, x)
    assert layer(x.half()).dtype is F16


@KINDS
@both_modes
@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8)])
def test_an_empty_batch_gives_zero_parameter_gradients(device, kind, lean, shape):
    layer, x = filled(kind(8, memory_efficient=lean), device), torch.zeros(shape, device=device)
    assert_same(results(layer, x, x), [x, x, *map(torch.zeros_like, layer.parameters())])


def test_width_one_gives_the_bias(device):
    layer, x = filled(FusedLayerNorm(1), device), torch.randn(5, 1, device=device)
    y, dx, dweight, dbias = results(layer, x, torch.ones_like(x))
    amplified = 4 * torch.finfo(F32).eps * layer.eps**-0.5  # one rounding of x times invvar
    assert float((y - layer.bias).detach().abs().max()) <= amplified
    assert float(dx.abs().max()) <= amplified and float(dweight.abs()) <= 5 * amplified and float(dbias) == 5
    assert_rounded(FusedRMSNorm(1).to(device)(x), exact(x) / (exact(x) ** 2 + 1e-5).sqrt())


def test_a_large_mean_with_a_small_variance(device):
    layer, dy = filled(FusedLayerNorm(200), device), torch.randn(32, 200, device=device)
    x = 1000 + 0.1 * torch.randn(32, 200, device=device)
    theirs = torch.nn.LayerNorm(200).to(device)
    theirs.load_state_dict(layer.state_dict())
    for got, torchs, want in list(zip(results(layer, x, dy), results(theirs, x, dy), reference(layer, x, dy)))[:3]:
        assert (exact(got) - want).norm() <= 2 * (exact(torchs) - want).norm()


@KINDS
def test_squares_beyond_float16(device, kind):
    assert_norm(filled(kind(20), device, F16), (torch.randn(3, 20) * 1e4).to(device, F16))


@KINDS
@both_modes
@pytest.mark.parametrize("eps", [0, 1e-12])
def test_a_zero_weight_gives_no_input_gradient(device, kind, lean, eps):
    layer, x = kind(8, eps, memory_efficient=lean).to(device, F16), torch.randn(3, 8).to(device, F16)
    torch.nn.init.zeros_(layer.weight)
    _, dx, *others = results(layer, x, x)
    assert not dx.any() and all(each.isfinite().all() for each in others)


@KINDS
@both_modes
def test_memory_efficient_frees_the_input(device, kind, lean):
    x = torch.randn(3, 8, device=device, requires_grad=True) + 1
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.data_ptr()) or t.detach(), lambda t: t):
        y = kind(8, memory_efficient=lean).to(device)(x)
    assert (x.data_ptr() in kept, y.data_ptr() in kept) == (not lean, lean)
    if lean:
        alive = weakref.ref(x)
        del x
        assert alive() is None


@KINDS
@both_modes
def test_backward_changes_nothing_and_can_be_repeated(device, kind, lean):
    layer = filled(kind(8, memory_efficient=lean), device)
    x, dy = torch.randn(3, 8, device=device, requires_grad=True), torch.randn(3, 8, device=device)
    y = layer(x)
    given = [x, dy, y, *layer.parameters()]
    before = [each.detach().clone() for each in given]
    assert_same(*(torch.autograd.grad(y, x, dy, retain_graph=True) for _ in range(2)))
    assert_same(given, before)


@KINDS
@both_modes
def test_second_derivatives(device, kind, lean):
    def second(layer, function, x):
        inputs = [x.requires_grad_(), *layer.parameters()]
        first = torch.autograd.grad(function(x).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    layer, x = filled(kind((2, 4), memory_efficient=lean), device, F64), torch.randn(3, 2, 4).to(device, F64)
    wanted = second(layer, lambda x: formula(layer, x, *layer.parameters()), x)
    for got, want in zip(second(layer, layer, x), wanted):
        assert_rounded(got, exact(want), operations=256)


@pytest.mark.parametrize("size, own", [(op.SMALL_INPUT // 1024 - 1, False), (op.SMALL_INPUT // 1024, True)])
@KINDS
def test_small_inputs_go_to_torch_unless_kernels_are_demanded(gpu, monkeypatch, kind, size, own):
    layer, x = kind(1024).to(gpu, BF16), torch.randn(size, 1024, device=gpu, dtype=BF16)
    assert type(layer(x).grad_fn).__name__ == "LayerNormBackward"
    monkeypatch.delenv("APOGEE_BACKEND")
    own = own or (kind is FusedRMSNorm and not versions.HAS_FUSED_RMS_NORM)
    y = layer(x)
    assert (type(y.grad_fn).__name__ == "LayerNormBackward") == own
    assert y._base is None


@KINDS
@pytest.mark.parametrize("backend", ["auto", "kernels"])
def test_cuda_autocast_gives_its_dtype(gpu, monkeypatch, kind, backend):
    monkeypatch.setenv("APOGEE_BACKEND", backend)
    layer, x = filled(kind(64), gpu), torch.randn(8, 64, device=gpu)
    with torch.autocast("cuda", dtype=BF16):
        y = layer(x)
        assert torch.is_autocast_enabled() and layer(x.double()).dtype is F64
        assert layer(x.half()).dtype is BF16
    y.sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (BF16, F32)
    assert_rounded(y, reference(layer, x, x)[0])


@KINDS
def test_cuda_graphs(gpu, kind):
    layer, (x, dy) = filled(kind(64), gpu), torch.randn(2, 8, 64, device=gpu)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results(layer, x, dy)
    with torch.cuda.graph(graph, stream=stream):
        captured = results(layer, x, dy)
    x.normal_()
    graph.replay()
    for got, want in zip(captured, reference(layer, x, dy)):
        assert_rounded(got, want)


@KINDS
def test_more_than_2_to_the_31_elements(gpu, kind):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    layer = filled(kind(1024), gpu, BF16)
    x = torch.empty(2**21 + 8, 1024, device=gpu, dtype=BF16).normal_()
    dy = torch.zeros_like(x)
    dy[-8:].normal_()
    y, dx, *others = results(layer, x, dy)
    for got, want in zip([y[-8:], dx[-8:], *others], reference(layer, x[-8:], dy[-8:])):
        assert_rounded(got, want)
