"""Save, rebuild, load and go on: the same as never having stopped."""

import copy
import io
import pickle

import pytest
import torch

from apex.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedSGD
from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same, exact, name_of, snapshot
from support.machine import needs_torch
from support.optimizers import RECIPES, make_params, train

every_recipe = pytest.mark.parametrize("name", RECIPES)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


@every_recipe
@pytest.mark.parametrize("dtype", [BF16, F32], ids=name_of)
@pytest.mark.parametrize("steps_before, weights_first", [(0, True), (2, True), (2, False)])
def test_resuming_is_exact(device, name, dtype, steps_before, weights_first):
    params, resumed = make_params(device, dtype), [torch.zeros_like(p) for p in make_params(device, dtype)]
    optimizer, successor = RECIPES[name].build(params), RECIPES[name].build(resumed, lr=9.0)
    train(optimizer, params, range(steps_before))
    weights, saved = through_a_file([[param.detach() for param in params], optimizer.state_dict()])
    untouched = snapshot(saved)
    loads = [lambda: [p.copy_(w) for p, w in zip(resumed, weights)], lambda: successor.load_state_dict(saved)]
    for load in loads if weights_first else reversed(loads):
        load()
    train(optimizer, params, [5])
    train(successor, resumed, [5])
    assert_same([resumed, successor.state_dict()], [params, optimizer.state_dict()])
    assert_same(snapshot(saved), untouched)


@every_recipe
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_step_like_the_original(device, name, clone):
    params = make_params(device, BF16)
    optimizer = RECIPES[name].build(params)
    train(optimizer, params, [0])
    twins, twin_optimizer = clone((params, optimizer))
    train(optimizer, params, [1])
    train(twin_optimizer, twins, [1])
    assert_same([twins, twin_optimizer.state_dict()], [params, optimizer.state_dict()])


def test_a_pickle_made_by_apex_steps():
    """It names Apex's module and holds only what torch's `__getstate__` keeps."""
    params, twins = make_params("cpu"), make_params("cpu")
    optimizer, reference = FusedAdam(params), FusedAdam(twins)
    restored = pickle.loads(b"capex.optimizers.fused_adam\nFusedAdam\n.").__new__(FusedAdam)
    restored.__setstate__({key: getattr(optimizer, key) for key in ("defaults", "state", "param_groups")})
    train(restored, params, [0])
    train(reference, twins, [0])
    assert_same(params, twins)


@pytest.mark.parametrize(
    "theirs, ours",
    [
        (lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.1), FusedAdam),
        (lambda p: torch.optim.AdamW(p, 0.125), lambda p: FusedAdam(p, capturable=True)),
        (lambda p: torch.optim.Adam(p, 0.1, weight_decay=0.1), lambda p: FusedAdam(p, adam_w_mode=False)),
        (lambda p: torch.optim.SGD(p, 0.1, 0.9, 0.3, 0.1), lambda p: FusedSGD(p, 1.0)),
        (lambda p: torch.optim.SGD(p, 0.1), lambda p: FusedSGD(p, 1.0)),
        (lambda p: torch.optim.Adagrad(p, 0.1, weight_decay=0.1, initial_accumulator_value=0.5), FusedAdagrad),
    ],
)
@pytest.mark.parametrize("steps_before", [0, 3])
def test_torch_checkpoints_go_on_as_under_torch(device, theirs, ours, steps_before):
    params = make_params("cpu", F64)
    reference = theirs(params)
    train(reference, params, range(steps_before))
    resumed = [param.detach().to(device, copy=True) for param in params]
    optimizer = ours(resumed)
    optimizer.load_state_dict(reference.state_dict())
    train(reference, params, [5, 6])
    train(optimizer, resumed, [5, 6])
    for param, want in zip(resumed, params):
        assert_rounded(param, exact(want))


def test_capturable_and_plain_checkpoints_are_interchangeable(device):
    params = make_params(device)
    plain, capturable = FusedAdam(params, lr=0.5), FusedAdam(params, capturable=True)
    held = capturable.param_groups[0]["lr"]
    train(plain, params, [0, 1])
    capturable.load_state_dict(plain.state_dict())
    train(capturable, params, [2])
    plain.load_state_dict(capturable.state_dict())
    assert capturable.param_groups[0]["lr"] is held and held.item() == 0.5
    assert [(type(plain.param_groups[0][key]), plain.param_groups[0][key]) for key in ("lr", "step")] == [
        (float, 0.5),
        (int, 3),
    ]


@pytest.mark.parametrize("saved_dtype, value", [(F32, 2.0**-30), (F16, 0.5)])
@pytest.mark.parametrize("kind", [FusedAdam, FusedLAMB])
def test_moments_of_float16_parameters_load_as_float32(kind, saved_dtype, value):
    params = make_params("cpu", F16, [(2,)])
    optimizer = kind(params)
    train(optimizer, params, [0])
    saved = snapshot(optimizer.state_dict())
    saved["state"][0]["exp_avg_sq"] = torch.full((2,), value, dtype=saved_dtype)
    optimizer.load_state_dict(saved)
    assert_same(optimizer.state[params[0]]["exp_avg_sq"], torch.full((2,), value))


def test_a_checkpoint_without_masters_refreshes_them():
    params = make_params("cpu", BF16)
    optimizer = RECIPES["adam_masters"].build(params)
    train(optimizer, params, [0])
    saved = optimizer.state_dict()
    del saved["master_params"]
    for state in saved["state"].values():
        del state["master_param"]
    optimizer.load_state_dict(saved)
    assert_same(optimizer.param_groups_master[0]["params"], [param.float() for param in params[:-1]])


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda saved: saved.pop("state"), "has no 'state'"),
        (lambda saved: saved["param_groups"].pop(), "different number of parameter groups"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), r"\['param_groups'\]\[0\] doesn't match the size"),
        (lambda saved: saved["param_groups"][1].update(amsgrad=True), r"\[1\] has amsgrad=True"),
        (lambda saved: saved["param_groups"][1].update(grad_averaging=True), r"\[1\] has 'grad_averaging'"),
        (lambda saved: saved["settings"].update(adam_w_mode=False), "adam_w_mode=False"),
        (lambda saved: saved["state"][2].update(step=-1), r"\['step'\] is -1, not a count"),
        (lambda saved: saved["master_params"][1].insert(0, torch.zeros((), device="meta")), "on the meta device"),
        (lambda saved: saved["state"][2].pop("exp_avg"), r"\['state'\]\[2\].*has no 'exp_avg'"),
        (lambda saved: saved["state"][2].update(exp_avg=torch.zeros(5, 9)), r"\[2\]\['exp_avg'\] has shape \(5, 9\)"),
        (lambda saved: saved["master_params"][1].insert(0, torch.zeros(3)), r"\['master_params'\]\[1\]\[0\] has shape"),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(spoil, message):
    params = make_params("cpu", BF16)
    optimizer = RECIPES["adam_masters"].build(params)
    train(optimizer, params, [0])
    saved = snapshot(optimizer.state_dict())
    train(optimizer, params, [1])
    before = snapshot(optimizer.state_dict())
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict(), before)


def test_uneven_step_counts_go_on(device):
    params = make_params("cpu", F64)
    reference = torch.optim.AdamW(params)
    train(reference, params[:1], range(5))
    train(reference, params, [5])
    resumed = [param.detach().to(device, copy=True) for param in params]
    optimizer = FusedAdam(resumed)
    optimizer.load_state_dict(reference.state_dict())
    train(reference, params, [6])
    train(optimizer, resumed, [6])
    assert optimizer.param_groups[0]["step"] == 7
    for param, want in zip(resumed, params):
        assert_rounded(param, exact(want))


@needs_torch(2, 7)
def test_another_kind_of_decay_is_refused():
    params = make_params("cpu")
    with pytest.raises(ValueError, match="adam_w_mode=False"):
        FusedAdam(params).load_state_dict(torch.optim.Adam(params, weight_decay=0.1).state_dict())


def test_loading_keeps_the_group_dicts_and_a_clients_keys():
    params = make_params("cpu")
    saved = FusedAdam([{"params": params, "name": "all"}]).state_dict()
    optimizer = FusedAdam(params)
    group = optimizer.param_groups[0]
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0] is group and group["name"] == "all"
