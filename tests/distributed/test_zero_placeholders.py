"""What a program does to `.grad`, and what torch's tools do, while DistributedFusedAdam has the gradients."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex import amp
from apex.contrib.clip_grad import clip_grad_norm_
from support import formulas
from support.compare import F16, F32, assert_rounded, assert_same, exact, snapshot
from support.machine import grad_scaler, needs_torch
from support.ranks import SOME_GROUPS, on_ranks
from support.zero import (
    SMALL,
    DistributedFusedAdam,
    build,
    local_grads,
    loss_for,
    make_params,
    mean_grads,
    step_and_compare,
    train,
)


@pytest.mark.parametrize("order", [2, 1, math.inf])
@on_ranks(*SOME_GROUPS)
def test_our_clip_grad_norm_clips_any_choice_of_parameters(order, device):
    params, (outsider,) = make_params(device), make_params(device, shapes=[(3,)])
    optimizer = build(params)
    for chosen in (range(6), (0, 1)):
        optimizer.zero_grad()
        loss_for(params, 0).backward()
        outsider.grad = torch.ones_like(outsider)
        grads = [*mean_grads(params, 0), exact(outsider.grad)]
        want = formulas.total_norm([grads[index] for index in (*chosen, 6) if grads[index].numel()], order)
        assert_rounded(clip_grad_norm_([outsider, *(params[index] for index in chosen)], 0.5, order), want)
        assert_rounded(outsider.grad, grads[6] * 0.5 / (want + 1e-6))
        step_and_compare(optimizer, [grads[i] * 0.5 / (want + 1e-6) if i in chosen else grads[i] for i in range(6)])


@on_ranks(*SOME_GROUPS)
def test_what_cannot_reach_the_gradients_raises_with_the_cure(device):
    params = make_params(device)
    optimizer = build(params)
    loss_for(params, 0).backward()
    for call in (
        lambda: nn.utils.clip_grad_norm_(params, 1.0),
        lambda: nn.utils.clip_grad_value_(params, 1.0),
        lambda: params[1].grad.data.mul_(2),
        torch.optim.SGD(params, lr=1.0).step,
    ):
        with pytest.raises(RuntimeError, match="optimizer.clip_grad_norm"):
            call()
    step_and_compare(optimizer, mean_grads(params, 0))


@on_ranks(*SOME_GROUPS)
def test_the_model_can_be_copied_and_converted(device):
    params = make_params(device)
    model, optimizer = nn.ParameterList(params), build(params)
    loss_for(params, 0).backward()
    assert all(param.grad is None for param in copy.deepcopy(model))
    model.double().cpu().to(device, F32)
    step_and_compare(optimizer, mean_grads(params, 0))
    train(optimizer, [1])


@on_ranks(*SOME_GROUPS)
def test_gradients_add_up_when_a_graph_is_made_of_them(device):
    params = make_params(device)
    optimizer = build(params)
    for seed in range(2):
        torch.autograd.backward(loss_for(params, seed), create_graph=True)
    step_and_compare(optimizer, mean_grads(params, 0, 1))


@on_ranks(*SOME_GROUPS)
def test_an_assigned_gradient_replaces_one_that_a_step_has_used(device):
    params = make_params(device)
    optimizer = build(params)
    for seed in range(2):
        nn.ParameterList(params).zero_grad(set_to_none=True)
        for param, grad in zip(params, local_grads(params, seed)):
            param.grad = grad.to(param)
        step_and_compare(optimizer, mean_grads(params, seed))


@on_ranks(*SOME_GROUPS)
def test_a_group_that_maximizes_climbs(device):
    params = make_params(device)
    optimizer = build(params)
    optimizer.param_groups[0]["maximize"] = True
    optimizer.load_state_dict(optimizer.state_dict())
    loss_for(params, 0).backward()
    step_and_compare(optimizer, [-grad if index < 2 else grad for index, grad in enumerate(mean_grads(params, 0))])


@on_ranks(*SOME_GROUPS)
def test_the_attributes_of_a_scaler_are_followed(device):
    params = make_params(device)
    optimizer = build(params)
    (loss_for(params, 0) * 8).backward()
    before = snapshot([params, optimizer.state_dict()])
    optimizer.grad_scale, optimizer.found_inf = None, torch.tensor(float(dist.get_rank() == 0), device=device)
    optimizer.step()
    assert_same(snapshot([params, optimizer.state_dict()]), before)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(8.0, device=device), torch.zeros((), device=device)
    step_and_compare(optimizer, mean_grads(params, 0))


@on_ranks(*SOME_GROUPS)
def test_a_rank_without_a_backward_unscales_and_clips_like_the_others(device):
    params = make_params(device, F16)
    optimizer, scaler, size = build(params), grad_scaler(device, init_scale=64.0), dist.get_world_size()
    active = range(max(size - 1, 1))
    for seed in range(2):
        nn.ParameterList(params).zero_grad()
        loss = scaler.scale(loss_for(params, seed))
        if dist.get_rank() in active:
            loss.backward()
        scaler.unscale_(optimizer)
        grads = [grad * len(active) / size for grad in mean_grads(params, seed, ranks=active)]
        assert_rounded(clip_grad_norm_(params, 0.5), formulas.total_norm(grads))
        step_and_compare(optimizer, formulas.clipped(grads, 0.5), lambda: scaler.step(optimizer))
        scaler.update()


@pytest.mark.parametrize("level, overlap", [("O1", True), ("O2", True), ("O2", False)])
@on_ranks(*SOME_GROUPS)
def test_amp_with_accumulation_an_idle_rank_and_an_overflow(level, overlap, device):
    model, size = nn.ParameterList(make_params(device)), dist.get_world_size()
    optimizer = build(list(model), overlap_grad_sync=overlap)
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, max_loss_scale=64.0, verbosity=0)
    params, active = list(model), range(max(size - 1, 1))

    def backward(seed, poison=0.0):
        with amp.scale_loss(loss_for(params, seed) + params[0][0].float() * poison, optimizer) as loss:
            if dist.get_rank() in active:
                loss.backward()

    for clear in (optimizer.zero_grad, model.zero_grad):
        clear()
        backward(0, math.inf if dist.get_rank() == 0 else 0.0)
        before = snapshot([params, optimizer.state_dict()])
        optimizer.step()
        assert_same(snapshot([params, optimizer.state_dict()]), before)
        clear()
        with optimizer.no_sync():
            backward(1)
        backward(2)
        backward(3)
        step_and_compare(optimizer, [grad * len(active) / size for grad in mean_grads(params, 1, 2, 3, ranks=active)])
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 16


@on_ranks(2)
def test_torchs_wrapper_is_refused():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    wrapper = nn.parallel.DistributedDataParallel(model, process_group=dist.new_group())
    optimizer = DistributedFusedAdam(model.parameters(), bucket_cap_mb=SMALL)
    with pytest.raises(RuntimeError, match="Leave the model unwrapped"):
        for _ in range(2):
            wrapper(torch.ones(16)).sum().backward()
            optimizer.step()


@needs_torch(2, 1)
@on_ranks(2)
def test_a_model_compiles_while_it_has_placeholders():
    model = nn.Linear(4, 2)
    optimizer = DistributedFusedAdam(model.parameters(), bucket_cap_mb=SMALL)
    model(torch.ones(4)).sum().backward()
    torch.compile(model, backend="aot_eager", fullgraph=True)(torch.ones(4)).sum().backward()
    step_and_compare(optimizer, [exact(torch.full_like(param, 2)) for param in model.parameters()])
