"""Optimizers that a user writes as one formula."""

import copy
import math
import pickle

import pytest
import torch

from apogee.optim import FormulaError, FormulaOptimizer
from support import formulas
from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same, exact, name_of, snapshot
from support.optimizers import make_params, set_grads, train
from support.user_formulas import EveryOperation, Lion

SHAPES = [(1500,), (0,), (9, 5), ()]


def optimizer_of(update):
    return type("Custom", (FormulaOptimizer,), {"update": staticmethod(update)})


@pytest.mark.parametrize("dtype", [F32, F64], ids=name_of)
@pytest.mark.parametrize(
    "kind, states, options",
    [
        (Lion, 1, dict(lr=0.125, weight_decay=0.25)),
        (EveryOperation, 3, dict(lr=0.25)),
        (EveryOperation, 3, dict(flip=True)),
    ],
)
def test_steps_equal_the_formula_on_float64_tensors(device, dtype, kind, states, options):
    params = make_params(device, dtype, SHAPES)
    optimizer, counts = kind(params, **options), [0] * len(params)
    for step in range(3):
        set_grads(params, step, absent=[2] if step == 0 else [])
        wanted = {}
        for index, param in enumerate(params):
            if param.grad is not None:
                counts[index] += 1
                held = [exact(value) for key, value in optimizer.state[param].items() if key != "step"]
                count = {"step": counts[index]} if kind is EveryOperation else {}
                held = held or [torch.zeros(param.shape, dtype=F64)] * states
                wanted[param] = kind.update(exact(param), exact(param.grad), *held, **options, **count)
        optimizer.step()
        for param, values in wanted.items():
            for got, want in zip([param, *optimizer.state[param].values()], values):
                assert_rounded(got, want, dtype)


def test_it_has_clipping_masters_and_skipping(device):
    params = make_params(device, F16, SHAPES)
    optimizer = optimizer_of(lambda p, g, *, lr: p - lr * g)(params, lr=2**-10, max_grad_norm=1.0, master_weights=True)
    weights = list(map(exact, params))
    for step in range(3):
        set_grads(params, step, scale=math.inf if step == 1 else 1.0)
        if step != 1:
            clipped = formulas.clipped([exact(param.grad) for param in params], 1.0)
            weights = [weight - 2**-10 * grad for weight, grad in zip(weights, clipped)]
        optimizer.step()
    assert optimizer.skipped_steps.item() == 1
    for param, weight in zip(params, weights):
        assert_rounded(optimizer.state[param]["master_param"], weight, operations=2)
        assert_rounded(param, weight)


@pytest.mark.parametrize("dtype, state_dtype", [(BF16, BF16), (F16, F32), (F32, F32)], ids=name_of)
def test_the_default_state(device, dtype, state_dtype):
    params = make_params(device, dtype)
    optimizer = Lion(params)
    train(optimizer, params, [0])
    assert optimizer.state[params[0]]["exp_avg"].dtype is state_dtype


def test_bfloat16_weights_move_by_steps_too_small_for_them(device):
    param = torch.nn.Parameter(torch.ones(4096, dtype=BF16, device=device))
    optimizer, param.grad = Lion([param], lr=2**-12), torch.ones_like(param)
    for _ in range(8):
        optimizer.step()
    assert 1 - exact(param).mean().item() == pytest.approx(2**-9, rel=0.1)


def test_resuming_and_copying_are_exact(device):
    params = make_params(device, BF16)
    optimizer = EveryOperation(params)
    train(optimizer, params, [0, 1])
    resumed = EveryOperation(copy.deepcopy(params), lr=7.0)
    resumed.load_state_dict(optimizer.state_dict())
    runs = [optimizer, resumed, pickle.loads(pickle.dumps(optimizer))]
    for each in runs:
        train(each, each.param_groups[0]["params"], [2, 3])
    for each in runs[1:]:
        assert_same([each.param_groups[0]["params"], each.state_dict()], [params, optimizer.state_dict()])


def takes_a_sum(param, grad):
    return param - grad / grad.sum()


def branches_on_a_tensor(param, grad):
    return param if grad > 0 else -param


def branches_on_a_number(param, grad, *, lr=0.1):
    return param if lr > 0 else grad


def writes_in_place(param, grad):
    return param.add_(grad)


def hides_behind_a_switch(param, grad, *, centered=False):
    return param - grad.mean() if centered else param


def calls_math(param, grad, *, lr=0.1):
    return param - math.sqrt(lr) * grad


def holds_a_tensor(param, grad):
    return param - torch.ones(3) * grad


def indexes(param, grad):
    return param - grad[0]


@pytest.mark.parametrize(
    "update",
    [
        *(takes_a_sum, branches_on_a_tensor, branches_on_a_number, writes_in_place),
        *(hides_behind_a_switch, calls_math, holds_a_tensor, indexes),
    ],
)
def test_what_is_not_elementwise_is_refused_at_construction_with_its_line(update):
    line = update.__code__.co_firstlineno + 1
    with pytest.raises(FormulaError, match=rf"(?s){update.__name__} is not a formula.*line {line}\n +return param"):
        optimizer_of(update)(make_params("cpu"))


@pytest.mark.parametrize(
    "update, options, message",
    [
        (lambda param: param, {}, "must take"),
        (lambda param, grad, *states: param, {}, "must take"),
        (lambda param, grad, lr=0.1: param, {}, "must take"),
        (lambda param, grad, moment: param, {}, "must return the parameter and 1 state"),
        (lambda param, grad, *, lr: param, {}, "no default"),
        (lambda param, grad, *, lr=0.1: param, {"rate": 1.0}, "no hyperparameter 'rate'"),
        (lambda param, grad, *, mode=1.0: param, {"mode": "fast"}, "takes a number"),
    ],
)
def test_misfits_are_named(update, options, message):
    with pytest.raises(TypeError, match=message):
        optimizer_of(update)(make_params("cpu"), **options)


def test_names_stay_out_of_the_source_and_new_numbers_compile_nothing(kernels):
    from apogee._runtime import backend

    def update(ümlaut, threadIdx, secret_state, *, lr=0.5, secret_rate=0.25):
        return ümlaut - lr * secret_rate * 0.8125 * threadIdx, secret_state + threadIdx

    params, loaded = make_params(kernels), backend.gpu_for(kernels)._loaded
    optimizer, before = optimizer_of(update)(params), snapshot(params)
    train(optimizer, params, [0])
    known = len(loaded)
    assert not any(word in source.variant for source in loaded for word in ("secret", "mlaut", "8125"))
    optimizer.param_groups[0].update(lr=1, secret_rate=-0.125)
    train(optimizer, params, [0])
    assert len(loaded) == known
    assert_rounded(params[0], exact(before[0]))
