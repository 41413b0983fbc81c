"""Running a model whose layers are spread over the ranks of the pipeline group."""

from apex.transformer.pipeline_parallel import _timers, p2p_communication, schedules, utils
from apex.transformer.pipeline_parallel.schedules import get_forward_backward_func
from apex.transformer.pipeline_parallel.schedules.common import build_model

__all__ = ["build_model", "get_forward_backward_func"]
