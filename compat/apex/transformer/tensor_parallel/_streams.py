"""Named random streams, for draws that must differ between the tensor ranks. Without a GPU they drive the CPU's."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch
from torch import Tensor

from apex.transformer._device import current_device
from apex.transformer.parallel_state import get_tensor_model_parallel_rank

_MODEL_PARALLEL_RNG_TRACKER_NAME = "model-parallel-rng"
_SEED_OFFSET = 2718  # Apex's, so that a seed gives the same run


def device_rng_state() -> Tensor:
    return torch.cuda.get_rng_state() if torch.cuda.is_available() else torch.get_rng_state()


def _set_cuda_rng_state(new_state: Tensor, device: int | str | torch.device = -1) -> None:
    """Device -1 is the current one."""
    state = new_state.cpu()  # a checkpoint's map_location may have moved it
    if torch.cuda.is_available():
        torch.cuda.set_rng_state(state, "cuda" if device == -1 else device)
    else:
        torch.set_rng_state(state)


class CudaRNGStatesTracker:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, Tensor]:
        return dict(self.states_)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        if name in self.states_ or seed in self.seeds_:
            raise ValueError(f"There is already a random stream with the name {name!r} or the seed {seed}.")
        self.states_[name] = torch.Generator(current_device()).manual_seed(seed).get_state()
        self.seeds_.add(seed)

    @contextlib.contextmanager
    def fork(self, name: str = _MODEL_PARALLEL_RNG_TRACKER_NAME) -> Iterator[None]:
        """Draw from the named stream, and leave the device's own where it was."""
        if name not in self.states_:
            raise RuntimeError(
                f"There is no random stream {name!r}. Call model_parallel_cuda_manual_seed first, or add it."
            )
        outer = device_rng_state()
        _set_cuda_rng_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = device_rng_state()
            _set_cuda_rng_state(outer)


_CUDA_RNG_STATE_TRACKER = CudaRNGStatesTracker()


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    return _CUDA_RNG_STATE_TRACKER


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seed the device alike on all tensor ranks, and the tracker's default stream differently on each."""
    own_seed = seed + _SEED_OFFSET + get_tensor_model_parallel_rank()
    (torch.cuda if torch.cuda.is_available() else torch.default_generator).manual_seed(seed)
    _CUDA_RNG_STATE_TRACKER.reset()
    _CUDA_RNG_STATE_TRACKER.add(_MODEL_PARALLEL_RNG_TRACKER_NAME, own_seed)
