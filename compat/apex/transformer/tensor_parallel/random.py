"""Random streams and activation checkpointing, under Apex's module name."""

from __future__ import annotations

from apex.transformer.tensor_parallel._recompute import CheckpointFunction, checkpoint
from apex.transformer.tensor_parallel._streams import (
    _CUDA_RNG_STATE_TRACKER,
    _MODEL_PARALLEL_RNG_TRACKER_NAME,
    CudaRNGStatesTracker,
    _set_cuda_rng_state,
    get_cuda_rng_tracker,
    model_parallel_cuda_manual_seed,
)
from apex.transformer.utils import ensure_divisibility

_buffer_is_declared = False


def init_checkpointed_activations_memory_buffer(
    micro_batch_size: int,
    max_position_embeddings: int,
    hidden_size: int,
    num_layers: int,
    tensor_model_parallel_size: int,
    checkpoint_num_layers: int,
    fp16: bool,
) -> None:
    """Check the arguments. Apex allocates a buffer here that nothing ever uses."""
    global _buffer_is_declared
    ensure_divisibility(num_layers, checkpoint_num_layers)
    if _buffer_is_declared:
        raise AssertionError("The buffer for checkpointed activations is already initialized.")
    _buffer_is_declared = True


def reset_checkpointed_activations_memory_buffer() -> None:
    """There is no buffer to reset."""
