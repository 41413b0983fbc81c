import itertools
from math import inf, nan

import pytest
import torch

import transducer_loss_cuda
from apex import amp
from apex.contrib.transducer import TransducerLoss
from apex.contrib.transducer._transducer_ref import transducer_loss_reference
from apex.contrib.transducer.transducer import TransducerLossFunc
from apogee._runtime.tensors import is_on_host
from support.compare import BF16, F16, F32, F64, FLOATS, assert_rounded, assert_same, exact, name_of
from support.machine import needs_torch

BLANK = 2
layouts = pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])


class Batch:
    def __init__(self, device, dtype=F32, packed=False, f_len=(3, 1, 2), y_len=(1, 3, 0), classes=6):
        shape = (len(f_len), max(f_len), max(y_len) + 1)
        self.packed, self.device = packed, device
        self.logits = torch.randn(*shape, classes).to(dtype)
        self.label = torch.randint(classes, (shape[0], shape[2] - 1), dtype=torch.int32).to(device)
        self.label[0, :1] = BLANK
        self.f_len, self.y_len = torch.tensor([f_len, y_len], dtype=torch.int32, device=device)
        self.offsets = (self.f_len * (self.y_len + 1)).cumsum(0)
        self.grad = torch.linspace(-1, 2, shape[0]).to(device, dtype)
        self.valid = torch.zeros(shape, dtype=torch.bool)
        for b in range(shape[0]):
            self.valid[b, : f_len[b], : y_len[b] + 1] = True

    def lay_out(self, padded):
        return padded[self.valid] if self.packed else padded

    def leaf(self):
        return self.lay_out(self.logits).to(self.device, copy=True).requires_grad_()

    def loss(self, x, **options):
        args = (self.label, self.f_len, self.y_len, BLANK, self.offsets, self.valid.shape[1])
        return TransducerLoss(packed_input=self.packed)(x, *args, **options)

    def results(self, function=None, x=None):
        x = self.leaf() if x is None else x
        loss = (function or self.loss)(x)
        return loss, torch.autograd.grad(loss, x, self.grad)[0]

    def reference(self, dtype):
        x = self.logits.to(dtype, copy=True).requires_grad_()
        alpha, beta, x_grad, loss = transducer_loss_reference(
            x=x, label=self.label, f_len=self.f_len, y_len=self.y_len, blank_idx=BLANK, loss_grad=self.grad.cpu()
        )
        return [exact(tensor) for tensor in (loss, self.lay_out(x_grad), alpha, beta)]

    def over_all_alignments(self, scores):
        losses = []
        for score, labels, frames, count in zip(scores, self.label.tolist(), self.f_len.tolist(), self.y_len.tolist()):
            paths = []
            for emissions in itertools.combinations(range(frames + count - 1), count):
                t = u = total = 0
                for step in range(frames + count):
                    total = total + score[t, u, labels[u] if step in emissions else BLANK]
                    t, u = (t, u + 1) if step in emissions else (t + 1, u)
                paths.append(total)
            losses.append(-torch.stack(paths).logsumexp(0))
        return torch.stack(losses)

    def truth(self):
        x = exact(self.logits).requires_grad_()
        loss = self.over_all_alignments(x.log_softmax(-1))
        return loss.detach(), self.lay_out(torch.autograd.grad(loss, x, exact(self.grad))[0])


def assert_all_rounded(got, want, operations=64):
    for mine, theirs in zip(got, want):
        assert_rounded(mine, theirs, operations=operations)


@pytest.mark.parametrize("dtype, packed", list(zip(FLOATS, (False, True, False, True))), ids=name_of)
def test_loss_and_gradient_sum_over_all_alignments(device, dtype, packed):
    batch = Batch(device, dtype, packed)
    want, grad = batch.truth(), batch.grad.clone()
    batch.logits = batch.logits.double().masked_fill(~batch.valid[..., None], nan).to(dtype)
    batch.label[2] = -100
    got = batch.results()
    assert got[0].dtype == got[1].dtype == dtype
    assert_all_rounded(got, want)
    assert_same(batch.grad, grad)


@pytest.mark.parametrize("dtype", [F16, F64], ids=name_of)
def test_the_reference_sums_over_all_alignments(dtype):
    batch = Batch(torch.device("cpu"), dtype, f_len=(4, 2), y_len=(3, 1))
    assert_all_rounded([value.to(dtype) for value in batch.reference(dtype)[:2]], batch.truth())


def test_alpha_and_beta(device):
    batch, sums = Batch(device, F64, True, f_len=(4, 2), y_len=(4, 3)), []
    got = batch.results(lambda x: batch.loss(x, debug_list=sums))
    assert len(sums) == 2
    assert_all_rounded([*got, *sums], batch.reference(F64))


def test_lattices_of_several_strips(device):
    batch = Batch(device, F64, True, f_len=(3, 1, 10), y_len=(259, 128, 127))
    got = batch.results()
    assert_all_rounded(got, batch.reference(F64), operations=2**15)  # the exponents' terms reach 600
    assert_same(batch.results(), got)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_every_way_of_launching_the_rows(gpu, dtype):
    for classes in (7, 29, 64, 520, 1024, 1025, 4100, 8193, 16384, 16392):
        batch = Batch(gpu, dtype, True, classes=classes)
        assert_all_rounded(batch.results(), batch.truth(), operations=256)  # the exponents' terms reach 40


def test_long_paths_gather_no_roundings(device):
    batch = Batch(device, BF16, f_len=(60,), y_len=(12,))
    got, want = exact(batch.results()[1]), batch.reference(F64)[1]
    assert (got - want).norm() < 1.1 * (exact(want.to(BF16)) - want).norm()


def test_forbidden_classes_and_large_logits(device):
    batch = Batch(device, f_len=(3,), y_len=(2,))
    batch.logits += 10000
    batch.logits[0, 1, 1, :4], batch.label[0, 1] = -inf, 5
    assert_all_rounded(batch.results(), batch.truth())


def test_any_strides_and_integer_dtypes(device):
    batch = Batch(device, f_len=(2, 3), y_len=(2, 1))
    batch.grad = torch.ones((), device=device).expand(2)
    batch.label = batch.label.long().t().contiguous().t()
    batch.f_len, batch.y_len = torch.stack([batch.f_len, batch.y_len], 1).long().unbind(1)
    x = batch.leaf().transpose(0, 3).contiguous().transpose(0, 3)
    assert_all_rounded(batch.results(x=x), batch.truth())


def test_no_labels_and_no_samples(device):
    batch = Batch(device, f_len=(2, 1), y_len=(0, 0))
    assert_all_rounded(batch.results(), batch.truth())
    x = batch.leaf()[:0]
    loss = TransducerLoss()(x, batch.label[:0], batch.f_len[:0], batch.y_len[:0], BLANK)
    assert loss.shape == (0,) and torch.autograd.grad(loss.sum(), x)[0].shape == x.shape


def test_spare_packed_rows_get_no_gradient(device):
    batch = Batch(device, F64, True)
    loss, x_grad = batch.results(x=torch.nn.functional.pad(batch.leaf(), (0, 0, 0, 2), value=nan))
    assert_all_rounded([loss, x_grad[:-2]], batch.truth())
    assert not x_grad[-2:].any()


@layouts
def test_second_derivatives(device, packed):
    batch = Batch(device, F64 if packed else F32, packed)
    x, exact_x = batch.leaf(), exact(batch.logits).requires_grad_()
    results = []
    for leaf, loss in [(x, batch.loss(x)), (exact_x, batch.over_all_alignments(exact_x.log_softmax(-1)))]:
        (first,) = torch.autograd.grad(loss.square().sum(), leaf, create_graph=True)
        results.append(torch.autograd.grad(first.square().sum(), leaf)[0])
    assert_rounded(results[0], batch.lay_out(results[1]), operations=256)


@pytest.mark.parametrize(
    "name, value",
    [("label", 6), ("label", -1), ("f_len", 0), ("f_len", 2**30), ("y_len", -1), ("y_len", 4), ("offsets", 2**40)],
)
def test_values_out_of_range_raise_or_give_nan(device, name, value, monkeypatch):
    batch = Batch(device, F64 if name == "offsets" else F32, name == "offsets", f_len=(2, 1), y_len=(1, 3))
    want = batch.truth()[0]
    getattr(batch, name)[1] = value
    if is_on_host(batch.label):
        with pytest.raises(RuntimeError, match=name.rstrip("s")):
            batch.results()
    monkeypatch.setattr("apogee._runtime.tensors._HOST", None)
    loss, x_grad = batch.results()
    assert_rounded(loss[:1], want[:1])
    assert loss[1].isnan() and x_grad.isnan().any() and x_grad[0].isfinite().all()


def test_bad_arguments_are_named():
    batch = Batch(torch.device("cpu"))
    good = dict(x=batch.leaf(), label=batch.label, f_len=batch.f_len, y_len=batch.y_len, blank_idx=0)
    bad = dict(
        x=batch.logits[0], label=batch.label[:, 1:], f_len=batch.f_len.float(), y_len=batch.y_len[1:], blank_idx=6
    )
    for name, value in bad.items():
        with pytest.raises(RuntimeError, match="^" + name):
            TransducerLoss()(**{**good, name: value})
    with pytest.raises(ValueError, match="batch_offset"):
        TransducerLoss(packed_input=True)(**good)


def test_the_function_and_the_extension(device):
    batch = Batch(device, F64, True, f_len=(2, 2), y_len=(2, 0))
    lengths, frames, want = (batch.f_len, batch.y_len), batch.f_len.max(), batch.reference(F64)
    args = (batch.label, *lengths, batch.offsets, frames, BLANK)
    assert_all_rounded(batch.results(lambda x: TransducerLossFunc.apply(x, *args, True, None, 1, True)), want)
    x = batch.leaf()
    scores = x.log_softmax(-1)
    alpha, beta, loss = transducer_loss_cuda.forward(scores, *args, 1, True)
    args = (scores, batch.grad, alpha, beta, *lengths, batch.label, batch.offsets, frames, BLANK, 1)
    fused, plain = (transducer_loss_cuda.backward(*args, fuse, True) for fuse in (True, False))
    assert not loss.requires_grad and not fused.requires_grad
    assert_all_rounded([loss, fused, alpha, beta], want)
    assert_rounded(torch.autograd.grad(scores, x, plain)[0], want[1], operations=64)


@needs_torch(2, 4)
def test_compiles_whole(device):
    batch = Batch(device, f_len=(2, 1), y_len=(1, 2))
    torch._dynamo.reset()
    assert_all_rounded(batch.results(torch.compile(batch.loss, backend="aot_eager", fullgraph=True)), batch.truth())


@needs_torch(2, 0)
def test_torch_func():
    batch = Batch(torch.device("cpu"), F64)
    got = torch.func.grad(lambda x: batch.loss(x) @ batch.grad)(batch.logits)
    assert_rounded(got, batch.truth()[1], operations=64)


@pytest.mark.parametrize("dtype, packed", [(F16, False), (F64, True)], ids=name_of)
def test_o1_changes_nothing(device, dtype, packed):
    batch = Batch(device, dtype, packed, f_len=(2,), y_len=(1,))
    want = batch.results()
    amp.initialize(torch.nn.Linear(1, 1).to(device), opt_level="O1", verbosity=0)
    assert_same(batch.results(), want)
