"""Accumulating, reducing, clipping and unscaling."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from apogee._runtime.versions import TORCH
from support import formulas
from support.compare import assert_rounded, assert_same, snapshot
from support.machine import grad_scaler
from support.ranks import GROUPS, on_ranks
from support.zero import build, local_grads, loss_for, make_params, mean_grads, step_and_compare, train


@on_ranks(*GROUPS)
def test_gradients_add_up_until_zero_grad(device):
    for options in ({}, dict(overlap_grad_sync=False, pipeline_size=1), dict(capturable=True, overlap_param_sync=True)):
        params = make_params(device)
        optimizer = build(params, **options)
        with optimizer.no_sync():
            loss_for(params, 0).backward()
        assert_same(params[1].grad, local_grads(params, 0)[1].to(params[1]))
        with optimizer.no_sync(greedy_grad_copy=True):
            loss_for(params, 1).backward()
        assert "divided among the ranks" in repr(params[1].grad)
        loss_for(params, 2).backward()
        loss_for(params, 3).backward()
        for param, grad in zip(params, local_grads(params, 4)):
            param.grad = grad.to(param).to_sparse() if param.dim() == 2 else grad.to(param)
        optimizer.grad_sync()
        optimizer.grad_sync()
        for _ in range(2):
            step_and_compare(optimizer, mean_grads(params, 0, 1, 2, 3, 4))
        optimizer.param_sync()
        train(optimizer, [5])


@on_ranks(*GROUPS)
def test_sums(device):
    params = make_params(device)
    optimizer = build(params, average_grad_sync=False)
    loss_for(params, 0).backward()
    step_and_compare(optimizer, [grad * dist.get_world_size() for grad in mean_grads(params, 0)])


@on_ranks(*GROUPS)
def test_parameters_unused_on_some_ranks(device):
    size = dist.get_world_size()
    uses = [  # for each step, the parameters that each rank uses
        [[1, 5], [0, 4], [3], [0, 1, 2, 3, 4, 5]],
        [[0, 1, 2, 3, 4, 5], [], [1], []],  # some ranks run no backward
        [[5], [1], [4, 0], [1]],
    ]
    for options in ({}, dict(contiguous_grad_buffer=True)):
        params = make_params(device)
        optimizer = build(params, **options)
        for seed, used in enumerate(uses):
            optimizer.zero_grad()
            if used[dist.get_rank()]:
                loss_for(params, seed, used[dist.get_rank()]).backward()
            if all(used):  # the caller's own collective finds none of ours pending
                count = torch.ones(1, device=device)
                dist.all_reduce(count)
                assert count.item() == size
            grads = [local_grads(params, seed, rank) for rank in range(size)]
            means = [sum(grads[r][i] * (i in used[r]) for r in range(size)) / size for i in range(len(params))]
            optimizer.grad_sync()
            step_and_compare(optimizer, means)


@on_ranks(*GROUPS)
def test_frozen_parameters(device):
    for options in ({}, dict(contiguous_param_buffer=True, contiguous_grad_buffer=True)):
        params = make_params(device)
        params[1].requires_grad_(False)
        optimizer = build(params, **options)
        loss_for(params, 0).backward()
        grads = mean_grads(params, 0)
        step_and_compare(optimizer, [grads[0], None, *grads[2:]])
        params[1].grad = local_grads(params, 0)[1].to(params[1])
        step_and_compare(optimizer, grads)
        params[1].requires_grad_(True)
        train(optimizer, [1])


@on_ranks(*GROUPS)
def test_a_gradient_that_comes_twice_in_one_pass(device):
    params = make_params(device)
    optimizer, options = build(params), dict(use_reentrant=True) if TORCH >= (1, 11) else {}
    for _ in range(2):
        optimizer.zero_grad()
        one = torch.ones((), device=device, requires_grad=True)
        inner = checkpoint(lambda x: x * loss_for(params, 0), one, **options)
        (inner + loss_for(params, 1)).backward()
        step_and_compare(optimizer, mean_grads(params, 0, 1))


@on_ranks(*GROUPS)
def test_norms_and_clipping(device):
    params = make_params(device)
    optimizer = build(params)
    loss_for(params, 0).backward()
    grads = mean_grads(params, 0)
    assert_rounded(optimizer.grad_norm(), formulas.total_norm(grads))
    assert_rounded(optimizer.grad_norm(params[:1]), formulas.total_norm(grads[:1]))
    assert optimizer.grad_norm([]).item() == 0
    with optimizer.no_sync():
        loss_for(params, 1).backward()
    assert optimizer.unscale_grads(torch.tensor([0.25]), None, True) == {device: 0}
    grads = [grad / 4 for grad in mean_grads(params, 0, 1)]
    assert_rounded(optimizer.clip_grad_norm(0.5), formulas.total_norm(grads))
    grads = formulas.clipped(grads, 0.5)
    for force in (False, True):
        assert_rounded(optimizer.grad_norm(force=force), formulas.total_norm(grads))
    step_and_compare(optimizer, grads)
    train(optimizer, [2])


@on_ranks(*GROUPS)
def test_the_same_update_at_any_loss_scale(device):
    for scale, unscale, deferred in [
        (2.0**70, "ours", False),
        (2.0**16, "torch's", False),
        (2.0**16, "torch's", True),
        (4.0, "in step", False),
    ]:
        params = make_params(device)
        optimizer, scaler = build(params), grad_scaler(device, init_scale=scale)
        scaler.scale(loss_for(params, 0)).backward()
        grads = mean_grads(params, 0, 1) if deferred else mean_grads(params, 0)
        if deferred:
            with optimizer.no_sync():
                scaler.scale(loss_for(params, 1)).backward()
        if unscale == "ours":
            optimizer.unscale_grads(grad_scaler=scaler)
            with pytest.raises(RuntimeError, match="already unscaled"):
                optimizer.unscale_grads(grad_scaler=scaler)
        elif unscale == "torch's":
            scaler.unscale_(optimizer)
        if unscale != "in step":
            assert_rounded(optimizer.clip_grad_norm(0.5), formulas.total_norm(grads))
            grads = formulas.clipped(grads, 0.5)
        step_and_compare(optimizer, grads, lambda scaler=scaler, optimizer=optimizer: scaler.step(optimizer))
        scaler.update()
        assert scaler.get_scale() == scale


@on_ranks(*GROUPS)
def test_an_overflow_on_one_rank_skips_the_step_on_all(device):
    capturable = dict(capturable=True, param_sync_dtype=torch.bfloat16)
    for options in ({}, capturable, dict(capturable=True, param_sync_dtype=torch.int32, contiguous_param_buffer=True)):
        params = make_params(device)
        optimizer, scaler = build(params, **options), grad_scaler(device, init_scale=8.0)
        before = snapshot([params, optimizer.state_dict()])
        poison = float("inf") if dist.get_rank() == dist.get_world_size() - 1 else 0.0
        scaler.scale(loss_for(params, 0) + params[0][0] * poison).backward()
        assert optimizer.step(lambda: 7, grad_scaler=scaler) == 7
        scaler.update()
        assert scaler.get_scale() == 4
        assert_same(snapshot([params, optimizer.state_dict()]), before)
        optimizer.zero_grad()
        scaler.scale(loss_for(params, 1)).backward()
        step = lambda scaler=scaler, optimizer=optimizer: scaler.step(optimizer)  # noqa: E731
        whole = (lambda master, _: master) if optimizer.param_sync_dtype is torch.int32 else None
        step_and_compare(optimizer, mean_grads(params, 1), step, whole)


@on_ranks(*GROUPS)
def test_a_backward_pass_that_raises(device):
    params = make_params(device)
    optimizer = build(params)
    train(optimizer, [0])
    failing = params[0] * 1
    failing.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (failing.sum() + loss_for(params, 1, used=[1, 2, 3, 4, 5])).backward()
    train(optimizer, [2])
