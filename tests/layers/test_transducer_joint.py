import pytest
import torch

import transducer_joint_cuda
from apex import amp
from apex.contrib.transducer import TransducerJoint
from apex.contrib.transducer._transducer_ref import transducer_joint_reference
from apex.contrib.transducer.transducer import TransducerJointFunc
from apogee._runtime.tensors import is_on_host
from apogee.testing import gradgradcheck
from support.compare import BF16, F32, F64, FLOATS, assert_rounded, assert_same, exact, name_of
from support.machine import needs_torch

layouts = pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
VALID = torch.zeros(4, 5, 3, dtype=torch.bool)
VALID[0, :5, :2] = VALID[2, :2, :3] = VALID[3, :1, :1] = True


def inputs(device, dtype=F32):
    f, g = (torch.randn(4, 8, size).to(device, dtype).transpose(1, 2).requires_grad_() for size in (5, 3))
    f_len, g_len = torch.tensor([[5, 0, 2, 1], [2, 3, 3, 1]], dtype=torch.int32, device=device)
    return [f, g, f_len, g_len, (f_len * g_len).cumsum(0), 17]


def results(function, args):
    h = function(*args)
    grad = torch.linspace(-1, 1, h.numel()).view(h.shape).to(h)
    return (h, *torch.autograd.grad(h, args[:2], grad))


def padded(tensor, packed):
    result = torch.zeros(4, 5, 3, 8, dtype=F64)
    result[VALID] = exact(tensor) if packed else exact(tensor)[VALID]
    return result


@layouts
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("relu, dropout", [(False, False), (True, False), (True, True)])
def test_matches_the_definition(device, dtype, packed, relu, dropout):
    joint = TransducerJoint(packed, relu, dropout, dropout_prob=0.3, probe_mask=True)
    args = inputs(device, dtype)
    h = joint(*args)
    grad = torch.randn(h.shape).to(h)
    kept = grad.clone()
    got = (h, *torch.autograd.grad(h, args[:2], grad))
    mask = padded(joint.mask_probe[0], packed) if dropout else None
    f, g = (exact(tensor).requires_grad_() for tensor in args[:2])
    want = transducer_joint_reference(f, g, padded(grad, packed), *args[2:4], packed, relu, dropout, 0.3, mask)
    for mine, theirs in zip(got, want):
        assert mine.dtype == dtype
        assert_rounded(mine, theirs)
    assert_same(grad, kept)


def test_dropout_rate_and_evaluation(device):
    joint, length = TransducerJoint(dropout=True, dropout_prob=0.25, probe_mask=True), torch.tensor([30], device=device)
    args = (torch.ones(1, 30, 50, device=device), torch.full((1, 30, 50), 2.0, device=device), length, length)
    h = joint(*args)
    assert joint.mask_probe[0].dtype == torch.uint8 and torch.allclose(h, 4.0 * joint.mask_probe[0])
    assert abs(float(h.mean()) - 3) < 0.05
    assert (joint.eval()(*args) == 3).all() and len(joint.mask_probe) == 1


@layouts
def test_second_derivatives(packed):
    f, g, *rest = inputs("cpu", F64)
    assert gradgradcheck(lambda *x: TransducerJoint(packed, True)(*x, *rest) ** 2, (f, g), fast_mode=True)


@needs_torch(1, 11)
@layouts
def test_batched_gradients(device, packed):
    args = inputs(device)
    h = TransducerJoint(packed, True)(*args)
    grads = torch.randn(2, *h.shape, device=device)
    (got,) = torch.autograd.grad(h, args[0], (grads,), retain_graph=True, is_grads_batched=True)
    assert_rounded(got, exact(torch.stack([torch.autograd.grad(h, args[0], g, retain_graph=True)[0] for g in grads])))


@layouts
def test_the_function_and_the_extension(device, packed):
    args, probe = inputs(device), []
    want = results(TransducerJoint(packed, relu=True), args)
    assert_same(
        results(lambda *a: TransducerJointFunc.apply(*a[:4], packed, True, False, *a[4:], 1, 4, 0, probe), args), want
    )
    h, mask = transducer_joint_cuda.forward(*args[:5], args[4][-1], 1, packed, True, False, 0.0, 4)
    grad = torch.linspace(-1, 1, h.numel()).view(h.shape).to(h)
    assert_same([h, *transducer_joint_cuda.backward([grad, mask], *args[2:5], 5, 3, packed, 1.0)], want)
    assert_same(probe, [mask])
    assert not h.requires_grad


@pytest.mark.parametrize(
    "name, position, value, packed",
    [("f_len", 2, 6, False), ("g_len", 3, -1, False), ("g_len", 3, 99, True), ("batch_offset", 4, 99, True)],
)
def test_values_out_of_range_raise_or_give_nan(device, name, position, value, packed, monkeypatch):
    args, joint = inputs(device), TransducerJoint(packed, True, True, dropout_prob=0.5)
    args[position][2] = value
    if is_on_host(args[2]):
        with pytest.raises(RuntimeError, match=name):
            joint(*args)
    monkeypatch.setattr("apogee._runtime.tensors._HOST", None)
    assert all(result.isnan().all() for result in results(joint, args))


def test_bad_arguments_are_named():
    f, g, *rest = inputs("cpu")
    for name, args in [("f", (f[0], g, *rest)), ("g", (f, g[..., :1], *rest)), ("g", (f, g.double(), *rest))]:
        with pytest.raises(RuntimeError, match=f"^{name} "):
            TransducerJoint()(*args)
    for count, name in [(2, "batch_offset"), (3, "packed_batch")]:
        with pytest.raises((ValueError, RuntimeError), match=name):
            TransducerJoint(pack_output=True)(f, g, *rest[:count])
    with pytest.raises(NotImplementedError):
        TransducerJoint(relu=True, opt=0)


@needs_torch(2, 4)
@layouts
def test_compiles_whole(packed):
    args, joint = inputs("cpu"), TransducerJoint(packed, True, True, dropout_prob=0.0)

    def function(f, g, f_len, g_len, offsets, rows):
        return TransducerJointFunc.apply(f, g, f_len, g_len, packed, True, False, offsets, rows, 1, 4, 0.0, None)

    torch._dynamo.reset()
    for form in (joint, function):
        got = results(torch.compile(form, backend="aot_eager", fullgraph=True), args)
        torch.testing.assert_close(got, results(joint, args))


@layouts
def test_o1_changes_nothing(device, packed):
    args, joint = inputs(device, BF16), TransducerJoint(packed, True)
    want = results(joint, args)
    amp.initialize(torch.nn.Linear(1, 1).to(device), opt_level="O1", verbosity=0)
    assert_same(results(joint, args), want)
