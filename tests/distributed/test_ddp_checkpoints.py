"""Saving and resuming a wrapped model."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex.optimizers import FusedAdam
from apex.parallel import DistributedDataParallel as DDP
from support.compare import F64, assert_rounded, assert_same
from support.machine import needs_torch
from support.ranks import on_ranks
from support.replicas import PAIRS, Branches, branches, flat_weights, from_all_ranks


def _train(model, optimizer, steps, rows):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        x = torch.randn(12, 5, generator=generator, dtype=F64)[rows].to(next(model.parameters()).device)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


@on_ranks()
def _train_and_save(path, steps):
    torch.manual_seed(dist.get_rank())
    model = branches()
    optimizer = FusedAdam(model.parameters(), lr=0.01, weight_decay=0.1)
    wrapper = DDP(model, message_size=40)
    if steps[0]:
        saved = torch.load(path / str(steps[0]), map_location="cpu")
        wrapper.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    _train(wrapper, optimizer, steps, slice(dist.get_rank(), None, dist.get_world_size()))
    weights = from_all_ranks(flat_weights(model))
    assert_same(weights, weights[:1] * len(weights))
    if dist.get_rank() == 0:
        torch.save(dict(model=wrapper.state_dict(), optimizer=optimizer.state_dict()), path / str(steps[-1] + 1))


@pytest.mark.parametrize("group", [3, *PAIRS[1:]])
def test_a_run_resumed_on_other_world_sizes_ends_on_the_weights_of_one_process(group, tmp_path):
    for index, each in enumerate([2, group, 4] if group == 3 else [group] * 3):
        _train_and_save(each, path=tmp_path, steps=range(3 * index, 3 * index + 3))
    model = Branches().double()
    _train(model, torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1), range(9), slice(None))
    got = torch.load(tmp_path / "9", map_location="cpu")["model"]
    for name, want in model.state_dict().items():
        assert_rounded(got["module." + name], want, operations=1000)


@needs_torch(2, 4)
@on_ranks(*PAIRS[:2])
def test_torchs_distributed_checkpoints_load_into_the_bare_model():
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def trained(wrap, steps):
        model = branches()
        model, optimizer = wrap(model), torch.optim.Adam(model.parameters())
        _train(model, optimizer, steps, slice(None))
        return model, optimizer

    wrapper, optimizer = trained(DDP, range(2))
    weights, state = get_state_dict(wrapper, optimizer)
    assert weights.keys() == state["state"].keys() == wrapper.module.state_dict().keys(), list(weights)
    assert not isinstance(wrapper, nn.parallel.DistributedDataParallel)
    for wrap in (lambda model: model, DDP):
        other = trained(wrap, [5])
        set_state_dict(*other, model_state_dict=dict(weights), optim_state_dict=state)
        assert_same(get_state_dict(*other), (weights, state))

    # Keys that begin with "module." fit a container in the wrapper's place.
    other = trained(DDP, [5])
    holder = nn.ModuleDict(dict(module=other[0].module))
    earlier = get_state_dict(nn.ModuleDict(dict(module=wrapper.module)), optimizer)
    assert list(earlier[0]) == list(wrapper.state_dict())
    set_state_dict(holder, other[1], model_state_dict=earlier[0], optim_state_dict=earlier[1])
    assert_same(get_state_dict(*other), (weights, state))
