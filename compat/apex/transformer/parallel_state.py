"""Which ranks work together. With sizes T, D, P and ranks t, d, p, the global rank is (p * D + d) * T + t."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import torch.distributed as dist

from apex.transformer._process_groups import (
    ExperimentalWarning,
    check_backends,
    init_nccl_net,
    new_nccl_ib_group,
    new_nccl_socket_group,
    new_process_group,
    reused_group,
    set_nccl_ib_envs,
    set_nccl_socket_envs,
)


@dataclasses.dataclass
class _State:
    rank: int = 0
    # By purpose, for the groups that this rank is in.
    groups: dict[str, Any] = dataclasses.field(default_factory=dict)
    members: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    # By purpose, what the setters gave.
    given_sizes: dict[str, int | None] = dataclasses.field(default_factory=dict)
    given_ranks: dict[str, int | None] = dataclasses.field(default_factory=dict)
    virtual_size: int | None = None
    virtual_rank: int | None = None
    split_rank: int | None = None


_state = _State()


def _stage_sets(stages: int, split: int | None) -> dict[str, list[int]]:
    """The groups within one pipeline, as stages."""
    everyone = list(range(stages))
    return {
        "pipeline": everyone,
        "embedding": sorted({0, split or 0, stages - 1}),
        "position embedding": sorted({0, split or 0}),
        "encoder relative position embedding": [0] if split is None else everyone[:split],
        "decoder relative position embedding": [0] if split is None else everyone[split:],
    }


def _along(grid: torch.Tensor, *dims: int) -> list[list[int]]:
    """The sets of ranks that differ only in `dims`."""
    return grid.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims)).flatten(0, -2).tolist()


def initialize_model_parallel(
    tensor_model_parallel_size_: int = 1,
    pipeline_model_parallel_size_: int = 1,
    virtual_pipeline_model_parallel_size_: int | None = None,
    pipeline_model_parallel_split_rank_: int | None = None,
    use_fp8_: bool = False,
    init_mpi_proc_group: bool = False,
    *,
    default_backend: str | None = None,
    p2p_backend: str | None = None,
) -> None:
    """Create the groups. Every rank must call this, with the same arguments. No backend means the world's."""
    if not dist.is_initialized():
        raise AssertionError("Call torch.distributed.init_process_group before initialize_model_parallel.")
    if model_parallel_is_initialized():
        raise AssertionError("Model parallelism is already initialized. Call destroy_model_parallel first.")
    check_backends(default_backend, p2p_backend)
    world, rank = dist.get_world_size(), dist.get_rank()
    shards, stages = min(tensor_model_parallel_size_, world), min(pipeline_model_parallel_size_, world)
    chunks, split = virtual_pipeline_model_parallel_size_, pipeline_model_parallel_split_rank_
    if shards < 1 or stages < 1 or world % (shards * stages):
        raise RuntimeError(f"{world} ranks do not divide into tensor size {shards} times pipeline size {stages}.")
    if chunks is not None and (chunks < 1 or stages < 2):
        raise AssertionError(
            f"A virtual pipeline needs a size of 1 or more, and 2 or more stages. Got {chunks} and {stages}."
        )
    if split is not None and stages > 1 and not 0 <= split < stages:
        raise RuntimeError(f"The split rank {split} is none of the {stages} pipeline stages.")

    grid = torch.arange(world, device="cpu").view(stages, -1, shards)
    across = {"data": _along(grid, 1), "model": _along(grid, 0, 2), "tensor": _along(grid, 2)}
    if use_fp8_:
        across["amax reduction"] = _along(grid, 1, 2)
    wanted = [(purpose, ranks, default_backend) for purpose, sets in across.items() for ranks in sets]
    for purpose, chosen in _stage_sets(stages, split if stages > 1 else None).items():
        wanted += [(purpose, ranks, p2p_backend) for ranks in _along(grid[chosen], 0) if ranks]
    if init_mpi_proc_group:
        wanted.append(("mpi", list(range(world)), "mpi"))
    groups = [reused_group(*each) for each in wanted]

    for (purpose, ranks, _), group in zip(wanted, groups):
        if rank in ranks:
            _state.groups[purpose], _state.members[purpose] = group, ranks
    _state.rank, _state.virtual_size, _state.virtual_rank = rank, chunks, None if chunks is None else 0
    if split is not None:
        _state.split_rank = split


def destroy_model_parallel() -> None:
    """Forget the layout. Its groups stay valid, and a later layout uses them again."""
    global _state
    _state = _State()


def model_parallel_is_initialized() -> bool:
    return bool(_state.groups)


def is_unitialized() -> bool:
    return not model_parallel_is_initialized()


def _is_member(purpose: str) -> bool:
    if not _state.groups:
        raise AssertionError(f"There is no {purpose} group yet. Call parallel_state.initialize_model_parallel first.")
    return purpose in _state.groups


def _members(purpose: str) -> list[int]:
    if not _is_member(purpose):
        raise AssertionError(f"Rank {_state.rank} is in no {purpose} group.")
    return _state.members[purpose]


def _group(purpose: str) -> Any:
    _members(purpose)
    return _state.groups[purpose]


def _size(purpose: str) -> int:
    given = _state.given_sizes.get(purpose)
    return len(_members(purpose)) if given is None else given


def _rank(purpose: str) -> int:
    given = _state.given_ranks.get(purpose)
    return _members(purpose).index(_state.rank) if given is None else given


# Groups


def get_tensor_model_parallel_group() -> Any:
    return _group("tensor")


def get_pipeline_model_parallel_group() -> Any:
    return _group("pipeline")


def get_data_parallel_group() -> Any:
    return _group("data")


def get_model_parallel_group() -> Any:
    """The ranks that together hold one copy of the model."""
    return _group("model")


def get_amax_reduction_group() -> Any:
    """The ranks of this pipeline stage. It needs `use_fp8_`."""
    return _group("amax reduction")


def get_embedding_group() -> Any:
    return _group("embedding")


def get_position_embedding_group() -> Any:
    return _group("position embedding")


def get_encoder_relative_position_embedding_group() -> Any:
    return _group("encoder relative position embedding")


def get_decoder_relative_position_embedding_group() -> Any:
    return _group("decoder relative position embedding")


def is_rank_in_embedding_group(ignore_virtual: bool = False) -> bool:
    if not _is_member("embedding"):
        return False
    members = _members("embedding")
    if _state.rank == members[0]:
        return ignore_virtual or is_pipeline_first_stage()
    return ignore_virtual or _state.rank != members[-1] or is_pipeline_last_stage()


def is_rank_in_position_embedding_group() -> bool:
    return _is_member("position embedding")


def is_rank_in_encoder_relative_position_embedding_group() -> bool:
    return _is_member("encoder relative position embedding")


def is_rank_in_decoder_relative_position_embedding_group() -> bool:
    return _is_member("decoder relative position embedding")


# Sizes, and ranks within a group


def get_tensor_model_parallel_world_size() -> int:
    return _size("tensor")


def get_tensor_model_parallel_rank() -> int:
    return _rank("tensor")


def get_pipeline_model_parallel_world_size() -> int:
    return _size("pipeline")


def get_pipeline_model_parallel_rank() -> int:
    return _rank("pipeline")


def get_data_parallel_world_size() -> int:
    return _size("data")


def get_data_parallel_rank() -> int:
    return _rank("data")


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    return _state.virtual_size


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    return _state.virtual_rank


def get_pipeline_model_parallel_split_rank() -> int | None:
    """The first stage of the decoder."""
    return _state.split_rank


def get_rank_info() -> tuple[int, int, int, int | None]:
    """The data, tensor, pipeline and virtual rank."""
    if is_unitialized():
        return 0, 0, 0, 0
    return _rank("data"), _rank("tensor"), _rank("pipeline"), _state.virtual_rank


# The setters change what the getters answer, and no group.


def set_tensor_model_parallel_world_size(world_size: int | None) -> None:
    _state.given_sizes["tensor"] = world_size


def set_tensor_model_parallel_rank(rank: int | None) -> None:
    _state.given_ranks["tensor"] = rank


def set_pipeline_model_parallel_world_size(world_size: int | None) -> None:
    _state.given_sizes["pipeline"] = world_size


def set_pipeline_model_parallel_rank(rank: int | None) -> None:
    _state.given_ranks["pipeline"] = rank


def set_virtual_pipeline_model_parallel_world_size(size: int | None) -> None:
    _state.virtual_size = size


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    _state.virtual_rank = rank


def set_pipeline_model_parallel_split_rank(pipeline_model_parallel_split_rank: int | None) -> None:
    _state.split_rank = pipeline_model_parallel_split_rank


# Global ranks


def get_tensor_model_parallel_src_rank() -> int:
    shards = _size("tensor")
    return dist.get_rank() // shards * shards


def get_data_parallel_src_rank() -> int:
    return _members("data")[0]


def get_pipeline_model_parallel_first_rank() -> int:
    return _members("pipeline")[0]


def get_pipeline_model_parallel_last_rank() -> int:
    return _members("pipeline")[_size("pipeline") - 1]


def get_pipeline_model_parallel_next_rank() -> int:
    return _members("pipeline")[(_rank("pipeline") + 1) % _size("pipeline")]


def get_pipeline_model_parallel_prev_rank() -> int:
    return _members("pipeline")[(_rank("pipeline") - 1) % _size("pipeline")]


# The place in the pipeline


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    first_chunk = ignore_virtual or _state.virtual_size is None or _state.virtual_rank == 0
    return first_chunk and _rank("pipeline") == 0


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    last_chunk = ignore_virtual or _state.virtual_size is None or _state.virtual_rank == _state.virtual_size - 1
    return last_chunk and _rank("pipeline") == _size("pipeline") - 1


def is_pipeline_stage_before_split(rank: int | None = None) -> bool:
    """Whether the stage holds a part of the encoder."""
    stage = _rank("pipeline") if rank is None else rank
    return _size("pipeline") == 1 or _state.split_rank is None or stage < _state.split_rank


def is_pipeline_stage_after_split(rank: int | None = None) -> bool:
    """Whether the stage holds a part of the decoder."""
    stage = _rank("pipeline") if rank is None else rank
    return _size("pipeline") == 1 or _state.split_rank is None or stage >= _state.split_rank


def is_pipeline_stage_at_split() -> bool:
    """Whether this stage holds the end of the encoder."""
    stage = _rank("pipeline")
    return is_pipeline_stage_before_split(stage) and is_pipeline_stage_after_split(stage + 1)
