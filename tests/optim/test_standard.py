"""Adam, AdamW and SGD beside torch's classes of those names."""

import copy
import inspect

import pytest
import torch

from apogee import optim
from support.compare import BF16, F16, F32, F64, assert_rounded, exact, name_of
from support.machine import TORCH, needs_torch
from support.optimizers import make_params, set_grads, train

CASES = [
    ("Adam", {}),
    ("Adam", dict(lr=0.1, weight_decay=0.25, amsgrad=True, betas=(0.5, 0.25))),
    ("AdamW", dict(lr=0.1)),
    ("SGD", dict(lr=0.1)),
    ("SGD", dict(lr=0.1, momentum=0.75, dampening=0.25, weight_decay=0.25)),
    ("SGD", dict(lr=0.1, momentum=0.75, nesterov=True)),
    pytest.param("AdamW", dict(lr=0.1, maximize=True, amsgrad=True), marks=needs_torch(1, 11)),
    pytest.param("SGD", dict(lr=0.1, momentum=0.5, weight_decay=0.25, maximize=True), marks=needs_torch(2, 0)),
]


def step_both(ours, theirs, seeds):
    (params,), (twins,) = ([group["params"] for group in each.param_groups] for each in (ours, theirs))
    for seed in seeds:
        set_grads(params, seed, absent=[0] if seed < 2 else [])
        for param, twin in zip(params, twins):
            twin.grad = None if param.grad is None else param.grad.to(twin, copy=True)
        ours.step()
        theirs.step()
    for param, twin in zip(params, twins):
        assert_rounded(param, exact(twin), F32)


@needs_torch(2, 7)
@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD"])
def test_the_arguments_and_defaults_are_torchs(name):
    ours, theirs = (
        [(each.name, each.kind, each.default) for each in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (optim, torch.optim)
    )
    assert ours[:-3] == theirs
    assert [each[0] for each in ours[-3:]] == ["max_grad_norm", "master_weights", "state_dtype"]


@pytest.mark.parametrize("name, options", CASES)
def test_steps_follow_torchs_in_float64(device, name, options):
    ours = getattr(optim, name)(make_params(device), **options)
    step_both(ours, getattr(torch.optim, name)(make_params("cpu", F64), **options), range(5))


@pytest.mark.parametrize("from_torch", [False, True])
@pytest.mark.parametrize("name, options", CASES)
def test_checkpoints_go_both_ways(device, name, options, from_torch):
    first, second = (getattr(module, name) for module in ((torch.optim, optim) if from_torch else (optim, torch.optim)))
    params = make_params(device)
    saving = first(params, **options)
    train(saving, params, [7, 8])
    loading = second(copy.deepcopy(params), lr=5.0)
    loading.load_state_dict(copy.deepcopy(saving.state_dict()))
    step_both(saving, loading, range(3))


@needs_torch(2, 1)  # for torch's own complex AMSGrad
@pytest.mark.parametrize("name, options", CASES[1:5:3])
def test_complex_parameters(device, name, options):
    params, twins = ([torch.nn.Parameter(torch.tensor([1 + 2j, -3j], device=device))] for _ in range(2))
    for each, module in ((params, optim), (twins, torch.optim)):
        optimizer = getattr(module, name)(each, **options)
        for _ in range(3):
            each[0].grad = each[0].detach() * (1 - 1j)
            optimizer.step()
    torch.testing.assert_close(params, twins)


@pytest.mark.parametrize(
    "dtype, options, wanted",
    [(BF16, {}, BF16), (F16, {}, F32), (BF16, {"state_dtype": F32}, F32), (BF16, {"master_weights": True}, F32)],
    ids=name_of,
)
def test_the_dtype_of_the_state(device, dtype, options, wanted):
    params = make_params(device, dtype)
    optimizer = optim.AdamW(params, **options)
    train(optimizer, params, [0])
    assert {optimizer.state[params[0]][key].dtype for key in ("exp_avg", "exp_avg_sq")} == {wanted}


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
@pytest.mark.parametrize("state_dtype", [None, F32], ids=name_of)
def test_bfloat16_weights_move_at_a_small_rate(device, kind, state_dtype):
    param = torch.nn.Parameter(torch.ones(4096, dtype=BF16, device=device))
    optimizer, param.grad = kind([param], lr=2**-12, weight_decay=0, state_dtype=state_dtype), torch.ones_like(param)
    for _ in range(8):
        optimizer.step()
    assert 1 - exact(param).mean().item() == pytest.approx(2**-9, rel=0.1)


def test_l2_decay_does_not_load_into_adamw():
    params = make_params("cpu")
    saving = (torch.optim if TORCH >= (2, 7) else optim).Adam(params, weight_decay=0.1)
    with pytest.raises(ValueError, match="L2 weight decay"):
        optim.AdamW(params).load_state_dict(saving.state_dict())


@pytest.mark.parametrize(
    "options, message",
    [({"betas": (0.9, 1.0)}, "below 1"), ({"lr": -1.0}, "learning rate"), ({"differentiable": True}, "torch's class")],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        optim.AdamW(make_params("cpu"), **options)
