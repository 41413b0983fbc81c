"""A run that is saved and resumed equals one that never stopped."""

import itertools

import pytest
import torch

from apex import amp
from apex.optimizers import FusedAdam, FusedNovoGrad
from support.amp_runs import Weights, backward, scales, start, values
from support.compare import assert_same, snapshot

BUILDS = {
    "sgd": lambda params: torch.optim.SGD(params, 0.01, 0.9),
    "fused_adam": lambda params: FusedAdam(params, 0.01),
    "novograd": lambda params: FusedNovoGrad(params, 0.01),
}


def train(model, optimizer, factors):
    for factor in factors:
        optimizer.zero_grad()
        backward(model(factor, 0.3), optimizer, spoil=model.first if factor == 0 else None)
        optimizer.step()


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.parametrize("order", ["".join(order) for order in itertools.permutations("moi")] + ["ismo", "isom"])
def test_any_load_order(level, name, order):
    """m loads the model, o the optimizer, i initializes, and s takes a step that the loads must undo."""
    model, optimizer = start("cpu", level, BUILDS[name], loss_scale="dynamic")
    train(model, optimizer, [0.7, 0, 0.001])
    saved = snapshot([model.state_dict(), optimizer.state_dict(), amp.state_dict()])
    train(model, optimizer, [0.2, 0.9])
    want = snapshot([model.state_dict(), optimizer.state_dict(), amp.state_dict()])

    model = Weights()
    optimizer = BUILDS[name](list(model.parameters()))
    actions = {
        "m": lambda: model.load_state_dict(saved[0]),
        "o": lambda: optimizer.load_state_dict(saved[1]),
        "i": lambda: amp.initialize(model, optimizer, opt_level=level, loss_scale="dynamic", verbosity=0),
        "s": lambda: train(model, optimizer, [0.5]),
    }
    for letter in order:
        actions[letter]()
    amp.load_state_dict(saved[2])
    train(model, optimizer, [0.2, 0.9])
    assert_same([model.state_dict(), optimizer.state_dict(), amp.state_dict()], want)


def test_tiny_second_moments_survive_a_load_before_set_up():
    model, optimizer = start("cpu", "O2", torch.optim.Adam)
    train(model, optimizer, [2.0**-10])
    saved = snapshot(optimizer.state_dict())
    _, optimizer = start("cpu", "O2", torch.optim.Adam)
    optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["state"][0]["exp_avg_sq"][0].item() == pytest.approx(2.0**-20 / 1000)


@pytest.mark.parametrize("name", BUILDS)
def test_loaded_weights_beat_the_masters_and_unchanged_ones_keep_their_precision(device, name):
    model, optimizer = start(device, "O2", BUILDS[name])
    train(model, optimizer, [1.0])
    precise = values(amp.master_params(optimizer))[1]
    model.load_state_dict({**model.state_dict(), "first": torch.full((2,), 5.0)})
    optimizer.param_groups[0]["lr"] = 0.0
    train(model, optimizer, [1.0])
    assert values([model.first, *amp.master_params(optimizer)]) == [5, 5, precise]
    assert precise != model.second[0].item()


def test_a_script_that_saves_the_masters_itself_resumes_exactly(device):
    model, optimizer = start(device, "O2", BUILDS["fused_adam"])
    train(model, optimizer, [1.0])
    weights, state, masters = snapshot([model.state_dict(), optimizer.state_dict(), list(amp.master_params(optimizer))])
    model, optimizer = start(device, "O2", BUILDS["fused_adam"])
    model.load_state_dict(weights)
    optimizer._lazy_init_maybe_master_weights()
    optimizer._amp_stash.lazy_init_called = True
    optimizer.load_state_dict(state)
    for param, master in zip(amp.master_params(optimizer), masters):
        param.data.copy_(master)
    optimizer.step()
    assert_same(list(amp.master_params(optimizer)), masters)


def test_scaler_entries_load_in_order_and_misfits_are_reported(capsys):
    entries = {
        f"loss_scaler{index}": {"loss_scale": scale, "unskipped": 0} for index, scale in [(5, 0.0), (0, 4.0), (1, 8.0)]
    }
    with pytest.raises(RuntimeError, match="Call amp.initialize before"):
        amp.load_state_dict(entries)
    start("cpu", "O1", num_losses=2)
    with pytest.raises(RuntimeError, match=r'Unexpected key\(s\) in state_dict: "other"\. '):
        amp.load_state_dict({**entries, "other": 1})
    assert scales() == [2.0**-126, 4]
    assert capsys.readouterr().out.splitlines() == [
        "Warning: state_dict contains 4 entries, while 2 loss_scalers are used",
        "Skipping loss_scaler[2], since num_losses was set to 2",
    ]
