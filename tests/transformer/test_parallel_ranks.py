"""apex.transformer in real groups. Starting one costs more than any check, so each group runs many."""

import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parallel_checks import gpt, layers, messages, scaler, schedules, state, streams

from apex.transformer import _collectives, parallel_state
from apogee._runtime import backend
from apogee._runtime.versions import TORCH
from support import emulator
from support.machine import HAS_GPU
from support.ranks import NCCL, run_on_ranks

ANY_NUMBER_OF_RANKS = (layers, streams, scaler)


def run(*modules, prefix="check_"):
    warnings.filterwarnings("ignore", "GradScaler is going to stop|sequence_parallel_enabled has no effect|.*buckets")
    for module in modules:
        for name, check in list(vars(module).items()):
            if name.startswith(prefix):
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


def run_the_loss_on_emulated_kernels():
    on_kernels = mock.patch.dict(os.environ, APOGEE_BACKEND="kernels")
    with on_kernels, mock.patch.dict(backend._gpus, {torch.device("cpu"): emulator.shared_gpu()}):
        run(layers, prefix="check_cross_entropy")


@pytest.mark.skipif(HAS_GPU or emulator.COMPILER is None, reason="needs g++, and ranks on the CPU")
def test_the_loss_joins_the_kernels_results_across_ranks():
    run_on_ranks(run_the_loss_on_emulated_kernels, 4)


@pytest.mark.parametrize("group", [1, 4, NCCL])
def test_every_check(group):
    run_on_ranks(run_all_checks, group)
