"""All that belongs to a parameter lives in `optimizer.state`, and every setting is obeyed."""

import copy
import math

import pytest
import torch

from apex.optimizers import FusedAdam, FusedNovoGrad
from apogee import optim
from support.compare import BF16, F32, assert_rounded, assert_same, exact, snapshot
from support.machine import grad_scaler, needs_torch
from support.optimizers import RECIPES, make_params, set_grads, train
from support.ranks import run_on_ranks

STATEFUL = ["adamw", "adam_masters", "adam_one_pass", "sgd_one_pass", "lamb", "mixed_lamb", "novograd", "adagrad"]


@pytest.mark.parametrize("name", STATEFUL)
def test_state_that_is_offloaded_and_brought_back_goes_on_exactly(device, name):
    def run(offloads):
        params = make_params(device, BF16)
        optimizer = RECIPES[name].build(params)
        for seed in range(3):
            train(optimizer, params, [seed])
            for state in optimizer.state.values() if offloads else ():
                state.update({key: value.to("cpu", copy=True).to(device) for key, value in state.items()})
        return params

    assert_same(run(True), run(False))


@pytest.mark.parametrize("name", STATEFUL)
def test_emptying_the_state_starts_afresh(device, name):
    params = make_params(device, BF16)
    optimizer = RECIPES[name].build(params)
    train(optimizer, params, [0, 1])
    optimizer.state.clear()
    twins = copy.deepcopy(params)
    train(optimizer, params, [2])
    train(RECIPES[name].build(twins), twins, [2])
    assert_same(params, twins)


def resume_through_torchs_sharding():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def build(params):
        return ZeroRedundancyOptimizer(params, FusedAdam, lr=0.01, master_weights=True)

    params, twins = make_params("cpu", torch.float16, [(7,), (5,)]), make_params("cpu", torch.float16, [(7,), (5,)])
    first = build(params)
    train(first, params, [0, 1])
    first.consolidate_state_dict(0)
    saved = [first.state_dict() if torch.distributed.get_rank() == 0 else None]
    torch.distributed.broadcast_object_list(saved)
    second = build(params)
    second.load_state_dict(saved[0])
    train(second, params, [2, 3])
    train(FusedAdam(twins, lr=0.01, master_weights=True), twins, range(4))
    assert_same(params, twins)


@needs_torch(2, 0)
def test_torchs_zero_redundancy_optimizer_keeps_counts_and_masters():
    run_on_ranks(resume_through_torchs_sharding, 2)


@pytest.mark.parametrize("options", [{}, {"capturable": True}], ids=str)
def test_a_late_parameter_takes_a_first_step(device, options):
    params = make_params(device)
    optimizer, before = FusedAdam(params, lr=0.125, **options), exact(params[0])
    for seed in range(6):
        set_grads(params, seed, absent=[0] if seed < 5 else [])
        optimizer.step()
    assert_rounded(params[0], before - 0.125 * exact(params[0].grad).sign())
    assert [int(optimizer.param_groups[0]["step"]), int(optimizer.state[params[0]]["step"])] == [6, 1]


@pytest.mark.parametrize("options", [{}, {"capturable": True}], ids=str)
@pytest.mark.parametrize("where", ["group", "checkpoint"])
def test_a_write_to_the_groups_count_sets_every_count(device, options, where):
    params = make_params(device)
    optimizer = FusedAdam(params, **options)
    train(optimizer, params, range(3))
    saved = copy.deepcopy(optimizer.state_dict())
    (optimizer.param_groups if where == "group" else saved["param_groups"])[0]["step"] = 1
    if where == "checkpoint":
        optimizer.load_state_dict(saved)
    train(optimizer, params, [3])
    assert {int(state["step"]) for state in optimizer.state.values()} == {2}


def test_an_empty_group_saves_the_same_count(device):
    params = make_params(device)
    optimizer = FusedAdam([{"params": params}, {"params": []}])
    train(optimizer, params, range(2))
    assert [group["step"] for group in optimizer.state_dict()["param_groups"]] == [2, 2]


def test_a_groups_own_settings_are_obeyed(device):
    params = make_params(device, F32, [(7,)] * 2)
    optimizer = FusedAdam([{"params": params[:1], "maximize": True}, {"params": params[1:], "state_dtype": BF16}])
    before = exact(params[0])
    train(optimizer, params, [0])
    assert_rounded(params[0], before + 1e-3 * exact(params[0].grad).sign())
    assert [optimizer.state[param]["exp_avg"].dtype for param in params] == [F32, BF16]


def test_the_clipping_limit_can_be_read_changed_and_saved(device):
    param = torch.nn.Parameter(torch.zeros(1, device=device))
    optimizer, param.grad = optim.SGD([param], lr=1.0, max_grad_norm=1.0), torch.full_like(param, 8.0)
    optimizer.max_grad_norm *= 2
    resumed = optim.SGD([param], lr=1.0, max_grad_norm=5.0)
    resumed.load_state_dict(optimizer.state_dict())
    resumed.step()
    assert (param.item(), resumed.max_grad_norm, resumed.grad_norm.item()) == (pytest.approx(-2), 2, 8)


def test_skipped_steps_are_counted(device):
    params = make_params(device)
    optimizer = optim.AdamW(params, max_grad_norm=1.0)
    for scale in (1.0, math.inf, math.nan, 1.0):
        set_grads(params, 0, scale=scale)
        optimizer.step()
    assert (optimizer.skipped_steps.item(), int(optimizer.state[params[0]]["step"])) == (2, 2)


def test_a_rate_tensor_is_followed_and_one_that_was_read_is_left_alone(device):
    param = torch.nn.Parameter(torch.zeros(1, device=device))
    rate, param.grad = torch.tensor(0.5, device=device), torch.ones_like(param)
    optimizer = FusedAdam([param], lr=rate, capturable=True)
    rate.fill_(0.25)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 1.0
    optimizer.step()
    read, optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"], 2.0
    optimizer.step()
    assert (param.item(), rate.item(), read.item()) == (pytest.approx(-3.25, rel=1e-4), 0.25, 1.0)


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self, *arguments, **options):
        return self.inner.step(*arguments, **options)


@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_wrapper_of_a_one_pass_optimizer_is_unscaled_once(device, unscales_first):
    param, scaler = torch.nn.Parameter(torch.zeros(1, device=device)), grad_scaler(device)
    wrapper = Forwarding(optim.SGD([param], lr=1.0, max_grad_norm=10.0))
    scaler.scale(3 * param.sum()).backward()
    if unscales_first:
        scaler.unscale_(wrapper)
    scaler.step(wrapper)
    assert param.item() == -3


def test_novograd_goes_on_after_running_out_of_memory(device, monkeypatch):
    params, twins, calls = make_params(device), make_params(device), iter(range(2, -9, -1))
    optimizer, allocate = FusedNovoGrad(params), torch.zeros_like
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(torch, "zeros_like", lambda *given, **options: 1 / next(calls) and allocate(*given, **options))
        train(optimizer, params, [0])
    train(optimizer, params, [0, 1])
    train(FusedNovoGrad(twins), twins, [0, 1])
    assert_same(params, twins)


@pytest.mark.parametrize("name", ["adam_masters", "sgd_one_pass", "mixed_lamb"])
def test_a_replayed_step_sees_a_loaded_checkpoint_and_written_weights(emulated, monkeypatch, name):
    def run(replays):
        params = make_params("cpu", BF16)
        optimizer = RECIPES[name].build(params)
        train(optimizer, params, [0])
        saved, held = copy.deepcopy(optimizer.state_dict()), []
        with monkeypatch.context() as patch:  # a graph keeps the memory that was allocated in its capture
            for owner, maker in ((torch, "empty"), (torch.Tensor, "new_empty"), (torch.Tensor, "reciprocal")):
                patch.setattr(owner, maker, keeping(getattr(owner, maker), held))
            patch.setattr(emulated.cuda, "recording", [])
            optimizer.step()
            graph = emulated.cuda.recording
        for count in range(3):
            if count == 1:
                optimizer.load_state_dict(saved)
            params[0].data[count] = 5.0
            [launch() for launch in graph] if replays else optimizer.step()
        return snapshot([params, optimizer.state_dict()["state"]])

    assert_same(run(replays=True), run(replays=False))


def keeping(function, held):
    return lambda *given, **options: held.append(function(*given, **options)) or held[-1]


def resume_as_megatron(optimizer, groups, tensors):
    """Its DistributedOptimizer loads its own groups to allocate, then the saved ones, and then fills every key."""
    params = optimizer.param_groups[0]["params"]
    for given in (optimizer.state_dict()["param_groups"], groups):
        blank = {i: {key: torch.empty_like(p) for key in ("exp_avg", "exp_avg_sq")} for i, p in enumerate(params)}
        optimizer.load_state_dict({"state": optimizer.state_dict()["state"] or blank, "param_groups": given})
    for param, saved in zip(params, tensors):
        for key, tensor in {"param": param, **optimizer.state[param]}.items():
            tensor.detach().copy_(saved[key])


@pytest.mark.parametrize("steps_before", [0, 3, 5])
def test_megatrons_way_to_resume(device, steps_before):
    params, resumed = make_params(device, F32), make_params(device, F32)
    first, second = FusedAdam(params), FusedAdam(resumed)
    train(first, params, range(3))
    train(second, resumed, range(steps_before))
    tensors = [{"param": p, **{key: first.state[p][key] for key in ("exp_avg", "exp_avg_sq")}} for p in params]
    resume_as_megatron(second, first.state_dict()["param_groups"], tensors)
    for optimizer, own in ((first, params), (second, resumed)):
        set_grads(own, 3)
        own[0].grad = None  # its count must not move on with the group's
        optimizer.step()
        train(optimizer, own, [4])
    assert_same(resumed, params)
    assert [int(second.state[param]["step"]) for param in resumed[:2]] == [4, 5]
