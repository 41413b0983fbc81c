"""Whatever a program does with a patched head's logits gives what it gives with real ones."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import apogee
from support.compare import BF16, F64, assert_rounded, assert_same, exact
from support.machine import needs_torch
from support.norms import results

pytestmark = needs_torch(2, 1)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def written_through_a_view(z, y):
    scaled = z * 2
    z.view(-1, 7)[:, 0] = 1.0
    return cross_entropy(z.view(-1, 7), y.view(-1)) + scaled.sum()


def hooked(z, y):
    z.register_hook(lambda grad: 3 * grad)
    return cross_entropy((z / 2).view(-1, 7), y.view(-1))


def read_without_gradients_first(z, y):
    with torch.no_grad():
        peak = z.max()
    return z.square().sum() / peak


def written_before_a_function(z, y):
    z.div_(0.7)
    z[..., 0] = -9.0
    return Doubled.apply(z).sin().sum()


def hooked_before_a_function(z, y):
    z.sum(), z.register_hook(lambda grad: 3 * grad)
    return Doubled.apply(z).sin().sum()


def hooked_at_its_node(z, y):
    z.grad_fn.register_prehook(lambda grads: (3 * grads[0],))
    return cross_entropy(z.view(-1, 7), y.view(-1))


def reshaped_in_place(z, y):
    z.transpose_(0, 1)
    return z.sum() * z.shape[0]


FUSED = {
    "flat": lambda z, y: cross_entropy(z.view(-1, z.size(-1)), y.view(-1)),
    "module": lambda z, y: nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1)(z.flatten(0, 1), y.flatten()),
    "shifted": lambda z, y: cross_entropy(z[..., :-1, :].contiguous().reshape(4, -1), y[:, 1:].reshape(-1)),
    "capped": lambda z, y: cross_entropy((torch.tanh(3 * z / 2) * 0.5).view(6, 7), y.view(-1), ignore_index=2),
    "weighted_rows": lambda z, y: (cross_entropy(z.view(6, 7), y.view(-1), reduction="none") * y.view(-1)).sum(),
}
READ = {
    "class_weights": lambda z, y: cross_entropy(z.view(6, 7), y.view(-1), torch.arange(7).to(z)),
    "classes_second": lambda z, y: cross_entropy(z.transpose(1, 2), y),
    "fewer_classes": lambda z, y: cross_entropy(z[..., :5].reshape(6, 5), y.view(-1) % 5),
    "negated": lambda z, y: cross_entropy((z * -1).view(6, 7), y.view(-1)),
    "both": lambda z, y: FUSED["flat"](z, y) + z.logsumexp(-1).square().mean(),
    "own_function": lambda z, y: Doubled.apply((z / 3).tanh()).sin().sum(),
    "in_a_list": lambda z, y: torch.cat([z, z * 2]).cos().sum(),
    "written_through_a_view": written_through_a_view,
    "hooked": hooked,
    "written_before_a_function": written_before_a_function,
    "hooked_before_a_function": hooked_before_a_function,
    "hooked_at_its_node": hooked_at_its_node,
    "reshaped_in_place": reshaped_in_place,
    "read_without_gradients_first": read_without_gradients_first,
}


def heads(device, dtype=F64):
    stock = nn.Linear(4, 7).to(device, dtype)
    patched = copy.deepcopy(stock)
    assert apogee.patch(patched, head=patched).applied == [""]
    return stock, patched, torch.randn(2, 3, 4).to(device, dtype), torch.randint(7, (2, 3), device=device)


@pytest.mark.parametrize("name", {**FUSED, **READ})
def test_losses_and_gradients(device, name):
    (stock, patched, x, y), loss, seen = heads(device), {**FUSED, **READ}[name], []
    dy = torch.tensor(1.5, device=device)
    got = results(patched, x, dy, lambda x: loss(seen.append(patched(x)) or seen[0], y))
    for mine, want in zip(got, results(stock, x, dy, lambda x: loss(stock(x), y))):
        assert_rounded(mine, exact(want), operations=64)
    assert (seen[0]._plain is None) == (name in FUSED)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_late_read_gives_the_old_logits(device, autocast):
    stock, patched, x, y = heads(device, torch.float32)
    with torch.autocast(device.type, BF16, autocast):
        wanted, logits = stock(x), patched(x)
        loss = FUSED["flat"](logits.float(), y)
    assert (logits.shape, logits.dtype, logits.device, loss.dtype) == (wanted.shape, wanted.dtype, x.device, x.dtype)
    loss.backward()
    torch.optim.SGD(patched.parameters(), lr=1.0).step()
    assert logits.tolist() == wanted.tolist()
    assert_same(pickle.loads(pickle.dumps(logits)), wanted)


@needs_torch(2, 8)
@pytest.mark.parametrize("loss", [FUSED["flat"], READ["both"]], ids=["fusable", "read"])
def test_logits_that_are_given_to_a_checkpoint(loss):
    (stock, patched, x, y), dy = heads("cpu"), torch.tensor(1.5)

    def checkpointed(x):
        logits = patched(x)
        return checkpoint(loss, logits, y, use_reentrant=False) + 0 * logits.argmax()

    for mine, want in zip(results(patched, x, dy, checkpointed), results(stock, x, dy, lambda x: loss(stock(x), y))):
        assert_rounded(mine, exact(want), operations=64)


def test_a_gradient_that_would_miss_a_part_raises():
    _, patched, x, y = heads("cpu")
    logits = patched(x)
    with pytest.raises(RuntimeError, match="does not pass through them"):
        torch.autograd.grad(FUSED["flat"](logits, y) + logits.sum(), logits)
    logits = patched(x)
    with pytest.raises(RuntimeError, match="does not pass through them"):
        FUSED["flat"](logits, y).backward(inputs=[logits])
        _ = logits.grad
    logits = patched(x)
    logits[0].mul_(2)
    with pytest.raises(RuntimeError, match="after a write to a view"):
        Doubled.apply(logits).sum().backward()


def test_what_cannot_be_right_raises():
    _, patched, x, y = heads("cpu")
    logits = patched.requires_grad_(False)(x.requires_grad_())
    FUSED["flat"](logits, y)
    with pytest.raises(RuntimeError, match="does not pass through them"):
        logits.retain_grad()
    patched.weight.mul_(2)
    with pytest.raises(RuntimeError, match="can no longer be computed"):
        logits.sum()


def test_ordinary_logits_in_evaluation_and_under_hooks():
    _, patched, x, _ = heads("cpu")
    assert type(patched.eval()(x)) is torch.Tensor
    patched.train().register_forward_hook(lambda *_: None)
    assert type(patched(x)) is torch.Tensor


@needs_torch(2, 4)
@pytest.mark.filterwarnings("ignore")
def test_a_loss_that_is_compiled_alone():
    stock, patched, x, y = heads("cpu")
    loss = torch.compile(FUSED["flat"], backend="aot_eager")
    assert_rounded(loss(patched(x), y), exact(FUSED["flat"](stock(x), y)))


def test_apexs_ddp_may_hook_the_logits_after_the_loss():
    from apogee.distributed._watch import follow_outputs

    stock, patched, x, y = heads("cpu")
    logits, reached = patched(x), nn.Module()
    loss = FUSED["flat"](logits, y)
    follow_outputs({"loss": loss, "logits": logits}, reached.eval)
    loss.backward()
    FUSED["flat"](stock(x), y).backward()
    assert_rounded(patched.weight.grad, exact(stock.weight.grad), operations=64)
    assert logits._plain is None and not reached.training
