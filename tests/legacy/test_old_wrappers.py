"""The FP16_Optimizers of `apex.optimizers` and `apex.contrib.optimizers`."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn

from apex import optimizers
from apex.contrib import optimizers as contrib
from apex.contrib.optimizers.fused_sgd import FusedSGD
from support import formulas
from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same, exact, snapshot
from support.old_optimizers import OldAdam, randoms

ADAM = dict(lr=0.01, betas=(0.8, 0.9), eps=0.05, weight_decay=0.2)


class OwnStep(contrib.FusedAdam):
    def step(self, closure=None, **lists):
        self.defaults["calls"] = self.defaults.get("calls", 0) + 1
        super().step(closure, **lists)


PAIRS = {
    "flat": (optimizers.FP16_Optimizer, optimizers.FusedAdam),
    "flat, contrib Adam": (optimizers.FP16_Optimizer, contrib.FusedAdam),
    "contrib": (contrib.FP16_Optimizer, contrib.FusedAdam),
    "contrib, own step": (contrib.FP16_Optimizer, OwnStep),
}
BOTH = pytest.mark.parametrize("kind", ["flat", "contrib"])


def weights(device="cpu", dtype=F16):
    return [nn.Parameter(each) for each in randoms(device, dtype)]


def wrap(kind, params, *arguments, **options):
    wrapper, inner = PAIRS[kind]
    groups = [{"params": params[:2]}, {"params": []}, {"params": params[2:]}]
    return wrapper(inner(groups, max_grad_norm=1.0, **ADAM, **options), *arguments)


def masters(optimizer):
    return torch.cat([param.detach().flatten() for group in optimizer.param_groups for param in group["params"]])


def train(optimizer, seed, reference=None, without=()):
    params = [param for group in optimizer.fp16_groups for param in group]
    torch.manual_seed(seed)
    optimizer.zero_grad()
    used = [param for index, param in enumerate(params) if index not in without]
    optimizer.backward(sum((param.double() * torch.randn(param.shape).to(param.device) / 8).sum() for param in used))
    if reference is not None:
        reference.step([[p.grad for p in params[:2]], [p.grad for p in params[2:]]], optimizer.cur_scale)
    optimizer.step()


def assert_follows(optimizer, reference, params):
    assert_rounded(masters(optimizer), torch.cat([row[0].flatten() for row in reference.rows]), F32)
    for param, master in zip(params, masters(optimizer).split([param.numel() for param in params])):
        assert_same(param.detach().flatten(), master.to(param.dtype))


@pytest.mark.parametrize("kind", PAIRS)
def test_the_update_with_each_group_clipped_by_its_own_norm(device, kind):
    params = weights(device)
    reference, optimizer = OldAdam([params[:2], params[2:]], [1, 1], **ADAM), wrap(kind, params, 128.0)
    for step in range(3):
        for group in [*optimizer.param_groups, reference.options]:
            group["lr"] = 0.01 / (step + 1)
        train(optimizer, step, reference)
    assert_follows(optimizer, reference, params)
    assert optimizer.optimizer.defaults.get("calls") == (3 if "own" in kind else None)


@BOTH
def test_any_mix_of_dtypes_and_parameters_without_gradients(kind):
    params = [nn.Parameter(each.to(dtype)) for each, dtype in zip(randoms("cpu"), (F32, F16, BF16, F64))]
    reference = OldAdam([params[:2], params[2:]], [1, 1], bias_correction=False, **ADAM)
    optimizer = wrap(kind, params, bias_correction=False)
    for step, without in enumerate([(1,), (2, 3), ()]):
        train(optimizer, step, reference, without)
    assert_follows(optimizer, reference, params)


@pytest.mark.parametrize("kind", ["flat", "contrib", "contrib, own step"])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_weights_that_are_written_later_replace_their_masters(device, kind, steps_before):
    params = weights(device)
    reference, optimizer = OldAdam([params[:2], params[2:]], [1, 1], **ADAM), wrap(kind, params)
    for step in range(steps_before):
        train(optimizer, step, reference)
    params[0].data.normal_().add_(9)
    reference.rows[0][0] = exact(params[0])
    train(optimizer, 5, reference)
    assert_follows(optimizer, reference, params)


@BOTH
def test_an_overflow_in_one_group_skips_all_and_the_scale_follows(device, kind, capsys):
    params = weights(device)
    optimizer, scales = wrap(kind, params, 1.0, True, dict(init_scale=8, scale_factor=4, scale_window=2)), []
    for step, overflows in enumerate([False, False, True, True, True, False, False]):
        before = snapshot([params, masters(optimizer), list(optimizer.state.values())])
        for param in params:
            param.grad = torch.ones_like(param)
        params[3].grad[0, 0, 0] = float("inf" if step % 2 else "nan") if overflows else 1
        optimizer.step()
        scales.append(optimizer.cur_scale)
        if overflows:
            assert_same([params, masters(optimizer), list(optimizer.state.values())], before)
    assert (scales, optimizer.cur_iter) == ([8, 32, 8, 2, 1, 1, 4], 7)
    assert capsys.readouterr().out.startswith("\nGrad overflow on iteration 2\nUsing dynamic loss scale of 32\n")


@BOTH
@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
def test_a_resumed_run_and_a_copy_go_on_exactly(kind, order):
    model, other = nn.ParameterList(weights()), nn.ParameterList(weights())
    first, second = wrap(kind, list(model), 1.0, True, dict(init_scale=64)), wrap(kind, list(other))
    train(first, 0)
    train(second, 9)
    file = io.BytesIO()
    torch.save([model.state_dict(), first.state_dict()], file)
    for target, saved in list(zip([other, second], torch.load(io.BytesIO(file.getvalue()))))[::order]:
        target.load_state_dict(saved)
    twin = copy.deepcopy(first)
    for each in (first, second, twin):
        train(each, 1)
    for each in (second, twin):
        assert_same([each.fp16_groups, each.state_dict()], [first.fp16_groups, first.state_dict()])


def test_a_checkpoint_of_2019_loads_and_its_masters_outrank_the_model():
    param = nn.Parameter(torch.zeros(2, 2, dtype=F16))
    optimizer = optimizers.FP16_Optimizer(optimizers.FusedAdam([param]))
    master, moment = torch.tensor([1.0, 2, 3, 4]), torch.full((4,), 0.25)
    group = dict(ADAM, bias_correction=True, max_grad_norm=0.0, params=[140245])
    inner = dict(state={140245: dict(step=7, exp_avg=moment, exp_avg_sq=moment)}, param_groups=[group])
    books = dict(dynamic_loss_scale=False, cur_scale=4.0, cur_iter=9)
    optimizer.load_state_dict(dict(books, optimizer_state_dict=inner, fp32_groups_flat=[master]))
    assert not param.detach().any()
    reference = OldAdam([[master]], [0], **ADAM)
    reference.rows[0][1:], reference.counts[0] = [exact(moment)] * 2, 7
    param.grad = torch.ones_like(param)
    optimizer.step()
    reference.step([[torch.ones(4)]], 4.0)
    assert_follows(optimizer, reference, [param])
    assert optimizer.state_dict()["optimizer_state_dict"].keys() == {"state", "param_groups"}


def test_a_subclass_may_save_and_load_through_the_inner_optimizer():
    first, second = wrap("flat", weights()), wrap("flat", weights())
    train(first, 0)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    for mine, theirs in zip(second.fp32_groups_flat, first.fp32_groups_flat):
        mine.data.copy_(theirs.data)
    for each in (first, second):
        train(each, 1)
    assert_same(second.fp16_groups, first.fp16_groups)


@BOTH
def test_a_checkpoint_that_does_not_fit_changes_nothing(kind):
    optimizer, other = wrap(kind, weights()), wrap(kind, weights()[::-1], 2.0)
    train(optimizer, 0)
    before = snapshot(optimizer.state_dict())
    with pytest.raises(ValueError, match=r"fp32_groups\w*\[0\].* has shape"):
        optimizer.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="has no 'dynamic_loss_scale'"):
        optimizer.load_state_dict(optimizer.optimizer.state_dict())
    assert_same(optimizer.state_dict(), before)


@pytest.mark.parametrize(
    "build, error, message",
    [
        (lambda p: torch.optim.Adam(p), TypeError, "fp16_utils.FP16_Optimizer"),
        (lambda p: optimizers.FusedAdam(p, adam_w_mode=False, weight_decay=0.1), ValueError, "adam_w_mode"),
        (lambda p: optimizers.FusedAdam(p, capturable=True), ValueError, "capturable"),
        (lambda p: optimizers.FusedAdam(p, master_weights=True), ValueError, "master_weights"),
        (lambda p: optimizers.FusedAdam(p, state_dtype=BF16), ValueError, "state_dtype"),
        (lambda p: optimizers.FusedAdam([*p, nn.Parameter(p[0].data)]), ValueError, "share memory"),
    ],
)
def test_what_the_flat_wrapper_refuses(build, error, message):
    params = weights()
    inner = build(params)
    with pytest.raises(error, match=message):
        optimizers.FP16_Optimizer(inner)
    assert inner.param_groups[0]["params"][0] is params[0]


@BOTH
def test_a_scheduler_on_the_inner_optimizer_and_a_late_group(kind):
    optimizer = wrap(kind, weights())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer.optimizer, 0.5)
    train(optimizer, 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.005
    optimizer.optimizer.add_param_group({"params": weights()})
    with pytest.raises(RuntimeError, match="masters for 3 groups.* now has 4"):
        optimizer.step()


def test_the_flat_weights_are_views_and_gradients_can_be_zeroed():
    params = weights()
    optimizer = wrap("flat", params)
    train(optimizer, 0)
    assert_same(torch.cat(optimizer.fp16_groups_flat), masters(optimizer).half())
    optimizer.zero_grad(set_to_none=False)
    assert_same([param.grad for param in params], list(map(torch.zeros_like, params)))


@pytest.mark.parametrize("inner", [FusedSGD, contrib.FusedLAMB])
def test_the_contrib_wrapper_around_sgd_and_lamb(device, inner):
    params = weights(device)
    starts, optimizer = list(map(exact, params)), contrib.FP16_Optimizer(inner(params, 0.1, weight_decay=0.2), 32.0)
    train(optimizer, 0, without=[1])
    grads = {index: exact(param.grad) / 32 for index, param in enumerate(params) if index != 1}
    norm, rule = formulas.total_norm(grads.values()), dict(betas=(0.9, 0.999), eps=1e-6, step=1, decoupled=True)
    for index, grad in grads.items():
        by_lamb = formulas.lamb(grad / max(norm, 1), starts[index], 0, 0, 0.1, decay=0.2, **rule)[0]
        starts[index] = starts[index] - 0.1 * (grad + 0.2 * starts[index]) if inner is FusedSGD else by_lamb
    for param, master, wanted in zip(params, optimizer.fp32_groups[0], starts):
        assert_rounded(master, wanted)
        assert_same(param.detach(), master.detach().half())
