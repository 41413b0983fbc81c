"""The optimizers as torch.optim.Optimizers, and as Apex's classes."""

import importlib

import pytest
import torch

import amp_C
import apex
import apogee
from apex.optimizers import FusedAdam, FusedSGD
from support.compare import F32, assert_rounded, assert_same, exact, snapshot
from support.machine import needs_torch
from support.optimizers import RECIPES, make_params, set_grads, train

every_recipe = pytest.mark.parametrize("name", RECIPES)


@every_recipe
def test_one_class_under_both_names(name):
    kind = RECIPES[name].kind
    assert getattr(apex.optimizers, kind) is getattr(apogee.optim, kind)


@every_recipe
def test_closures_run_first_and_with_gradients(name):
    params = make_params("cpu")
    optimizer, before = RECIPES[name].build(params), snapshot(params[0])

    def closure():
        params[0].square().sum().backward()
        return "loss"

    with torch.no_grad():
        assert optimizer.step(closure=closure) == "loss"
    assert not (params[0] == before).any()


@every_recipe
def test_a_scheduler_is_the_same_as_setting_the_rate(device, name, recwarn):
    params, twins = make_params(device), make_params(device)
    optimizer, by_hand = RECIPES[name].build(params), RECIPES[name].build(twins)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5 ** (step + 1))
    for step in range(3):
        for group in by_hand.param_groups:
            group["lr"] = 0.125 * 0.5 ** (step + 1)
        train(optimizer, params, [step])
        train(by_hand, twins, [step])
        scheduler.step()
    assert_same(params, twins)
    assert not [warning for warning in recwarn if "scheduler" in str(warning.message)]


def test_an_assigned_rate_goes_to_the_address_that_a_graph_may_hold(device):
    params = make_params(device)
    optimizer = RECIPES["adam_capturable"].build(params)
    read, address = optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["lr"].data_ptr()
    optimizer.param_groups[0]["lr"] = 0.5
    train(optimizer, params, [0])
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.5, 0.125]
    assert (optimizer.param_groups[0]["lr"].data_ptr(), read.item()) == (address, 0.125)


def test_one_count_given_to_all_groups_advances_once(device):
    params = make_params(device)
    optimizer, count = RECIPES["adam_capturable"].build(params), torch.tensor([5], dtype=torch.int32, device=device)
    for group in optimizer.param_groups:
        group["step"] = count
    train(optimizer, params, [0])
    assert [group["step"].item() for group in optimizer.param_groups] == [6, 6]


@every_recipe
def test_zero_grad(name):
    params = make_params("cpu")
    optimizer = RECIPES[name].build(params)
    set_grads(params, 0)
    optimizer.zero_grad(set_to_none=False)
    assert not params[0].grad.any()
    optimizer.zero_grad(set_to_none=True)
    assert params[0].grad is None
    set_grads(params, 0)
    optimizer.set_grad_none = True
    optimizer.zero_grad()
    assert params[0].grad is None


@needs_torch(2, 1)
@every_recipe
def test_hooks_fire_once(name):
    params, calls = make_params("cpu"), []
    optimizer = RECIPES[name].build(params)
    events = [
        "step_pre",
        "step_post",
        "state_dict_pre",
        "state_dict_post",
        "load_state_dict_pre",
        "load_state_dict_post",
    ]
    for event in events:
        getattr(optimizer, f"register_{event}_hook")(lambda *args, event=event: calls.append(event))
    train(optimizer, params, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == events


@needs_torch(2, 0)
@every_recipe
def test_a_compiled_step_equals_the_eager_one(device, name):
    importlib.import_module("torch._dynamo").reset()
    params, twins = make_params(device), make_params(device)
    optimizer, eager = RECIPES[name].build(params), RECIPES[name].build(twins)
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    for seed in range(2):
        set_grads(params, seed)
        step()
        train(eager, twins, [seed])
    assert_same([params, optimizer.state_dict()], [twins, eager.state_dict()])


@pytest.mark.parametrize("name", ["adamw", "adam_masters"])
def test_autograd_notices_a_step_between_forward_and_backward(device, name):
    params = make_params(device)
    loss = params[0].square().sum()
    train(RECIPES[name].build(params), params, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_subclass_may_call_amp_c_itself(device):
    class Client(FusedAdam):
        def step(self):
            (param,) = self.param_groups[0]["params"]
            lists = [[param.grad], [param], [torch.zeros_like(param)], [torch.zeros_like(param)]]
            apex.multi_tensor_apply.multi_tensor_applier(
                self.multi_tensor_adam,
                self._dummy_overflow_buf,
                lists,
                0.5,
                0.9,
                0.99,
                0.0,
                1,
                self.adam_w_mode,
                1,
                0.0,
            )

    params = make_params(device, F32, [(5,)])
    optimizer, before = Client(params), exact(params[0])
    train(optimizer, params, [0])
    assert_rounded(params[0], before - 0.5 * exact(params[0].grad).sign())
    assert optimizer.multi_tensor_adam is amp_C.multi_tensor_adam
    assert optimizer.param_groups_master == [{"params": [None]}]


def test_get_momentums():
    params = make_params("cpu")
    optimizer = FusedSGD(params, 0.1)
    buffers, first_run = optimizer.get_momentums(params)
    assert first_run and buffers[0] is optimizer.state[params[0]]["momentum_buffer"]
    assert (optimizer.get_momentums(params)[1], optimizer.get_momentums([])) == (False, ([], True))


@pytest.mark.parametrize(
    "build, error, message",
    [
        (lambda p: FusedAdam(p, amsgrad=True), RuntimeError, "FusedAdam does not support the AMSGrad variant"),
        (lambda p: FusedAdam(p, betas=(1.0, 0.999)), ValueError, "each beta must be"),
        (lambda p: FusedAdam([{"params": p, "betas": (0.9, 1.5)}]), ValueError, "each beta must be"),
        (lambda p: FusedAdam([{"params": p, "state_dtype": torch.half}]), ValueError, "state_dtype must be"),
        (lambda p: FusedAdam(p).step(scale=2.0), RuntimeError, "FusedAdam has been updated"),
        (lambda p: FusedSGD(p), ValueError, "required optimization parameter lr"),
        (lambda p: FusedSGD(p, -1), ValueError, "Invalid learning rate: -1"),
        (lambda p: FusedSGD(p, 1, -1), ValueError, "Invalid momentum value: -1"),
        (lambda p: FusedSGD(p, 1, weight_decay=-1), ValueError, "Invalid weight_decay value: -1"),
        (lambda p: FusedSGD(p, 1, nesterov=True), ValueError, "Nesterov"),
    ],
)
def test_bad_options(build, error, message):
    with pytest.raises(error, match=message):
        build(make_params("cpu"))
