"""A real model on several ranks, beside one process that trains on the joined batch in float64."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apogee.distributed._zero.team import Team
from support.compare import assert_rounded
from support.machine import needs_torch
from support.ranks import GROUPS, on_ranks
from support.zero import DistributedFusedAdam, through_a_file

RULE = dict(lr=0.01, betas=(0.5, 0.9375), eps=1e-3, weight_decay=0.1)
STEPS, ROWS, LIMIT = 6, 12, 0.3


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(9, 33), nn.LayerNorm(33), nn.Tanh(), nn.Linear(33, 4))


def loss_on(model, step, rank=0, size=1):
    batch = torch.randn(ROWS, 13, generator=torch.Generator().manual_seed(step)).to(model[0].weight).chunk(size)[rank]
    return nn.functional.mse_loss(model(batch[:, :9]), batch[:, 9:])


def assert_trained_like_one_process(model):
    twin = make_model(0).double()
    optimizer = torch.optim.AdamW(twin.parameters(), **RULE)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_on(twin, step).backward()
        assert nn.utils.clip_grad_norm_(twin.parameters(), LIMIT) > LIMIT
        optimizer.step()
    for param, want in zip(model.parameters(), twin.parameters()):
        assert_rounded(param, want.detach())


def run(device, steps, saved=None, **options):
    group = options.get("process_group")
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    model = make_model(rank if saved is None else 9).to(device)
    optimizer = DistributedFusedAdam(model.parameters(), bucket_cap_mb=2**-11 * size, **RULE, **options)
    if saved is not None:
        optimizer.load_state_dict(saved["optimizer"])
        model.load_state_dict(saved["model"])
    for step in steps:
        optimizer.zero_grad()
        loss_on(model, step, rank, size).backward()
        optimizer.clip_grad_norm(LIMIT)
        optimizer.step()
    return model, through_a_file({"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def own_group(teams):
    groups = [dist.new_group(team) for team in teams]
    return next(group for group, team in zip(groups, teams) if dist.get_rank() in team)


@on_ranks(*GROUPS)
def test_the_weights_of_one_process(device):
    assert_trained_like_one_process(run(device, range(STEPS))[0])


@on_ranks(*GROUPS)
def test_a_resume_on_fewer_ranks_and_then_on_more(device):
    size = dist.get_world_size()
    smaller = own_group([team for team in ([0], list(range(1, size))) if team])
    _, saved = run(device, range(2))
    _, saved = run(device, range(2, 4), saved, process_group=smaller)
    assert_trained_like_one_process(run(device, range(4, STEPS), saved)[0])


@on_ranks(*GROUPS)
def test_replicated_state(device):
    ranks = list(range(dist.get_world_size()))
    if len(ranks) == 4:
        shards, replicas = own_group([[0, 1], [2, 3]]), own_group([[0, 2], [1, 3]])
    else:
        shards, replicas = own_group([[rank] for rank in ranks]), dist.group.WORLD
    groups = dict(distributed_process_group=shards, redundant_process_group=replicas)
    _, saved = run(device, range(3), **groups)
    assert_trained_like_one_process(run(device, range(3, STEPS), saved, capturable=True, **groups)[0])


@needs_torch(2, 13)
@on_ranks(4)
def test_the_calls_that_nccl_gets(device):
    """Newer gloo takes them too, and one GPU cannot try them with several ranks."""
    with mock.patch.object(Team, "on_gloo", property(lambda self: False, lambda self, value: None), create=True):
        test_the_weights_of_one_process.body(device)
        test_replicated_state.body(device)


@on_ranks(*GROUPS)
def test_a_rank_outside_the_group(device):
    first_only = dist.new_group([0])
    if dist.get_rank() != 0:
        with pytest.raises(RuntimeError, match="not a member of process_group"):
            DistributedFusedAdam(make_model(0).parameters(), process_group=first_only)
