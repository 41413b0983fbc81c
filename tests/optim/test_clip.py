import math

import pytest
import torch
from torch import nn

from apex.contrib.clip_grad import clip_grad_norm_
from apogee._multi_tensor import jobs
from apogee._multi_tensor.plan import Plan
from support import formulas
from support.compare import BF16, F16, F32, F64, FLOATS, assert_rounded, assert_same, exact, name_of, snapshot
from support.machine import grad_scaler, needs_torch
from support.optimizers import make_params, set_grads


def with_grads(*grads):
    """Stand-ins for parameters, since torch restricts what may be assigned to `.grad`."""
    return [type("Holder", (), {"grad": grad})() for grad in grads]


@pytest.mark.parametrize("order", [2, 1, "inf", 3.5])
@pytest.mark.parametrize("dtypes", [*([dtype] for dtype in FLOATS), [F32, F16, BF16]], ids=name_of)
@pytest.mark.parametrize("limit", [0.5, 1e6])
def test_norm_and_gradients(device, dtypes, order, limit):
    params = [p for dtype in dtypes for p in make_params(device, dtype, [(3,), (0,), (8200,), (4, 5)])]
    set_grads(params, 0, absent=[0])
    grads = [exact(param.grad) for param in params[1:]]
    norm = clip_grad_norm_(iter(params), limit, order)
    assert (norm.dtype, norm.device) == (F64 if dtypes == [F64] else F32, device)
    assert_rounded(norm, formulas.total_norm(grads, float(order)))
    for param, want in zip(params[1:], formulas.clipped(grads, limit, float(order))):
        assert_rounded(param.grad, want)


def test_float16_gradients_whose_norm_float16_cannot_hold(device):
    param = torch.zeros(10000, dtype=F16, device=device)
    param.grad = torch.full_like(param, 1000.0)
    assert clip_grad_norm_(param, 1.0).item() == pytest.approx(1e5, rel=1e-6)
    assert_same(param.grad, torch.full_like(param, 0.01))


def test_no_gradients():
    assert_same(clip_grad_norm_(make_params("cpu"), 1.0), torch.tensor(0.0))


@pytest.mark.parametrize("order", [2, "inf"])
def test_a_non_finite_norm_raises_on_request_and_spreads_otherwise(device, order):
    grads = [torch.tensor([1.0, math.nan], device=device), torch.ones(2, device=device)]
    with pytest.raises(RuntimeError, match="is non-finite, so it cannot be clipped"):
        clip_grad_norm_(with_grads(*grads), 0.1, order, error_if_nonfinite=True)
    assert grads[1].tolist() == [1, 1]
    assert clip_grad_norm_(with_grads(*grads), 0.1, order).isnan() and grads[1].isnan().all()


def test_nothing_is_written_when_nothing_needs_clipping(device, request):
    if request.node.callspec.id in ("portable_unread", "gpu_portable"):
        pytest.skip("without reading the norm, torch's operators have to multiply by 1")
    signalling_nan = torch.tensor([0x7F800001], dtype=torch.int32, device=device)  # any product would change its bits
    Plan([[signalling_nan.view(F32)]], written=[0]).run(jobs.scale, torch.ones((), device=device))
    assert signalling_nan.item() == 0x7F800001


class Wrapper(torch.Tensor):
    """A tensor without storage of its own."""

    @staticmethod
    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        from torch.utils._pytree import tree_map

        unwrapped = tree_map(lambda x: x.inner if isinstance(x, cls) else x, (args, kwargs or {}))
        result = function(*unwrapped[0], **unwrapped[1])
        return tree_map(lambda x: cls(x) if isinstance(x, torch.Tensor) else x, result)


class Tagged(torch.Tensor):
    """Like MONAI's MetaTensor: real storage, and its own `__torch_function__`."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


def uncoalesced(x):
    sparse = (x / 2).to_sparse()
    return torch.sparse_coo_tensor(sparse.indices().repeat(1, 2), sparse.values().repeat(2), x.shape)


@pytest.mark.parametrize(
    "disguise, reveal",
    [
        pytest.param(
            Wrapper, lambda x: x.inner if isinstance(x, Wrapper) else x, id="wrapper", marks=needs_torch(1, 13)
        ),
        pytest.param(lambda x: x.as_subclass(Tagged), lambda x: x.as_subclass(torch.Tensor), id="subclass"),
        pytest.param(lambda x: x.t().contiguous().t(), None, id="transposed"),
        pytest.param(lambda x: x.repeat_interleave(2, 1)[:, ::2], None, id="strided"),
        pytest.param(uncoalesced, lambda x: x.to_dense() if x.is_sparse else x, id="sparse"),
        pytest.param(lambda x: x.to_sparse_csr(), torch.Tensor.to_dense, id="csr", marks=needs_torch(2, 0)),
        pytest.param(lambda x: x * 1j, lambda x: x.imag if x.is_complex() else x, id="complex"),
        pytest.param(lambda x: x.to("cpu"), None, id="cpu"),
    ],
)
@pytest.mark.parametrize("order", [2, "inf"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_unusual_gradients_beside_ordinary_ones(device, mixed_paths, disguise, reveal, order):
    plain, odd = torch.randn(5, device=device), torch.randn(3, 4, device=device)
    before, reveal = [exact(plain), exact(odd)], reveal or (lambda x: x)
    odd = disguise(odd)
    layout = odd.layout
    norm = clip_grad_norm_(with_grads(plain, odd), 0.5, order)
    assert_rounded(reveal(norm), formulas.total_norm(before, float(order)))
    for got, want in zip([plain, reveal(odd)], formulas.clipped(before, 0.5, float(order))):
        assert_rounded(got, want)
    assert odd.layout == layout


@needs_torch(1, 13)
def test_autograds_immutable_zeros(device, mixed_paths):
    plain = torch.tensor([3.0, 4.0], device=device)
    assert clip_grad_norm_(with_grads(torch._efficientzerotensor(3, device=device), plain), 1.0).item() == 5
    assert plain.tolist() == pytest.approx([0.6, 0.8])


@needs_torch(2, 0)
def test_meta_gradients():
    norm = clip_grad_norm_(with_grads(torch.ones(3, device="meta"), torch.ones(5000, device="meta")), 1.0)
    assert (norm.device.type, norm.shape) == ("meta", ())


@needs_torch(2, 0)
def test_functional_gradients():
    grad = torch.tensor([3.0, 4.0])
    assert torch.func.functionalize(lambda x: clip_grad_norm_(with_grads(x), 1.0))(grad).item() == 5
    assert grad.tolist() == pytest.approx([0.6, 0.8])


@needs_torch(2, 0)
def test_gradients_inside_vmap():
    grads = torch.tensor([[3.0, 4.0], [0.3, 0.4]])
    assert torch.vmap(lambda x: clip_grad_norm_(with_grads(x), 1.0))(grads).tolist() == pytest.approx([5, 0.5])
    assert grads.flatten().tolist() == pytest.approx([0.6, 0.8, 0.3, 0.4])


def test_an_expanded_gradient_is_named_before_anything_is_written():
    good = torch.full((2,), 9.0)
    with pytest.raises(RuntimeError, match=r"parameters\[2\].grad cannot be written"):
        clip_grad_norm_(with_grads(None, good, torch.ones(1).expand(3)), 1.0)
    assert good.tolist() == [9, 9]


@needs_torch(2, 4)
def test_it_compiles_without_a_break():
    params = make_params("cpu")
    set_grads(params, 0)
    grads = [exact(param.grad) for param in params]
    norm = torch.compile(lambda: clip_grad_norm_(params, 0.5), fullgraph=True, backend="aot_eager")()
    assert_rounded(norm, formulas.total_norm(grads))
    assert_rounded(params[2].grad, formulas.clipped(grads, 0.5)[2])


def test_the_loop_of_monais_dints(device):
    model = nn.Sequential(nn.Conv3d(1, 2, 3), nn.InstanceNorm3d(2, affine=True)).to(device)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1.0), grad_scaler(device, init_scale=16.0)
    before = snapshot(list(model.parameters()))
    with torch.autocast(device.type):
        loss = (model(torch.randn(1, 1, 5, 5, 5, device=device)).float() - 3).square().mean()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    assert clip_grad_norm_(model.parameters(), 0.5) > 1
    scaler.step(optimizer)
    moved = formulas.total_norm([exact(new) - exact(old) for new, old in zip(model.parameters(), before)])
    assert moved.item() == pytest.approx(0.5, rel=1e-5)
