"""The cast table, the switch, and registration."""

import inspect
import operator
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from apogee.amp import _casts as casts
from support.casts import assert_near, in_float64, rand
from support.compare import BF16, F16, F32, F64, exact
from support.machine import needs_torch, run_python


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
