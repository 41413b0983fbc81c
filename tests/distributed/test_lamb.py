"""DistributedFusedLAMB against LAMB in float64, on whole tensors."""

import math

import pytest
import torch
import torch.distributed as dist

from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB
from support import formulas
from support.compare import BF16, F16, F32, assert_rounded, assert_same, exact, snapshot
from support.machine import grad_scaler
from support.ranks import NCCL, SOME_GROUPS, on_ranks
from support.replicas import recorded_collectives
from support.zero import local_grads, loss_for, make_params, mean_grads, through_a_file

SHAPES = [(7,), (50, 61), (0,), (), (2, 3, 4, 5), (64,)]  # the second spans ranks and buckets
SCALE = 8.0


def build(params, **options):
    groups = [dict(params=params[:2]), dict(params=params[2:], lr=0.25, weight_decay=0.0, betas=(0.75, 0.875))]
    defaults = dict(lr=0.125, betas=(0.5, 0.9375), eps=1e-3, weight_decay=0.25, dwu_num_blocks=1, dwu_num_chunks=3)
    return DistributedFusedLAMB(groups, **{**defaults, **options})


class Reference:
    def __init__(self, optimizer, **options):
        self.groups, self.options, self.steps = optimizer.param_groups, options, 0
        self.params = [param for group in self.groups for param in group["params"]]
        self.states = [[exact(param), exact(param) * 0, exact(param) * 0] for param in self.params]

    def step(self, grads, lr=None):
        self.steps += 1
        shared = dict(step=self.steps, decoupled=self.options.get("adam_w_mode", True))
        for index, group in enumerate(each for each in self.groups for _ in each["params"]):
            rule = dict(shared, betas=group["betas"], eps=group["eps"], decay=group["weight_decay"])
            rule.update(bias_correction=group["bias_correction"], averaging=group["grad_averaging"])
            adapts = self.options.get("use_nvlamb", False)
            self.states[index] = formulas.lamb(grads[index], *self.states[index], lr or group["lr"], adapts, **rule)

    def compare(self):
        for param, state in zip(self.params, self.states):
            assert_rounded(param, state[0], F32, operations=64)


def train(optimizer, reference, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        loss_for(reference.params, seed).backward()
        optimizer.step()
        reference.step(mean_grads(reference.params, seed))
    reference.compare()


def start(device, dtypes=F32, **options):
    params = make_params(device, dtypes, SHAPES)
    optimizer = build(params, **options)
    return params, optimizer, Reference(optimizer, **options)


@on_ranks(2, 3, NCCL)
def test_the_update(device):
    for dtypes, options in [
        (F32, {}),
        (F16, dict(use_nvlamb=True, adam_w_mode=False)),
        ([F16, BF16, F32, F32, F32, F16], dict(grad_averaging=False, bias_correction=False)),
    ]:
        train(*start(device, dtypes, **options)[1:], range(3))


@pytest.mark.filterwarnings("ignore:.*Consider decreasing")
def test_the_update_on_every_backend(device):
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        train(*start(device)[1:], range(2))
    finally:
        dist.destroy_process_group()


@on_ranks(4)
def test_replicated_state(device):
    _, optimizer, reference = start(device, dwu_group_size=2)
    train(optimizer, reference, range(2))
    assert len(optimizer._fp32_m) == 2304  # half of the next multiple of 256 * 3 * 2


@pytest.mark.parametrize("after", [True, False])
@on_ranks(*SOME_GROUPS)
def test_apexs_loop_with_accumulation_and_clipping(after, device):
    params, size = make_params(device, F32, SHAPES, seed=dist.get_rank()), dist.get_world_size()
    optimizer = build(params, max_grad_norm=2.0, clip_after_ar=after)
    assert_same(params, make_params(device, F32, SHAPES))
    reference = Reference(optimizer)
    for lr in (0.5, 0.25):
        for seed in range(2):
            optimizer.set_is_accumulation_step(seed == 0)
            loss = loss_for(params, seed) * SCALE + (params[0] * params[0]).sum() * 0
            optimizer._lazy_init_stage1()
            loss.backward()
            optimizer._lazy_init_stage2()
        optimizer._lr.fill_(lr)
        optimizer.complete_reductions()
        with recorded_collectives() as record:
            optimizer.complete_reductions()
        optimizer.set_global_scale(torch.tensor([SCALE], device=device))
        own = [mean_grads(params, 0, 1, ranks=[rank]) for rank in range(size)]
        measured = mean_grads(params, 0, 1) if after else own[dist.get_rank()]
        assert_rounded(optimizer.L2_grad_norm, formulas.total_norm(measured) * SCALE)
        assert optimizer.step(lambda: 7) == 7 and not record
        assert_same([exact(param.grad) / SCALE for param in params], own[dist.get_rank()])
        clipped = [sum(parts) / size for parts in zip(*(formulas.clipped(grads, 2.0) for grads in own))]
        reference.step(formulas.clipped(measured, 2.0) if after else clipped, lr)
        reference.compare()
        optimizer.zero_grad()


@pytest.mark.parametrize("after, unscales", [(True, False), (False, False), (True, True)])
@on_ranks(*SOME_GROUPS)
def test_an_overflow_on_one_rank_changes_nothing_on_any(after, unscales, device):
    params, optimizer, reference = start(device, clip_after_ar=after)
    scaler = grad_scaler(device, init_scale=SCALE)
    for poison in (0.0, math.inf, 0.0):
        optimizer.zero_grad()
        scaler.scale(loss_for(params, 0) + params[0][0] * (poison if dist.get_rank() == 0 else 0)).backward()
        optimizer.complete_reductions()
        before = snapshot([params, optimizer.state_dict()])
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if poison:
            assert_same(snapshot([params, optimizer.state_dict()]), before)
        else:
            reference.step(mean_grads(params, 0))
    reference.compare()
    assert scaler.get_scale() == SCALE / 2


@on_ranks(*SOME_GROUPS)
def test_a_written_weight_counts_and_a_missing_gradient_is_zero(device):
    params, optimizer, reference = start(device, BF16)
    train(optimizer, reference, [0])
    params[1].data.fill_(9)
    reference.states[1][0].fill_(9)
    optimizer.zero_grad(set_to_none=True)
    loss_for(params, 1, used=[0, 1]).backward()
    optimizer.step()
    reference.step([grad * (index < 2) for index, grad in enumerate(mean_grads(params, 1))])
    reference.compare()


@on_ranks(*SOME_GROUPS)
def test_a_checkpoint_in_apexs_layout(device):
    """The flat order is the reverse of the first backward's, and from the second on each is padded to 64."""
    size, rank = dist.get_world_size(), dist.get_rank()
    params = make_params(device, F32, [(5,), (700,), (3,)])
    optimizer = build(params)
    reference, length = Reference(optimizer), -(-771 // (768 * size)) * 768 * size
    flats = torch.rand(3, length, generator=torch.Generator().manual_seed(1))
    starts = {2: 0, 0: 3, 1: 64}
    reference.states = [list(exact(flats[:, starts[i] : starts[i] + len(p)])) for i, p in enumerate(params)]
    reference.steps, mine = 4, flats.view(3, 3, size, -1)[:, :, rank].reshape(3, -1)
    optimizer.load_state_dict(dict(zip(("fp32_p", "fp32_m", "fp32_v"), mine), step=torch.tensor([4]).int()))
    grads = local_grads(params, 0)
    sum((params[index] * grads[index].to(params[index])).sum() for index in (2, 0, 1)).backward()
    optimizer.step()
    reference.step(mean_grads(params, 0))
    reference.compare()


@on_ranks(*SOME_GROUPS)
def test_our_checkpoints_load_whatever_the_order_of_the_first_backward(device):
    params, optimizer, reference = start(device, BF16)
    train(optimizer, reference, range(2))
    saved, states = through_a_file(optimizer.state_dict()), list(reference.states)
    for has_stepped in (False, True):
        params, optimizer, reference = start(device, BF16)
        if has_stepped:
            sum(param.sum() for param in params[::-1]).backward()
            optimizer.step()
        optimizer.load_state_dict(saved)
        reference.states, reference.steps = list(states), 2
        train(optimizer, reference, [2])

    before = snapshot(optimizer.state_dict())
    apexs = {key: value[:-1] if key == "fp32_v" else value for key, value in saved.items() if key != "layout"}
    with pytest.raises(ValueError, match="fp32_v.*holds"):
        optimizer.load_state_dict(apexs)
    with pytest.raises(ValueError, match="with 3 buckets.*with 1 buckets"):
        start(device, BF16, dwu_num_chunks=1)[1].load_state_dict(saved)
    with pytest.raises(ValueError, match="has no 'step'"):
        optimizer.load_state_dict(torch.optim.Adam(params).state_dict())
    assert_same(optimizer.state_dict(), before)


@on_ranks(*SOME_GROUPS)
def test_weights_that_travel_as_e5m2(device):
    params, optimizer, reference = start(device, e5m2_allgather=True)
    for seed in range(2):
        optimizer.zero_grad()
        loss_for(params, seed).backward()
        optimizer.step()
        reference.step(mean_grads(params, seed))
    for param, (want, *_) in zip(params, reference.states):
        magnitude = want.half().double().abs()
        spacing = 2 ** (magnitude.log2().floor().clamp(min=-14) - 2)
        assert_same(exact(param), want.sign() * (magnitude / spacing + 0.5).floor() * spacing)


@pytest.mark.parametrize("gathers", [True, False])
@on_ranks(*SOME_GROUPS)
def test_parameters_that_are_views_of_the_flat_buffer(gathers, device):
    params = make_params(device, F16, [(7,), (50, 61), (64,)])
    optimizer = build(params, set_param_views_to_flat_buffer=True, skip_allgather=not gathers)
    reference, flat, offset = Reference(optimizer), optimizer._new_params, 0
    for param in params:
        param.data = flat[offset : offset + param.numel()].view(param.shape).copy_(param.data)
        offset += param.numel()
    for seed in range(2):
        optimizer.zero_grad()
        loss_for(params, seed).backward()
        optimizer.step()
        reference.step(mean_grads(params, seed))
        for chunk in () if gathers else flat.view(3, dist.get_world_size(), -1):
            dist.all_gather(list(chunk), chunk[dist.get_rank()].clone())
    reference.compare()


@on_ranks(*SOME_GROUPS)
def test_bad_input(device):
    params = make_params(device, F32, SHAPES)
    with pytest.raises(ValueError, match=f"is 5, which does not divide the {dist.get_world_size()} ranks"):
        build(params, dwu_group_size=5)
    params[0].requires_grad_(False)
    optimizer = build(params)
    with pytest.raises(RuntimeError, match="once"):
        optimizer.add_param_group(dict(params=[torch.ones(1)]))
    params[0].requires_grad_(True)
    with pytest.raises(RuntimeError, match="was frozen"):
        optimizer.step()
    assert_same(params, make_params(device, F32, SHAPES))
