import copy

import pytest
import torch

from apex.parallel.LARC import LARC
from support.compare import F16, F64, FLOATS, assert_rounded, assert_same, exact, name_of
from support.optimizers import make_params, set_grads, train


@pytest.mark.parametrize("clip", [True, False])
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_gradients_are_rescaled_and_the_decay_is_applied_once(device, dtype, clip):
    params = make_params(device, dtype, [(7,), (40,), (3,), (2,)])
    set_grads(params, 0)
    params[1].grad /= 1024
    params[2].grad.zero_()
    params[3].data.zero_()
    wanted = []
    for p, g in ((exact(param), exact(param.grad)) for param in params):
        rate = 0.02 * p.norm() / (g.norm() + 0.01 * p.norm() + 1e-8)
        wanted.append((g + 0.01 * p) * (min(rate / 0.5, 1) if clip else rate) if p.any() and g.any() else g)
    inner, decays = torch.optim.SGD(params, 0.5, weight_decay=0.01), []
    inner.step = lambda: decays.append(inner.param_groups[0]["weight_decay"])
    LARC(inner, clip=clip).step()
    for param, want in zip(params, wanted):
        assert_rounded(param.grad, want)
    assert (decays, inner.param_groups[0]["weight_decay"]) == ([0], 0.01)


def test_float16_norms_do_not_overflow(device):
    param = torch.full((10000,), 1000.0, dtype=F16, device=device)
    param.grad = param.clone()
    LARC(torch.optim.SGD([param], 1.0), trust_coefficient=0.5).step()
    assert bool((param == 500).all())


def test_the_decay_comes_back_when_the_inner_step_raises():
    params = make_params("cpu")
    inner = torch.optim.SGD(params, 0.5, weight_decay=0.01)
    inner.step = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        train(LARC(inner), params, [0])
    assert inner.param_groups[0]["weight_decay"] == 0.01


def test_schedulers_closures_loads_and_copies():
    params = make_params("cpu", F64)
    optimizer = LARC(torch.optim.SGD(params, 0.5, momentum=0.9))
    twins, twin_optimizer = copy.deepcopy((params, optimizer))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    assert optimizer.step(lambda: set_grads(params, 0) or "loss") == "loss"
    train(twin_optimizer, twins, [0])
    assert_same(params, twins)
    optimizer.load_state_dict(optimizer.state_dict())
    scheduler.step()
    optimizer.zero_grad(set_to_none=True)
    assert (optimizer.optim.param_groups[0]["lr"], params[0].grad) == (0.25, None)
    assert optimizer.state is optimizer.optim.state
