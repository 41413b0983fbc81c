"""Steps under torch's GradScaler, and the one-pass step."""

import math

import pytest
import torch

from apex.optimizers import FusedAdam
from support import formulas
from support.compare import F16, assert_rounded, assert_same, exact, snapshot
from support.machine import grad_scaler
from support.optimizers import RECIPES, Model, make_params, set_grads


def without_scaler_parameter(optimizer):
    """As a subclass whose `step` has no `grad_scaler`, which makes torch use its other protocol."""
    kind = type(optimizer)
    optimizer.__class__ = type("Subclass", (kind,), {"step": lambda self, closure=None: kind.step(self, closure)})


def scaled_step(scaler, optimizer, params, seed, overflow=False, unscale_first=False):
    set_grads(params, seed, scale=scaler.scale(params[0].new_ones((), dtype=torch.float32)).item())
    if overflow:
        params[2].grad[0, 0] = math.inf
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("name", ["adamw", "adam_capturable", "adam_one_pass", "sgd", "sgd_one_pass", "mixed_lamb"])
@pytest.mark.parametrize("protocol", ["keyword", "attributes"])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_overflows_skip_their_step_and_nothing_else(device, name, protocol, unscale_first):
    params, twins = make_params(device), make_params(device)
    optimizer, model = RECIPES[name].build(params), Model(RECIPES[name], params)
    scaler = grad_scaler(device, init_scale=1024.0)
    if protocol == "attributes":
        without_scaler_parameter(optimizer)
    for seed, overflow in enumerate([True, False, True, False]):
        before = snapshot([params, optimizer.state_dict()])
        scaled_step(scaler, optimizer, params, seed, overflow, unscale_first)
        if overflow:
            assert_same(params, before[0])
            if seed:
                assert_same(optimizer.state_dict(), before[1])
        else:
            set_grads(twins, seed)
            model.step(twins)
    for param, want in zip(params, model.weights):
        assert_rounded(param, want)
    assert scaler.get_scale() == 256.0
    assert [int(group.get("step", 2)) for group in optimizer.param_groups] == [2, 2]


def test_capturable_adam_leaves_the_gradients_unscaled(device):
    params, twins = make_params(device), make_params(device)
    optimizer = RECIPES["adam_capturable"].build(params)
    scaled_step(grad_scaler(device, init_scale=64.0), optimizer, params, 0)
    set_grads(twins, 0)
    assert_same([param.grad for param in params], [twin.grad for twin in twins])


@pytest.mark.parametrize("name", ["adam_one_pass", "sgd_one_pass"])
def test_one_pass_with_float16_weights_and_masters(device, name):
    recipe = RECIPES[name]._replace(options=dict(RECIPES[name].options, master_weights=True))
    params, twins = make_params(device, F16), make_params(device, F16)
    optimizer, model, scaler = recipe.build(params), Model(recipe, params), grad_scaler(device, init_scale=64.0)
    for seed in range(3):
        scaled_step(scaler, optimizer, params, seed)
        set_grads(twins, seed)
        model.step(twins)
        assert_rounded(optimizer.grad_norm, formulas.total_norm([exact(twin.grad) for twin in twins]))
    for param, want in zip(params, model.weights):
        assert_rounded(param, want)


@pytest.mark.parametrize("name", ["adam_one_pass", "sgd_one_pass", "mixed_lamb"])
@pytest.mark.parametrize("reload", [False, True])
def test_a_nan_norm_skips_the_step_without_a_scaler(device, name, reload):
    params = make_params(device)
    optimizer, model = RECIPES[name].build(params), Model(RECIPES[name], params)
    set_grads(params, 0)
    params[0].grad[1] = math.nan
    optimizer.step()
    assert optimizer.grad_norm.isnan()
    if reload:
        optimizer.load_state_dict(optimizer.state_dict())
    for seed in (1, 2):
        set_grads(params, seed)
        model.step(params)
        optimizer.step()
    for param, want in zip(params, model.weights):
        assert_rounded(param, want)


def test_the_one_pass_step_does_not_ask_the_scaler_for_a_pass_of_its_own(device, monkeypatch):
    params, scaler = make_params(device), grad_scaler(device)
    monkeypatch.setattr(scaler, "_unscale_grads_", lambda *args: pytest.fail("a third pass over the gradients"))
    optimizer = RECIPES["adam_one_pass"].build(params)
    scaled_step(scaler, optimizer, params, 0)
    assert optimizer.param_groups[0]["step"].item() == 1


@pytest.mark.parametrize("limit", [0.0, -1, None])
def test_no_limit_means_the_plain_step(limit):
    assert not hasattr(FusedAdam(make_params("cpu"), max_grad_norm=limit), "_step_supports_amp_scaling")


def test_a_nan_limit_is_refused():
    with pytest.raises(ValueError, match="max_grad_norm is NaN"):
        FusedAdam(make_params("cpu"), max_grad_norm=math.nan)
