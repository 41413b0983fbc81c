import copy
import importlib

import pytest
import torch

from support import emulator
from support.compare import BF16, assert_same
from support.machine import HAS_GPU, needs_fsdp, needs_torch
from support.optimizers import RECIPES, make_params, train
from support.ranks import GROUPS, NCCL, run_on_ranks


def checks(module):
    return importlib.import_module("support." + module)  # older torch cannot


@needs_torch(2, 5)
@pytest.mark.parametrize("group", GROUPS)
def test_every_placement_behaves_like_whole_tensors(group):
    names = list(RECIPES)[::2] if group == "nccl" else list(RECIPES)[group - 2 :: 3]
    run_on_ranks(checks("sharded").every_placement, group, names)


@needs_torch(2, 7)
@pytest.mark.skipif(HAS_GPU or not emulator.COMPILER, reason="needs the emulator")
def test_the_kernels_run_on_the_shards():
    run_on_ranks(checks("sharded_training").train_in_the_emulator, 2)


@needs_fsdp
@pytest.mark.parametrize("first, second", [(4, 3), (2, 4), pytest.param("nccl", "nccl", marks=NCCL.marks)])
def test_a_parallel_model_trains_like_one_process_and_resumes_on_other_ranks(first, second, tmp_path):
    run_on_ranks(checks("sharded_training").train_and_save, first, str(tmp_path))
    run_on_ranks(checks("sharded_training").load_and_train, second, str(tmp_path))


@needs_torch(2, 5)
def test_distributed_checkpoint_creates_the_state_without_losing_the_rate(device):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    params = make_params(device)
    optimizer = RECIPES["adam_capturable"].build(params)
    get_optimizer_state_dict(torch.nn.ParameterList(params), optimizer)
    assert [float(group["lr"]) for group in optimizer.param_groups] == [0.125, 0.125]


@needs_fsdp
@pytest.mark.parametrize("group", [2, NCCL])
def test_amp_offloading_and_wrappers_on_a_sharded_model(group):
    run_on_ranks(checks("sharded_training").meet_other_features, group)


@needs_torch(2, 5)
def test_distributed_checkpoint_keeps_the_masters_of_plain_parameters(device):
    from torch.distributed.checkpoint import state_dict as dcp

    def resume(options):
        resumed = torch.nn.ParameterList(copy.deepcopy(params))
        successor = RECIPES["adam_masters"].build(list(resumed))
        saved = dcp.get_optimizer_state_dict(torch.nn.ParameterList(params), optimizer, options=options)
        dcp.set_optimizer_state_dict(resumed, successor, saved, options=options)
        return successor

    params = make_params(device, BF16)
    optimizer = RECIPES["adam_masters"].build(params)
    train(optimizer, params, [0, 1])
    optimizer.zero_grad()
    for options in (None, dcp.StateDictOptions(flatten_optimizer_state_dict=True)):
        assert_same(resume(options).param_groups_master, optimizer.param_groups_master)
