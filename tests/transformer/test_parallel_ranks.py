"""apex.transformer in real groups. Starting one costs more than any check, so each group runs many."""

import warnings

import pytest
import torch.distributed as dist
from parallel_checks import gpt, layers, messages, scaler, schedules, state, streams

from apex.transformer import _collectives, parallel_state
from apogee._runtime.versions import TORCH
from support.ranks import NCCL, run_on_ranks

ANY_NUMBER_OF_RANKS = (layers, streams, scaler)


def run(*modules):
    warnings.filterwarnings("ignore", "GradScaler is going to stop|sequence_parallel_enabled has no effect|.*buckets")
    for module in modules:
        for name, check in list(vars(module).items()):
            if name.startswith("check_"):
                parallel_state.destroy_model_parallel()
                check()


def run_all_checks():
    run(*ANY_NUMBER_OF_RANKS)
    if dist.get_world_size() == 4:
        run(state, messages, schedules, gpt)
        if TORCH >= (2, 13):
            # Newer gloo takes the calls that NCCL gets, which one GPU cannot try with several ranks.
            _collectives.on_gloo = lambda group, device: device.type != "cpu"
            run(layers)
    else:
        schedules.one_stage()


@pytest.mark.parametrize("group", [1, 4, NCCL])
def test_every_check(group):
    run_on_ranks(run_all_checks, group)
