"""The orders in which a step's microbatches pass forward and backward through the stages."""

from __future__ import annotations

from typing import Any, Callable

from apex.transformer import parallel_state
from apex.transformer.pipeline_parallel.schedules.fwd_bwd_no_pipelining import forward_backward_no_pipelining
from apex.transformer.pipeline_parallel.schedules.fwd_bwd_pipelining_with_interleaving import (
    _forward_backward_pipelining_with_interleaving,
    require_whole_rounds,
)
from apex.transformer.pipeline_parallel.schedules.fwd_bwd_pipelining_without_interleaving import (
    forward_backward_pipelining_without_interleaving,
)

__all__ = ["get_forward_backward_func"]


def get_forward_backward_func(
    virtual_pipeline_model_parallel_size: int | None, pipeline_model_parallel_size: int
) -> Callable[..., list[Any]]:
    """The schedule for this layout. It returns the microbatches' reduced losses on the last stage, elsewhere []."""
    if parallel_state.get_pipeline_model_parallel_world_size() == 1:
        return forward_backward_no_pipelining
    if virtual_pipeline_model_parallel_size is None:
        return forward_backward_pipelining_without_interleaving
    require_whole_rounds(pipeline_model_parallel_size)
    return _forward_backward_pipelining_with_interleaving
