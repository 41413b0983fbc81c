"""The norms under torch's compilers, exporters and transforms."""

import pytest
import torch

from apex.contrib.layer_norm import FastLayerNorm
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
from apex.normalization import fused_layer_norm as forms
from apogee import backend
from support.compare import BF16, F16, F64, assert_rounded, exact
from support.machine import needs_torch, needs_torchscript
from support.norms import KINDS, assert_norm, filled, formula, reference, results
from support.ranks import run_on_ranks

MODULES = [FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm, FastLayerNorm]
RECORDERS = {
    "script": lambda layer, x: torch.jit.script(layer),
    "trace": lambda layer, x: torch.jit.trace(layer, x),
    "symbolic": lambda layer, x: torch.fx.symbolic_trace(layer),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize(
    "way", [*(pytest.param(way, marks=needs_torchscript) for way in ("script", "trace")), "symbolic"]
)
def test_recorded_modules_serve_other_inputs(device, kind, way):
    layer, x = filled(kind(8), device, F16), torch.randn(5, 8, device=device)
    recorded = RECORDERS[way](layer, torch.ones(2, 8, device=device))
    assert assert_norm(layer, x, function=recorded).dtype is layer(x).dtype


@KINDS
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@needs_torchscript
def test_scripting_without_parameters(kind):
    layer = kind((2, 4), 0, False)
    assert_norm(layer, torch.randn(3, 2, 4), function=torch.jit.script(layer))


@needs_torch(2, 4)
def test_compiling_whole(device):
    torch.compiler.reset()
    model = filled(
        torch.nn.Sequential(FusedLayerNorm(8), FusedRMSNorm(8, memory_efficient=True), FastLayerNorm(8)), device
    )
    graphs = []

    def function(x):
        x = forms.FusedLayerNormAffineFunction.apply(model(x), model[0].weight, model[0].bias, (8,), 1e-5)
        return forms.fused_rms_norm(x, (8,))

    def compiler(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(function, fullgraph=True, backend=compiler, dynamic=True)
    for rows in (3, 5):
        graphs.clear()
        x, dy = torch.randn(2, rows, 8, device=device)
        for got, want in zip(results(model, x.clone(), dy, compiled), results(model, x, dy, function)):
            assert_rounded(got, exact(want), operations=64)
        if rows == 3:
            assert ("ops.apogee" in graphs[-1]) == (backend(device) == "kernels")
    assert not graphs, "another batch size caused a recompile"


@KINDS
@needs_torch(2, 4)
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_the_compiler_gets_to_fuse_a_norm_that_keeps_its_input(emulated, monkeypatch, kind, memory_efficient):
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    monkeypatch.delenv("APOGEE_BACKEND")
    torch.compile(kind(8, memory_efficient=memory_efficient), fullgraph=True, backend=compiler)(torch.ones(2, 8))
    assert ["ops.apogee" in code for code in graphs] == [memory_efficient]


@KINDS
def test_a_captured_norm_runs_the_kernels_however_small(gpu, monkeypatch, kind):
    monkeypatch.delenv("APOGEE_BACKEND")
    layer, x, graph = filled(kind(72), gpu, BF16), torch.zeros(3, 72, device=gpu, dtype=BF16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    graph.replay()
    assert y.grad_fn.name() == "LayerNormBackward"
    assert_rounded(y, reference(layer, x, x)[0])


@KINDS
@pytest.mark.parametrize("choice", ["auto", "kernels"])
def test_inductor_under_autocast(gpu, monkeypatch, kind, choice):
    monkeypatch.setenv("APOGEE_BACKEND", choice)
    torch.compiler.reset()
    layer = filled(kind(64), gpu, BF16)
    compiled = torch.compile(layer, fullgraph=True)

    def function(x):
        with torch.autocast("cuda", dtype=BF16):
            return compiled(x.float())

    assert assert_norm(layer, torch.randn(64, 8, device=gpu, dtype=BF16).t(), function=function).dtype is BF16


@needs_torch(2, 4)
@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_torchs_operators(device, strict):
    model = filled(torch.nn.Sequential(FusedLayerNorm(8), FusedRMSNorm(8), FastLayerNorm(8)), device)
    x, batch = torch.randn(5, 8, device=device), {0: torch.export.Dim("batch")}
    program = torch.export.export(model, (torch.ones(3, 8, device=device),), dynamic_shapes=[batch], strict=strict)
    assert "ops.apogee" not in str(program.graph)
    assert_rounded(program.module()(x), exact(model(x)))


@needs_torch(2, 7)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, x = filled(torch.nn.Sequential(*(kind(8) for kind in MODULES)), "cpu").eval(), torch.randn(3, 8)
    path = str(tmp_path / "model.onnx")
    torch.onnx.export(model, (torch.ones(3, 8),), path, input_names=["x"], opset_version=18, dynamo=dynamo)
    (y,) = runtime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x.numpy()})
    assert_rounded(torch.from_numpy(y), exact(model(x)))


@KINDS
@needs_torch(2, 0)
def test_transforms(device, kind):
    layer, x = filled(kind(4, memory_efficient=True), device, F64), torch.randn(3, 4).to(device, F64)

    def forward_mode(function):
        with torch.autograd.forward_ad.dual_level():
            return torch.autograd.forward_ad.unpack_dual(function(torch.autograd.forward_ad.make_dual(x, x.cos())))[1]

    for transform in (
        lambda f: torch.func.vmap(torch.func.grad(lambda row: f(row).sin().sum()))(x),
        lambda f: torch.func.jacfwd(f)(x),
        lambda f: torch.autograd.functional.jacobian(f, x, vectorize=True),
        forward_mode,
    ):
        assert_rounded(transform(layer), exact(transform(lambda x: formula(layer, x, *layer.parameters()))))


@needs_torch(2, 7)
def test_a_transform_inside_a_compiled_function(device):
    torch.compiler.reset()
    layer, x = filled(FusedRMSNorm(4), device), torch.randn(3, 4, device=device)
    function = torch.func.grad(lambda x: layer(x).sum())
    got = torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    assert_rounded(got, reference(layer, x, torch.ones_like(x))[1])


@KINDS
@needs_torch(2, 0)
def test_make_fx_sees_both_passes(device, kind):
    from torch.fx.experimental.proxy_tensor import make_fx

    layer, (x, dy) = filled(kind(8), device), torch.randn(2, 3, 8, device=device)
    graph = make_fx(lambda x, dy: results(layer, x, dy))(torch.ones_like(x), torch.ones_like(dy))
    for got, want in zip(graph(x, dy), reference(layer, x, dy)):
        assert_rounded(got, want)


@KINDS
@needs_torch(2, 0)
def test_meta_tensors(kind):
    y = kind(8, device="meta")(torch.empty(3, 8, device="meta", dtype=BF16))
    assert (y.shape, y.dtype, y.device.type) == ((3, 8), BF16, "meta")


def _sharded_rows():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

    torch.manual_seed(0)
    mesh, (x, dy) = init_device_mesh("cpu", (2,)), torch.randn(2, 4, 8)
    for kind in (FusedLayerNorm, FusedRMSNorm):
        layer = filled(kind(8), "cpu")
        wanted = reference(layer, x, dy)
        sharded = (distribute_tensor(each, mesh, [Shard(0)]) for each in (x, dy))
        for got, want in zip(results(distribute_module(layer, mesh), *sharded), wanted):
            assert_rounded(got.full_tensor(), want)


@needs_torch(2, 5)
def test_dtensors():
    run_on_ranks(_sharded_rows, 2)
