"""The cast table, the switch, registration, and whole models under the casts."""

import contextlib
import copy
import inspect
import operator
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from apogee._runtime.versions import TORCH
from apogee.amp import _casts as casts
from apogee.amp._casts import recurrent
from support.compare import BF16, F16, F32, F64, exact, name_of
from support.machine import HAS_GPU, needs_torch, needs_torchscript, run_python


@pytest.fixture(autouse=True)
def restore_torch():
    yield
    casts.uninstall(forget_registrations=True)


@pytest.fixture(params=["cpu", "cuda"] if HAS_GPU else ["cpu"])
def where(request):
    return request.param


@pytest.fixture(params=[F16, BF16], ids=name_of)
def half(request, where):
    casts.install([where], request.param)
    return request.param


def rand(where, *shape, dtype=F32):
    return (torch.rand(shape) * 0.8 + 0.1).to(where, dtype)


def assert_near(got, want, dtype, precision=None, roundings=4):
    assert (got.dtype, got.shape) == (dtype, want.shape)
    allowed = roundings * torch.finfo(precision or dtype).eps * float(exact(want).abs().max())
    assert float((exact(got) - exact(want)).abs().max()) <= allowed


def in_float64(function, *tensors):
    with casts.disable_casts():
        return function(*map(exact, tensors))


def rows(*groups):
    """Expressions in a, b and c, each with the shapes of these."""
    cases = [(code, shapes) for shapes, codes in groups for code in codes.split(";")]
    return pytest.mark.parametrize("code, shapes", cases, ids=[code.strip() for code, _ in cases])


def expression(code):
    name = code.strip().split("(")[0]
    if name.startswith("F.") and not hasattr(F, name[2:]):
        pytest.skip(f"this torch has no {name}")
    return eval(f"lambda a, b=None, c=None: {code}")


M, V, B = (4, 4), (4,), (2, 4, 4)
CONVOLUTIONS = [
    ([(2, 2) + (3,) * n] * 2, ";".join(f"{m}.conv{t}{n}d(a, b)" for m in ("F", "torch") for t in ("", "_transpose")))
    for n in (1, 2, 3)
]


@rows(
    *CONVOLUTIONS,
    ([B, B, V], "F.conv_tbc(a, b, c); torch.conv_tbc(a, b, c)"),
    ([M, M, V], "F.linear(a, b, c); F.linear(a, weight=b, bias=c); torch.addmv(c, b, c); c.addmv(b, c)"),
    ([M, V], "torch.prelu(a, b); F.prelu(a, b); torch.mv(a, b); a.mv(b); torch.addr(a, b, b); a.addr(b, b)"),
    ([M, M], "torch.mm(a, b); a.mm(b); torch.matmul(a, b); a.matmul(b); a @ b; torch.addmm(a, a, b); a.addmm(a, b)"),
    ([B, B, M], "torch.bmm(a, b); a.bmm(b); torch.baddbmm(a, a, b); torch.addbmm(c, a, b); c.addbmm(a, b)"),
    ([B, B, M], "F.scaled_dot_product_attention(a, b, b, attn_mask=c)"),
)
def test_to_half(where, half, code, shapes):
    function, inputs = expression(code), [rand(where, *shape).requires_grad_() for shape in shapes]
    result = function(*inputs)
    assert_near(result, in_float64(function, *inputs), half)
    assert torch.autograd.grad(result.sum(), inputs[1])[0].dtype is F32


UNARY = "acos asin cosh erfinv exp expm1 log log10 log2 reciprocal rsqrt sinh tan norm prod std sum var"
PAIR_LOSSES = "poisson_nll hinge_embedding l1 mse multilabel_soft_margin smooth_l1 soft_margin huber"


def labels(like):
    return torch.arange(4, device=like.device)


@rows(
    ([M], ";".join(f"torch.{name}(a); a.{name}()" for name in UNARY.split())),
    ([M], "a.cumsum(0); torch.cumprod(a, 0); a.renorm(2, 0, 1); a.sum(1, True); a ** 2; 2 ** a; a.cpu()"),
    ([M], "F.softplus(a); F.softmin(a, 1); F.softmax(a, 1); F.log_softmax(a, dim=1); F.gelu(a); F.normalize(a)"),
    ([M], "F.layer_norm(a, V); F.rms_norm(a, V); F.group_norm(a, 1); nn.Softmax(1)(a); F.softmax(input=a, dim=1)"),
    ([M], "F.nll_loss(a, labels(a)); F.multi_margin_loss(a, labels(a)); F.cross_entropy(a, labels(a))"),
    ([M], "F.cross_entropy(a, labels(a), label_smoothing=0.2); F.multilabel_margin_loss(a, labels(a).repeat(4, 1))"),
    ([M, V], "F.cross_entropy(a, labels(a), b, ignore_index=1, reduction='none', label_smoothing=0.0)"),
    ([M, M], ";".join(f"F.{name}_loss(a, b)" for name in PAIR_LOSSES.split())),
    ([M, M], "F.kl_div(a, b, reduction='sum'); F.binary_cross_entropy_with_logits(a, b); F.cross_entropy(a, b)"),
    ([M, M], "torch.pow(a, b); a.dist(b); F.cosine_similarity(a, b); F.cosine_embedding_loss(a, b, labels(a) * 0 - 1)"),
    ([M, M, M], "F.triplet_margin_loss(a, b, c); F.margin_ranking_loss(a, b, c); F.gaussian_nll_loss(a, b, c)"),
    ([B], "F.interpolate(a, scale_factor=2.0); F.local_response_norm(a, 2)"),
    ([(6, 1, 4)], "F.ctc_loss(a, labels(a)[None, 1:3], [6], [2])"),
    ([(1, 1, 4, 4), (1, 2, 2, 2)], "F.grid_sample(a, b, align_corners=False)"),
)
def test_to_float(where, half, code, shapes):
    function, inputs = expression(code), [rand(where, *shape, dtype=half) for shape in shapes]
    assert_near(function(*inputs), in_float64(function, *inputs), F32, roundings=64)


@rows(
    *(([M, shape], "a + b; b + a; a - b; b - a; a * b; a / b; b / a; torch.add(a, b); a.mul(b)") for shape in (M, ())),
    ([M, ()], "torch.div(a, b); torch.atan2(a, b); torch.addcmul(a, a, b); a.addcdiv(a, b); a.add(other=b)"),
    ([(3,), (3,)], "torch.dot(a, b); a.cross(b, dim=0); torch.cat([a, b]); torch.stack((a, b))"),
    ([M, B], "F.bilinear(a, a, b); torch.bilinear(a, a, b, None)"),
)
def test_promotion(where, half, code, shapes):
    function, a, b = expression(code), rand(where, *shapes[0], dtype=half), rand(where, *shapes[1])
    assert_near(function(a, b), in_float64(function, a, b), F32, roundings=16)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_comparisons_see_float32_digits(where, half, name):
    a = torch.ones(1, device=where, dtype=half)
    for value in (1 - 1e-6, 1 + 1e-6):
        b = torch.tensor(value, device=where)
        assert getattr(operator, name)(a, b).item() == getattr(torch, name)(a, b).item()
        assert getattr(operator, name)(a, b).item() == getattr(operator, name)(1, value)
        assert not torch.equal(a, b[None])


@pytest.mark.parametrize("name", ["iadd", "isub", "imul", "itruediv", pytest.param("ipow", marks=needs_torch(1, 12))])
def test_augmented_assignment_writes_into_its_tensor(where, half, name):
    function, a, b = getattr(operator, name), rand(where, 4, dtype=half), rand(where, 4)
    want, result = in_float64(function, a.clone(), b), function(a, b)
    assert_near(a, want, half)
    if name == "ipow":
        assert_near(result, want, F32, roundings=16)
    else:
        assert result is a
    want = in_float64(function, b, a)
    assert function(b, a) is b
    assert_near(b, want, F32, roundings=16)


@rows(
    ([M], "a.square(); torch.square(a); torch.linalg.norm(a); torch.linalg.vector_norm(a); torch.nansum(a)"),
    ([M], "torch.var_mean(a)[0]; torch.cov(a); a.trace(); torch.cdist(a, -a); F.pairwise_distance(a, -a); F.pdist(a)"),
    ([M], "torch.fft.rfft(a).real; torch.linalg.svdvals(a); torch.linalg.matrix_norm(a)"),
)
def test_other_spellings_do_not_overflow(where, half, code, shapes):
    function, a = expression(code), (rand(where, *shapes[0]) * 60000).to(half)
    assert_near(function(a), in_float64(function, a), F32, roundings=64)


def test_writes_take_the_dtype_of_their_target(where, half):
    index, narrow = torch.tensor([1, 1], device=where), torch.ones(2, device=where, dtype=half)
    total = torch.full((2,), 2.0**-20, device=where)
    assert total.index_add(0, index, narrow).tolist() == [2**-20, 2 + 2**-20]
    assert total.index_add_(0, index, narrow) is total and total.tolist() == [2**-20, 2 + 2**-20]
    total[index - 1], narrow[index] = narrow, torch.full((2,), 3.0, device=where)
    assert (total.tolist(), narrow.tolist(), narrow.dtype) == ([1, 2 + 2**-20], [1, 3], half)
    assert narrow.square_() is narrow and narrow.tolist() == [1, 9]
    out = torch.empty(1, 1, device=where)
    assert torch.mm(narrow[None], total[:, None], out=out) is out and out.item() == pytest.approx(19 + 9 * 2**-20, 1e-7)


def test_a_sparse_product_runs_in_float32(where, half):
    links, x = torch.eye(4, device=where).to_sparse(), rand(where, 4, 4, dtype=half)
    for result in (torch.mm(links, x), torch.sparse.mm(links, x), torch.spmm(links, x)):
        assert_near(result, x, F32)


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


def test_stubs_for_cuda_functions_do_no_harm():
    code = """import torch
stub = torch.cuda.set_device = torch.cuda.synchronize = torch.cuda.empty_cache = lambda *args: None
from apex import amp
assert amp.initialize(torch.nn.Linear(2, 2), verbosity=0)(torch.ones(2)).dtype is torch.half
assert torch.cuda.synchronize is stub"""
    result = run_python("-c", code)
    assert result.returncode == 0, result.stderr


def test_in_place_methods(where, half):
    wide, narrow = rand(where, 4, 4), rand(where, 4, 4, dtype=half)
    want = in_float64(torch.addmm, wide, narrow, narrow)
    assert_near(wide.addmm_(narrow, narrow), want, F32, roundings=16)
    want = in_float64(torch.add, narrow, wide)
    assert_near(narrow.add_(wide), want, half)
    want = in_float64(torch.pow, wide, narrow)
    assert_near(wide.pow_(narrow), want, F32, roundings=64)
    for call in (narrow.exp_, lambda: torch.exp_(narrow)):
        with pytest.raises(NotImplementedError, match="exp_"):
            call()
    with casts.disable_casts():
        assert narrow.pow_(1) is narrow


def test_banned(where, half):
    p, target = rand(where, 4, dtype=half), rand(where, 4)
    with pytest.raises(NotImplementedError, match=r"amp does not work out-of-the-box with.*BCEWithLogitsLoss"):
        nn.BCELoss()(p, target)
    casts.install([where], half, allow_banned=True)
    assert_near(nn.BCELoss()(p, target), in_float64(F.binary_cross_entropy, p, target), F32, roundings=16)


def test_what_is_left_alone(where, half):
    x, out = rand(where, 4, 4), torch.empty(4, 4, device=where)
    other = BF16 if half is F16 else F16
    assert (x.double() @ x.double()).dtype is F64
    assert (x.to(half) + x.double()).dtype is F64
    assert x.to(other).sum().dtype is other
    assert x.long().sum().dtype is torch.int64
    assert (x.to(half) * x.to(half) + 1).dtype is half
    assert torch.mm(x, x, out=out) is out
    assert_near(out, exact(x) @ exact(x), F32)
    casts.install(["cpu" if where == "cuda" else "cuda"], half)
    assert (x @ x).dtype is F32


def test_uninstall_leaves_torch_as_found():
    def state():
        owners = (torch, F, torch.Tensor, torch._VF, nn.RNNBase)
        return [{k: v for k, v in vars(o).items() if callable(v)} for o in owners], F.softmax.__module__

    casts.install(["cpu"])  # lets torch finish its lazy imports
    casts.uninstall()
    before, mm = state(), torch.mm
    assert inspect.isbuiltin(mm) and "__add__" not in vars(torch.Tensor)
    casts.install(["cpu"])
    kept = torch.mm
    casts.install(["cpu"])
    assert casts.is_active() and torch.mm is kept and kept is not mm
    casts.uninstall()
    casts.uninstall()
    assert state() == before and not casts.is_active()
    assert kept(torch.ones(1, 1), torch.ones(1, 1)).dtype is F32


def test_disable_casts_nests_and_is_per_thread(where, half):
    x = rand(where, 2, 2)
    with pytest.raises(KeyError), casts.disable_casts(), ThreadPoolExecutor(1) as pool:
        with casts.disable_casts():
            pass
        assert (x @ x).dtype is F32
        assert pool.submit(lambda: x @ x).result().dtype is half
        raise KeyError
    assert (x @ x).dtype is half


def test_decorators(where, half):
    def dtypes(a, rest):
        return [t.dtype for t in (a, *rest)]

    narrow, weights = rand(where, 1, dtype=half), [nn.Parameter(rand(where, 1))]
    to_half, promote = casts.half_function(dtypes), casts.promote_function(dtypes)
    assert to_half(narrow, rest=weights) == promote(narrow, [narrow]) == [half, half]
    assert casts.float_function(dtypes)(narrow, (narrow,)) == promote(narrow, weights) == [F32, F32]
    assert (to_half.__name__, inspect.signature(to_half)) == ("dtypes", inspect.signature(dtypes))
    casts.uninstall()
    assert to_half(narrow, weights) == [half, F32]


def test_registration(where, half):
    class Holder:
        dtype_of = staticmethod(lambda t: t.dtype)

    x, space, stored = rand(where, 4, 4), types.SimpleNamespace(f=Holder.dtype_of), vars(Holder)["dtype_of"]
    casts.register_half_function(Holder, "dtype_of")
    assert Holder().dtype_of(x) is half
    casts.register_float_function(torch, "mm")
    casts.uninstall()
    assert vars(Holder)["dtype_of"] is stored
    casts.register_half_function(space, "f")
    assert space.f(x) is F32
    casts.install([where], half)
    assert space.f(x) is Holder.dtype_of(x) is half
    assert_near(torch.mm(x, x), exact(x) @ exact(x), F32)
    with pytest.raises(ValueError, match="No function named g in module"):
        casts.register_promote_function(space, "g")


def test_edited_lists_and_logging(capsys):
    from apex.amp.lists import torch_overrides

    torch_overrides.FP32_FUNCS.append("tanh")
    try:
        casts.install(["cpu"], verbose=True)
    finally:
        torch_overrides.FP32_FUNCS.remove("tanh")
    assert torch.tanh(torch.mm(torch.ones(1, 1), torch.ones(1, 1).half())).dtype is F32
    assert capsys.readouterr().out == "Float->Half (mm)\nHalf->Float (tanh)\n"


def test_no_stale_weights(where, half):
    layer, x = nn.Linear(2, 1, bias=False).to(where), torch.ones(1, 2, device=where)
    with torch.no_grad():
        layer(x)
    layer.weight.data.fill_(5)
    y = layer(x) + layer(2 * x)
    y.sum().backward()
    assert (y.dtype, y.item(), layer.weight.grad.tolist()) == (half, 30, [[3, 3]])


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


def test_subclasses_keep_their_class(where, half):
    class Tagged(torch.Tensor):
        pass

    x = rand(where, 4, 4)
    y = F.softmax(x.as_subclass(Tagged) @ x + x, 1).sum(0)
    assert type(y) is Tagged
    assert_near(y, F.softmax(exact(x) @ exact(x) + exact(x), 1).sum(0), F32, half)
