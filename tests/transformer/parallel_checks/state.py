"""The groups, and what raises before there are any."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from apex.transformer import _process_groups, parallel_state, tensor_parallel
from apex.transformer._ucc_util import HAS_UCC
from apex.transformer.pipeline_parallel import get_forward_backward_func
from parallel_checks.common import start


def members(name):
    found = torch.zeros(4, dtype=torch.int64)
    found[dist.get_rank()] = 1
    dist.all_reduce(found, group=getattr(parallel_state, f"get_{name}_group")())
    return found.nonzero().flatten().tolist()


def check_members():
    rank = dist.get_rank()
    near, far, alone, everyone = [rank // 2 * 2, rank // 2 * 2 + 1], [rank % 2, rank % 2 + 2], [rank], [0, 1, 2, 3]
    names = "tensor_model_parallel", "data_parallel", "pipeline_model_parallel", "model_parallel", "amax_reduction"
    for sizes, expected in {
        (2, 2): [near, alone, far, everyone, near],
        (2, 1): [near, far, alone, near, everyone],
        (1, 2): [alone, near, far, far, near],
    }.items():
        start(*sizes, use_fp8_=True)
        assert [members(name) for name in names] == expected
        assert parallel_state.get_tensor_model_parallel_src_rank() == expected[0][0]
        assert parallel_state.get_data_parallel_src_rank() == expected[1][0]
        assert parallel_state.get_rank_info() == (*(expected[i].index(rank) for i in (1, 0, 2)), None)


def check_embedding_groups():
    start(1, 4, None, 2)
    for name, ranks in dict(
        embedding=[0, 2, 3],
        position_embedding=[0, 2],
        encoder_relative_position_embedding=[0, 1],
        decoder_relative_position_embedding=[2, 3],
    ).items():
        assert getattr(parallel_state, f"is_rank_in_{name}_group")() == (dist.get_rank() in ranks)
        if dist.get_rank() in ranks:
            assert members(name) == ranks
        else:
            with pytest.raises(AssertionError, match=f"Rank {dist.get_rank()} is in no"):
                members(name)
    assert parallel_state.is_pipeline_stage_at_split() == (dist.get_rank() == 1)


def check_a_new_layout_forgets_the_old_and_reuses_its_groups():
    start(2, 2, 3, 1)
    group = parallel_state.get_tensor_model_parallel_group()
    parallel_state.set_tensor_model_parallel_rank(7)
    with mock.patch.object(dist, "new_group", side_effect=AssertionError):
        start(2, 2, 3, 1)
    start(2, 2)
    assert parallel_state.get_tensor_model_parallel_group() is group
    assert parallel_state.get_pipeline_model_parallel_split_rank() is None
    assert parallel_state.get_rank_info() == (0, dist.get_rank() % 2, dist.get_rank() // 2, None)


def check_bad_layouts_leave_nothing_behind():
    for error, text, sizes, options in [
        (RuntimeError, "4 ranks .* tensor size 3 times pipeline size 1", (3,), {}),
        (RuntimeError, "tensor size 0", (0,), {}),
        (RuntimeError, "split rank 2 is none of the 2", (1, 2, None, 2), {}),
        (AssertionError, "Got 2 and 1", (1, 1, 2), {}),
        (AssertionError, "'tcp'", (), dict(p2p_backend="tcp")),
        *([] if HAS_UCC else [(ImportError, "UCC backend requires", (), dict(default_backend="ucc"))]),
    ]:
        with pytest.raises(error, match=text):
            start(*sizes, **options)
        assert parallel_state.is_unitialized()


def check_use_before_initialization():
    x = torch.ones(2, 2)
    for use in (
        lambda: tensor_parallel.ColumnParallelLinear(2, 2),
        lambda: tensor_parallel.RowParallelLinear(2, 2),
        lambda: tensor_parallel.VocabParallelEmbedding(2, 2),
        lambda: tensor_parallel.copy_to_tensor_model_parallel_region(x),
        lambda: tensor_parallel.vocab_parallel_cross_entropy(x, x[0].long()),
        lambda: tensor_parallel.broadcast_data(["x"], {"x": x}, x.dtype),
        lambda: tensor_parallel.model_parallel_cuda_manual_seed(1),
        lambda: get_forward_backward_func(None, 2),
    ):
        with pytest.raises(AssertionError, match="initialize_model_parallel"):
            use()


def check_the_network_follows_the_infiniband_blocks():
    seen = []
    with mock.patch.dict(os.environ, NUM_GPUS_PER_IB_BLOCK="2", NCCL_SOCKET_IFNAME="lo"), mock.patch.object(
        dist, "new_group"
    ), mock.patch.object(_process_groups, "init_nccl_net", lambda group: seen.append(os.environ["NCCL_NET"])):
        os.environ.pop("NCCL_NET", None)
        parallel_state.new_process_group([2, 3], "nccl")
        parallel_state.new_process_group([1, 2], "gloo")
        assert "NCCL_NET" not in os.environ
        os.environ["NCCL_NET"] = "own"
        parallel_state.new_process_group([1, 2], "nccl")
        del os.environ["NCCL_SOCKET_IFNAME"]
        with pytest.raises(RuntimeError, match="NCCL_SOCKET_IFNAME"):
            parallel_state.new_process_group([1, 2], "nccl")
        assert (seen, os.environ["NCCL_NET"]) == (["IB", "Socket"], "own")
