"""DistributedFusedAdam in real groups. Starting one costs more than any check, so each group runs many."""

import pytest
import torch.distributed as dist
from zero_checks import checkpoints, cuda, gradients, interface, storage, training
from zero_checks.common import checks_in, quietly

from apogee._runtime.versions import TORCH
from apogee.distributed._zero.team import Team
from support.ranks import GROUPS, NCCL, rank_device, run_on_ranks


def run_all_checks():
    uneven = [storage] if dist.get_world_size() in (1, 3) else []  # how state is stored needs only one such split
    for module in (training, gradients, checkpoints, interface, *uneven):
        for check in checks_in(module):
            quietly(check, rank_device())
    if dist.get_backend() == "gloo" and TORCH >= (2, 13):
        # Newer gloo takes the calls that NCCL gets, which one GPU cannot try with several ranks.
        Team.on_gloo = property(lambda self: False, lambda self, value: None)
        for check in checks_in(training):
            quietly(check, rank_device())


@pytest.mark.parametrize("group", GROUPS)
def test_every_check(group):
    run_on_ranks(run_all_checks, group)


def run_cuda_checks():
    for check in checks_in(cuda):
        quietly(check, rank_device())


@pytest.mark.parametrize("group", [NCCL])
def test_streams_and_graphs(group):
    run_on_ranks(run_cuda_checks, group)
