"""Unscaling, accumulation, overflow and the step."""

import math
import warnings

import pytest
import torch
from torch import nn

from apex import amp
from apex.amp.scaler import LossScaler
from apex.optimizers import FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD
from apex.parallel.LARC import LARC
from support.amp_runs import Weights, backward, master_grads, scales, start, values
from support.compare import assert_same, snapshot

scaled_levels = pytest.mark.parametrize("level", ["O1", "O2"])


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
@pytest.mark.parametrize("loss_scale", [None, "dynamic", "128.0"])
def test_gradients_are_scaled_inside_and_add_up_unscaled(device, level, loss_scale):
    model, optimizer = start(device, level, loss_scale=loss_scale)
    backward(model(1.0, 4.0), optimizer)
    with amp.scale_loss(model(2.0), optimizer) as scaled:
        scaled.backward()
        inside = model.first.grad[0].item()
    scale = {"128.0": 128, "dynamic": 1024}.get(loss_scale, 1024 if level in ("O1", "O2") else 1)
    assert inside == (3 if scale == 1 else 2 * scale)
    assert master_grads(optimizer) == [3, 4]
    optimizer.step()
    assert values(model.parameters()) == [0.625, 0.5]
    assert model.first.dtype == (torch.half if level in ("O2", "O3") else torch.float)


@scaled_levels
@pytest.mark.parametrize(
    "delays", [(False, False, False), (True, True, False), (False, True, False), (True, True, True)]
)
def test_each_contribution_is_divided_once_by_its_own_scale(device, level, delays):
    model, optimizer = start(device, level, num_losses=2)
    amp._amp_state.loss_scalers[1]._loss_scale = 16.0
    for factor, loss_id, delay in zip((1.0, 2.0, 4.0), (0, 1, 0), delays):
        backward(model(factor), (optimizer,), loss_id=loss_id, delay_unscale=delay)
        assert optimizer._amp_stash.params_have_scaled_gradients == delay
    optimizer.step()
    assert values(model.parameters()) == [0.125, 1]


@scaled_levels
@pytest.mark.parametrize("spoiled", [0, 1])
@pytest.mark.parametrize("delay", [False, True])
def test_an_overflow_in_any_micro_batch_skips_that_step_only(device, level, spoiled, delay, capsys):
    model, optimizer = start(device, level, lambda params: FusedAdam(params, 0.125), verbosity=1)
    capsys.readouterr()
    for index in range(2):
        backward(model(1.0), optimizer, model.first if index == spoiled else None, delay_unscale=delay and not index)
    assert optimizer._amp_stash.already_patched
    assert optimizer.step() is None
    assert capsys.readouterr().out == "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 512.0\n"
    assert (values(model.parameters()), dict(optimizer.state), "step" in optimizer.param_groups[0]) == (
        [1, 1],
        {},
        False,
    )
    optimizer.zero_grad()
    backward(model(1.0), optimizer)
    optimizer.step()
    assert values(model.parameters()) == pytest.approx([0.875, 1])
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 512.0, "unskipped": 1 if delay or spoiled else 2}}


@scaled_levels
def test_all_listed_optimizers_skip_and_no_other(device, level):
    models = [Weights().to(device) for _ in range(3)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.125) for model in models]
    amp.initialize(models, optimizers, opt_level=level, num_losses=2, max_loss_scale=8, verbosity=0)
    backward(models[0](1.0) + models[1](1.0), optimizers[:2], spoil=models[1].first)
    backward(models[2](1.0), optimizers[2], loss_id=1)
    for optimizer in optimizers:
        optimizer.step()
    assert (values(model.first for model in models), scales()) == ([1, 1, 0.875], [4, 8])


@scaled_levels
def test_a_parameter_of_two_optimizers_is_divided_once(device, level):
    model = Weights().to(device)
    optimizers = [torch.optim.SGD(model.parameters(), 0.125) for _ in range(2)]
    amp.initialize(model, optimizers, opt_level=level, loss_scale=8, verbosity=0)
    for _ in range(2):
        backward(model(1.0), optimizers)
    for optimizer in optimizers:
        optimizer.step()
    assert values([model.first]) == [0.5]


@scaled_levels
@pytest.mark.parametrize("delayed", [False, True])
def test_an_exception_loses_no_accumulated_gradient(device, level, delayed):
    model, optimizer = start(device, level)
    backward(model(1.0, 2.0), optimizer, delay_unscale=delayed)
    with pytest.raises(KeyError), amp.scale_loss(model(8.0), optimizer) as scaled:
        if not delayed:  # what a failed backward adds to a delayed sum cannot be told apart
            scaled.backward()
        raise KeyError
    backward(model(1.0), optimizer)
    assert master_grads(optimizer) == [2, 2]


@scaled_levels
@pytest.mark.parametrize("broken", ["loss", "gradient"])
def test_training_goes_on_after_a_run_of_nan(level, broken, recwarn):
    model, optimizer = start("cpu", level)
    for _ in range(200):
        optimizer.zero_grad()
        backward(model(math.nan if broken == "loss" else 1.0), optimizer, spoil=model.first)
        optimizer.step()
    assert (values(model.parameters()), scales()) == ([1, 1], [1 if broken == "loss" else 2.0**-126])
    for _ in range(1 if broken == "loss" else 2):  # only its gradients show that the first one's scale was too small
        optimizer.zero_grad()
        backward(model(2.0**-10 if level == "O1" else 1.0), optimizer)
        optimizer.step()
    assert scales() == [1024] and model.first[0] < 1
    assert ["the scale is not the cause" in str(warning.message) for warning in recwarn] == [True]


def test_a_scale_stays_below_one_for_gradients_that_need_it():
    model, optimizer = start("cpu", "O2", lambda params: torch.optim.SGD(params, 0.0), max_loss_scale=2.0)
    history = []
    for _ in range(6):
        optimizer.zero_grad()
        backward(model(2.0**18), optimizer)
        optimizer.step()
        history += scales()
    assert history == [1, 0.5, 0.25, 0.125, 0.125, 0.125]


def test_a_checkpoint_of_a_stalled_run_recovers():
    model, optimizer = start("cpu", "O2")
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 0.0, "unskipped": 3}})
    backward(model(1.0), optimizer)
    assert scales() == [1024]


def test_the_scale_grows_and_keeps_to_its_limits():
    scaler, history = LossScaler("dynamic", 16.0, 4.0, 2, min_loss_scale=2.0, max_loss_scale=32.0), []
    scaler._unskipped = 7
    for overflow in (0, 1, 1, 0, 0):
        scaler.clear_overflow_state()
        scaler._overflow_buf = torch.tensor([overflow], dtype=torch.int32)
        history.append((scaler.update_scale(), scaler.loss_scale()))
    assert history == [(False, 32), (True, 8), (True, 2), (False, 2), (False, 8)]


def test_a_static_scale_never_skips(device):
    model, optimizer = start(device, "O1", loss_scale=8.0)
    backward(model(1.0, 1.0), optimizer, spoil=model.first)
    optimizer.step()
    assert (values(model.parameters()), scales()) == ([-math.inf, 0.875], [8])


def test_a_delayed_check_leaves_its_result_in_the_buffer(device):
    model, optimizer = start(device, "O2")
    backward(model(1.0, 2.0), optimizer, spoil=model.first, delay_overflow_check=True)
    assert (amp._amp_state.loss_scalers[0]._overflow_buf.item(), scales()) == (1, [1024])
    assert master_grads(optimizer)[1] == 2 and not optimizer._amp_stash.already_patched


@scaled_levels
def test_sparse_gradients_stay_sparse(device, mixed_paths, level):
    model, optimizer = start(device, level, model=nn.Embedding(4, 2, sparse=True))
    for rows in ([1, 1], [2]):
        backward(model(torch.tensor(rows, device=device)).float().sum(), optimizer)
    (grad,) = (param.grad for param in amp.master_params(optimizer))
    assert grad.is_sparse and grad.to_dense()[:, 0].tolist() == [0, 2, 1, 0]


def test_a_gradient_made_with_create_graph_has_an_unscaled_derivative(device):
    model, optimizer = start(device, "O1")
    with warnings.catch_warnings(), amp.scale_loss(model.first.pow(3).sum(), optimizer) as scaled:
        warnings.simplefilter("ignore")
        scaled.backward(create_graph=True)
    assert values([model.first.grad, *torch.autograd.grad(model.first.grad.sum(), model.first)]) == [3, 6]


def test_an_earlier_gradient_inside_a_bucket_survives_the_bucket_being_refilled(device):
    model, optimizer = start(device, "O1")
    bucket = torch.ones(4, device=device)
    model.first.grad = bucket[:2]
    with amp.scale_loss(model(2.0), optimizer):
        model.first.grad = bucket.fill_(2048.0)[:2]
    assert master_grads(optimizer)[0] == 3


@pytest.mark.parametrize("clear", ["optimizer", "to_none", "model"])
@scaled_levels
def test_every_way_of_clearing_gradients(device, level, clear):
    model, optimizer = start(device, level)
    for _ in range(2):
        backward(model(1.0), optimizer)
        optimizer.step()
        (model if clear == "model" else optimizer).zero_grad(**({"set_to_none": True} if clear == "to_none" else {}))
    assert values([model.first]) == [0.75]


@scaled_levels
def test_parameters_unfrozen_or_added_later(device, level):
    model, extra = Weights(), nn.Parameter(torch.ones(1, device=device, dtype=torch.half if level == "O2" else None))
    model.second.requires_grad_(False)
    model, optimizer = start(device, level, model=model)
    backward(model(1.0), optimizer)
    model.second.requires_grad_(True)
    optimizer.add_param_group({"params": extra})
    backward(model(1.0, 4.0) + extra.float().sum(), optimizer)
    optimizer.step()
    assert values([*model.parameters(), extra]) == [0.75, 0.5, 0.875]
    assert {param.dtype for param in amp.master_params(optimizer)} == {torch.float}
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [extra]})


@pytest.mark.parametrize(
    "build",
    [
        lambda params: torch.optim.SGD(params, 2.0**-14),
        lambda params: FusedSGD(params, 2.0**-14),
        lambda params: FusedSGD(params, 2.0**-14, materialize_master_grads=False),
        lambda params: FusedAdam(params, 2.0**-14),
        lambda params: FusedAdam(params, 2.0**-14, max_grad_norm=9.0),
        lambda params: FusedLAMB(params, 2.0**-14, weight_decay=0.0, max_grad_norm=0.0),
        lambda params: FusedNovoGrad(params, 2.0**-14 * 2**0.5, betas=(0.0, 0.0)),
        lambda params: LARC(torch.optim.SGD(params, 2.0**-14)),
    ],
)
def test_masters_add_up_steps_too_small_for_the_model(device, build):
    model, optimizer = start(device, "O2", build)
    for _ in range(8):
        optimizer.zero_grad()
        backward(model(1.0, 1.0), optimizer)
        optimizer.step()
    assert values(model.parameters()) == [1 - 2.0**-11] * 2
    assert master_grads(optimizer) == [None, None]


def test_sgd_on_scaled_model_gradients_accumulates_across_scales(device):
    build = lambda params: FusedSGD(params, 0.125, materialize_master_grads=False)  # noqa: E731
    model, optimizer = start(device, "O2", build, num_losses=2)
    amp._amp_state.loss_scalers[1]._loss_scale = 16.0
    backward(model(1.0, 4.0), optimizer)
    backward(model(2.0), optimizer, loss_id=1)
    assert (optimizer.most_recent_scale, master_grads(optimizer)) == (16, [None, None])
    optimizer.step()
    assert values(model.parameters()) == [0.625, 0.5]
    optimizer.zero_grad()
    for _ in range(2):  # each term fits float16 and the sum does not
        backward(model(60.0), optimizer)
    optimizer.step()
    assert values(model.parameters()) == [0.625, 0.5]


@scaled_levels
def test_lbfgs_evaluates_its_closure_on_fresh_weights(level):
    model, optimizer = start("cpu", level, lambda params: torch.optim.LBFGS(params, max_iter=5), max_loss_scale=64.0)
    losses = []

    def closure():
        optimizer.zero_grad()
        losses.append(sum((param.float() - 3).square().sum() for param in model.parameters()))
        backward(losses[-1], optimizer, spoil=model.first if len(losses) == 2 else None)
        return losses[-1]

    assert optimizer.step(closure=closure).item() == 16
    assert values(model.parameters()) == pytest.approx([3, 3], abs=2e-3) and scales() == [32]


def test_the_step_runs_without_casts():
    class Probe(torch.optim.SGD):
        def step(self, closure=None, size=1):
            return torch.mm(torch.ones(size, size), torch.ones(size, size))

    _, optimizer = start("cpu", "O1", lambda params: Probe(params, 0.1))
    assert_same(optimizer.step(size=2), torch.full((2, 2), 2.0))


@scaled_levels
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_schedulers_work_and_do_not_warn_after_a_skip(level, scheduler_first, recwarn):
    model = Weights()
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    group, schedule = optimizer.param_groups[0], lambda: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    scheduler = schedule() if scheduler_first else None
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=8.0, verbosity=0)
    scheduler = scheduler or schedule()
    for spoil in (model.first, None):
        optimizer.zero_grad()
        backward(model(1.0), optimizer, spoil)
        optimizer.step()
        scheduler.step()
    assert values([model.first]) == [0.875] and optimizer.param_groups[0] is group
    assert [str(warning.message) for warning in recwarn] == []


def test_misuse_is_named():
    loss = torch.ones(())
    with pytest.raises(RuntimeError, match="internal Amp state has not been initialized"):
        backward(loss, [])
    model, optimizer = start("cpu", "O1")
    with pytest.raises(RuntimeError, match=r"optimizers\[1\], a SGD, did not go through"):
        backward(loss, [optimizer, torch.optim.SGD(model.parameters(), 1)])
    with pytest.raises(IndexError, match="num_losses=1"):
        backward(loss, optimizer, loss_id=1)


@scaled_levels
@pytest.mark.parametrize("loss_scale, syncs", [("dynamic", 1), (128.0, 0)])
def test_host_syncs_in_a_block_and_its_step(gpu, level, loss_scale, syncs):
    model, optimizer = start(gpu, level, FusedAdam, loss_scale=loss_scale)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            backward(model(1.0, 1.0), optimizer)
            backward(model.first.float().sum(), optimizer)  # O2 has to look for stale weights
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 2 * syncs


@scaled_levels
def test_memory_stays_flat(gpu, level):
    import gc

    gc.disable()  # so that a reference cycle would show
    try:
        used = []
        for run in range(20):
            model, optimizer = start(gpu, level, FusedAdam, model=nn.Linear(512, 512))
            for step in range(25 if run else 500):
                optimizer.zero_grad()
                backward(model(torch.ones(4, 512, device=gpu)).float().mean(), optimizer)
                optimizer.step()
                used += [torch.cuda.memory_allocated()] * (step >= 5)
    finally:
        gc.enable()
    assert max(used) - min(used) < 512 * 512


def test_the_old_handle(device):
    model = Weights().to(device)
    handle = amp.init()
    optimizer = handle.wrap_optimizer(torch.optim.SGD(model.parameters(), 0.125), num_loss=2)
    for factors in ([1.0, 2.0], [math.inf, 1.0]):
        optimizer.zero_grad()
        for factor in factors:
            with optimizer.scale_loss(model(factor)) as scaled:
                scaled.backward()
        before = snapshot(model.first)
        optimizer.step()
    assert values([before, model.first]) == [0.625, 0.625]
    with pytest.raises(RuntimeError, match="The old Amp API is no longer supported"), handle.scale_loss(
        scaled, optimizer
    ):
        pass
    handle._deactivate()
    handle._deactivate()
    assert not handle.is_active() and not amp.init(enabled=False).is_active()
