"""Whole models under the casts: gradients, recomputation, recurrent layers, pickles and compilers."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from apogee._runtime.versions import TORCH
from apogee.amp import _casts as casts
from apogee.amp._casts import recurrent
from support.casts import assert_near, rand
from support.compare import F32, exact
from support.machine import needs_torch, needs_torchscript, run_python


def penalised(model, x):
    (slope,) = torch.autograd.grad(model(x).pow(2).sum(), x, create_graph=True)
    return slope


def recomputed(reentrant):
    options = dict(use_reentrant=reentrant) if TORCH >= (1, 11) else {}
    return lambda model, x: checkpoint(model, x, **options)


@pytest.mark.parametrize(
    "run", [penalised, recomputed(True), pytest.param(recomputed(False), marks=needs_torch(1, 11))]
)
def test_gradients(where, half, run):
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4)).to(where)
    reference, x = copy.deepcopy(model).double(), rand(where, 3, 4).requires_grad_()
    run(model, x).pow(2).sum().backward()
    run(reference, x.double()).pow(2).sum().backward()
    for got, want in zip(model.parameters(), reference.parameters()):
        assert_near(got.grad, want.grad, F32, half, roundings=16)


@pytest.mark.parametrize("training", [True, False])
def test_transformers(where, half, training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu", batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(where).train(training)
    reference, x = copy.deepcopy(model).double().train(), rand(where, 2, 5, 8)
    padding, y = torch.arange(5, device=where) >= torch.tensor([[5], [3]], device=where), x.double()
    # Where torch's fused inference path cannot be turned off, it zeroes the padding.
    kept = torch.ones_like(padding) if training or hasattr(torch.backends, "mha") else ~padding
    with torch.set_grad_enabled(training):
        want = reference(y, src_key_padding_mask=padding)
        for source in (x, x.to(half)):
            assert_near(model(source, src_key_padding_mask=padding)[kept], want[kept], F32, half, roundings=16)
        assert_near(model.layers[0].self_attn(x, x, x)[0], reference.layers[0].self_attn(y, y, y)[0], half, roundings=8)


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("form", ["plain", "packed", "cell"])
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_recurrent(where, half, kind, form, narrow):
    def run(model, x):
        if form == "packed":
            return model(nn.utils.rnn.pack_padded_sequence(x, [3, 2]))[0].data
        result = model(x[0] if form == "cell" else x)
        return result[0] if isinstance(result, tuple) else result

    model = getattr(nn, kind + "Cell")(4, 8) if form == "cell" else getattr(nn, kind)(4, 8, 2, bidirectional=True)
    reference, x = copy.deepcopy(model).double(), rand(where, 3, 2, 4, dtype=half if narrow else F32)
    got, want = run(model.to(where), x), run(reference, exact(x))
    assert_near(got, want, half, roundings=8)
    got.sum().backward()
    want.sum().backward()
    for mine, theirs in zip(model.parameters(), reference.parameters()):
        assert_near(mine.grad, theirs.grad, F32, half, roundings=16)


def test_flat_recurrent_weights_keep_their_layout(where, half):
    buffer = rand(where, 20)
    weights = [nn.Parameter(buffer[10:16].view(2, 3)), nn.Parameter(buffer[:8].view(2, 4))]
    assert recurrent._fills_one_buffer(weights)
    assert not recurrent._fills_one_buffer([weights[0], weights[0]])
    for got, weight in zip(recurrent._cast_buffer(weights, "lstm"), weights):
        assert_near(got, weight, half)
        assert got.storage_offset() == weight.storage_offset() and got.requires_grad


def test_stored_functions_pickle(tmp_path):
    before = [F.interpolate, F.linear, torch.exp, torch.norm]
    casts.install(["cpu"])
    during = [F.interpolate, F.linear, torch.exp, torch.norm]
    assert pickle.loads(pickle.dumps(before + during)) == before + during
    holder = nn.Module()
    holder.functions = before + during
    torch.save(holder, tmp_path / "holder.pt")
    casts.uninstall()
    assert pickle.loads(pickle.dumps(before + during)) == before + during
    options = ", weights_only=False" if TORCH >= (1, 13) else ""
    code = f"""import sys, torch, torch.nn.functional as F
assert torch.load(sys.argv[1]{options}).functions == [F.interpolate, F.linear, torch.exp, torch.norm] * 2"""
    result = run_python("-c", code, tmp_path / "holder.pt")
    assert result.returncode == 0, result.stderr


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, x):
        y = self.norm(self.linear(x)) @ self.linear.weight
        return F.linear(F.softmax(y, 1) + torch.exp(y) + y.sum(0), self.linear.weight)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.rnn, self.cell = nn.LSTM(4, 4), nn.GRU(4, 4), nn.GRUCell(4, 4)

    def forward(self, x):
        y = self.rnn(self.lstm(F.interpolate(x, size=[4]))[0])[0]
        return F.normalize(self.cell(y[0])) + torch.norm(y)


@needs_torchscript
def test_torchscript(where, half):
    model, lstm, x = Network().to(where), Recurrent().to(where), rand(where, 3, 4)
    want = copy.deepcopy(model).double()(x.double())
    assert_near(torch.jit.script(model)(x), want, F32, roundings=64)
    assert_near(torch.jit.trace(model, x, check_trace=False)(x), want, half, roundings=16)
    assert_near(torch.jit.script(lstm)(x[None]), lstm(x[None]), F32, half, roundings=16)
    casts.uninstall()
    assert_near(torch.jit.script(nn.Upsample(size=8))(x[None]), x[None].repeat_interleave(2, 2), F32)


@needs_torch(2, 5)
def test_compile(where, half):
    torch._dynamo.reset()
    model, x = Network().to(where), rand(where, 3, 4)
    reference = copy.deepcopy(model).double()
    got, want = torch.compile(model, backend="aot_eager_decomp_partition", fullgraph=True)(x), reference(x.double())
    assert_near(got, want, half, roundings=16)
    got.sum().backward()
    want.sum().backward()
    assert_near(model.linear.weight.grad, reference.linear.weight.grad, F32, half, roundings=16)

    def partly_disabled(x):
        with casts.disable_casts():
            wide = x @ x.T
        return wide, x @ x.T

    assert [y.dtype for y in torch.compile(partly_disabled, backend="aot_eager")(x)] == [F32, half]


@needs_torch(2, 1)
def test_wrappers_stay_eager_in_code_that_the_compiler_leaves_alone(where, half):
    torch._dynamo.reset()
    x, graphs = rand(where, 3, 3), []
    left_alone = torch._dynamo.disable(lambda x: (torch.mm(x, x) @ x).sum(0), recursive=False)
    got = torch.compile(lambda x: left_alone(x), backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert_near(got, (exact(x) @ exact(x) @ exact(x)).sum(0), F32, half)
    assert graphs == []


def test_subclasses_keep_their_class(where, half):
    class Tagged(torch.Tensor):
        pass

    x = rand(where, 4, 4)
    y = F.softmax(x.as_subclass(Tagged) @ x + x, 1).sum(0)
    assert type(y) is Tagged
    assert_near(y, F.softmax(exact(x) @ exact(x) + exact(x), 1).sum(0), F32, half)


@pytest.mark.parametrize("reentrant", [True, pytest.param(False, marks=needs_torch(1, 11))])
@pytest.mark.parametrize("disabled", ["forward", "backward"])
def test_recomputation_has_the_casts_of_the_first_run(where, half, reentrant, disabled):
    seen, x = [], rand(where, 2, 2).requires_grad_()

    def product(x):
        seen.append((x @ x).dtype)
        return (x @ x).float()

    with casts.disable_casts() if disabled == "forward" else contextlib.nullcontext():
        y = recomputed(reentrant)(product, x).sum()
    with casts.disable_casts() if disabled == "backward" else contextlib.nullcontext():
        y.backward()
    assert seen == [F32 if disabled == "forward" else half] * 2
