"""Clients reorder, replace and share what is in the groups and the state."""

import math
import weakref

import pytest
import torch

from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam, FusedNovoGrad, FusedSGD
from support.compare import BF16, F32, assert_same, snapshot
from support.optimizers import RECIPES, make_params, set_grads, train


def rates(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


def test_device_scalars_stay_with_their_group(device):
    params = make_params(device, F32, [(2,)] * 3)
    optimizer = FusedAdam([{"params": [params[0]], "step": 100}, {"params": [params[1]], "lr": 0.25}], capturable=True)
    optimizer.param_groups.reverse()
    train(optimizer, params, [0])
    assert [group["step"].item() for group in optimizer.param_groups] == [1, 101]
    optimizer.param_groups.reverse()
    del optimizer.param_groups[0]
    train(optimizer, params, [1])
    optimizer.add_param_group({"params": [params[2]], "lr": 0.5})
    assert rates(optimizer) == [0.25, 0.5]


def test_a_callers_rate_tensor_is_never_written(device):
    params, shared = make_params(device), torch.tensor(0.5, device=device)
    optimizer = RECIPES["adam_capturable"].build(params)
    for values in ([shared, shared], [0.125, 0.25]):
        for group, value in zip(optimizer.param_groups, values):
            group["lr"] = value
        train(optimizer, params, [0])
    assert (rates(optimizer), shared.item()) == ([0.125, 0.25], 0.5)


def test_a_load_leaves_a_schedulers_base_rate_alone():
    optimizer = FusedAdam(make_params("cpu"), lr=1.0, capturable=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)
    optimizer.load_state_dict(optimizer.state_dict())
    assert (float(scheduler.base_lrs[0]), rates(optimizer)) == (1.0, [0.5])


def test_each_parameter_has_its_own_first_applied_step(device):
    early, late = params = [torch.zeros(1, device=device) for _ in range(2)]
    optimizer = FusedSGD(params, 1.0, momentum=0.5, dampening=0.5, max_grad_norm=math.inf)
    for grads in ([math.inf, 1.0], [1.0, None], [None, 1.0]):
        early.grad, late.grad = (None if grad is None else torch.full_like(early, grad) for grad in grads)
        optimizer.step()
    assert (early.item(), late.item()) == (-1, -1)


@pytest.mark.parametrize("key, value", [("weight_decay", None), ("lr", torch.ones(2)), ("betas", (0.9, "x"))])
def test_a_bad_hyperparameter_is_named_before_anything_is_written(key, value):
    params = make_params("cpu")
    optimizer, before = RECIPES["adamw"].build(params), snapshot(params)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["lr"], saved["param_groups"][1][key] = 9.0, value
    with pytest.raises(ValueError, match=rf"\[1\]\['{key}'\]"):
        optimizer.load_state_dict(saved)
    optimizer.param_groups[1][key] = value
    with pytest.raises(TypeError, match=rf"param_groups\[1\]\['{key}'\]"):
        train(optimizer, params, [0])
    assert_same(params, before)
    assert optimizer.param_groups[0]["lr"] == 0.125 and "step" not in optimizer.param_groups[0]


@pytest.mark.parametrize(
    "change, norms",
    [
        (lambda optimizer, params: optimizer.param_groups[0]["params"].reverse(), [2, 1]),
        (lambda optimizer, params: optimizer.state.pop(params[0]), [8, 2]),
        (lambda optimizer, params: optimizer.param_groups[0]["params"].pop(0), [2]),
    ],
    ids=["reordered", "reset", "removed"],
)
def test_novograds_norms_stay_with_their_parameters(change, norms):
    params = [torch.zeros(1) for _ in range(2)]
    optimizer = FusedNovoGrad(params, betas=(0.9, 1.0), bias_correction=False)  # norms keep their first values
    params[0].grad, params[1].grad = torch.tensor([1.0]), torch.tensor([2.0])
    optimizer.step()
    change(optimizer, params)
    params[0].grad, params[1].grad = torch.tensor([8.0]), torch.tensor([9.0])
    optimizer.step()
    assert optimizer.param_groups[0]["exp_avg_sq"][1].tolist() == norms


def test_novograd_with_state_filled_in_for_a_parameter_without_gradient():
    params = make_params("cpu", F32, [(2,), (2,)])
    optimizer = FusedNovoGrad(params)
    optimizer.state.update({param: {"exp_avg": torch.zeros(2)} for param in params})
    train(optimizer, params[1:], [0, 1])
    assert len(optimizer.param_groups[0]["exp_avg_sq"][1]) == 1


@pytest.mark.parametrize("name", ["adamw", "adam_l2", "sgd", "sgd_nesterov", "lamb", "novograd", "adagrad"])
@pytest.mark.parametrize("zero", [0.0, False])
def test_an_infinite_parameter_survives_without_decay(device, name, zero):
    params = make_params(device, F32, [(2,), (2,)])
    params[0].data[0] = -math.inf
    train(RECIPES[name].build(params, weight_decay=zero), params, [0])
    assert params[0][0].item() == -math.inf


def test_a_gradient_listed_twice_is_clipped_twice_as_by_torch(device, mixed_paths):
    param = torch.zeros(2, dtype=BF16, device=device)
    param.grad = torch.full_like(param, 4.0)
    assert clip_grad_norm_([param, param], 1.0).item() == pytest.approx(8)
    assert param.grad.tolist() == [0.0625] * 2


def test_flat_state_and_a_clients_own_count_survive_a_checkpoint():
    params = make_params("cpu", F32, [(2, 2)])
    optimizer, successor = FusedAdam(params), FusedAdam(params)
    optimizer.state[params[0]] = {"exp_avg": torch.zeros(4), "exp_avg_sq": torch.zeros(4), "step": 7}
    train(optimizer, params, [0])
    successor.load_state_dict(optimizer.state_dict())
    assert_same(successor.state_dict()["state"], optimizer.state_dict()["state"])
    assert successor.state[params[0]]["step"] == 8


def test_a_buffer_of_none_is_new():
    params = make_params("cpu", F32, [(2,)])
    optimizer = FusedSGD(params, 0.1, momentum=0.5, dampening=0.5)
    optimizer.state[params[0]]["momentum_buffer"] = None
    set_grads(params, 0)
    optimizer.step()
    assert_same(optimizer.state[params[0]]["momentum_buffer"], params[0].grad)


def test_groups_that_take_their_steps_in_turn_keep_their_counts(device):
    """As under DeepSpeed's ZeRO."""
    early, late, other = params = [torch.ones(3, device=device, requires_grad=True) for _ in range(3)]
    optimizer = FusedAdam([{"params": [early, late]}, {"params": [other]}])
    groups = optimizer.param_groups
    for step in range(3):
        for param in params if step == 2 else (early, other):
            param.grad = torch.ones_like(param)
        if step == 2:
            groups[1]["step"] = 10
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
    assert [int(optimizer.state[param]["step"]) for param in params] == [3, 1, 11]


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("hand_over", [lambda group: group, dict], ids=["itself", "a copy"])
def test_a_group_that_waited_without_state_takes_a_true_first_step(device, capturable, hand_over):
    early, late = (torch.zeros(2, device=device) for _ in range(2))
    optimizer = FusedAdam([{"params": [early]}, {"params": [late]}], lr=1.0, capturable=capturable)
    groups = list(optimizer.param_groups)
    for step in range(4):
        early.grad, late.grad = torch.ones_like(early), torch.ones_like(late) if step == 3 else None
        for index in range(2):
            groups[index] = hand_over(groups[index])
            optimizer.param_groups = [groups[index]]
            optimizer.step()
    assert late.tolist() == pytest.approx([-1, -1])  # Adam's first step is the rate
    assert [int(optimizer.state[param]["step"]) for param in (early, late)] == [4, 1]


def test_a_removed_group_without_state_is_freed():
    kept = torch.zeros(2)
    optimizer = FusedAdam([{"params": [kept]}, {"params": [torch.zeros(2)]}])
    train(optimizer, [kept], [0])
    removed = weakref.ref(optimizer.param_groups.pop()["params"][0])
    train(optimizer, [kept], [1])
    assert removed() is None
