"""Running one rank's part of a timetable."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import warnings
from typing import Any, Callable, ContextManager, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from apex.transformer import parallel_state
from apex.transformer._device import device_for
from apex.transformer.pipeline_parallel._transfer import Shape, Transfer, require_shape
from apex.transformer.pipeline_parallel.schedules._steps import Graph, backward_from_loss, forward_step
from apex.transformer.pipeline_parallel.schedules._timetable import Step, Timetable
from apex.transformer.pipeline_parallel.utils import get_kth_microbatch, get_num_microbatches
from apex.transformer.utils import _share


def count_microbatches(batch: Any, forward_only: bool) -> int:
    """Their number, after the checks that must fail before any rank waits for another."""
    count = get_num_microbatches()
    if count < 1:
        raise RuntimeError("The current global batch is smaller than one microbatch on each data-parallel rank.")
    if not (forward_only or torch.is_grad_enabled()):
        raise RuntimeError("Autograd is off, so there can be no backward. Pass forward_only=True.")
    get_kth_microbatch(batch, count - 1)
    return count


def only_chunk(model: Any) -> nn.Module:
    chunks = model if isinstance(model, list) else [model]
    virtual_size = parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1
    if len(chunks) != 1 or virtual_size != 1:
        raise RuntimeError(
            f"This schedule runs one module on each rank. Got {len(chunks)}, and virtual pipeline size {virtual_size}."
        )
    return chunks[0]


def sent_shape(tensor_shape: Shape, sequence_parallel: bool) -> tuple[int, ...]:
    length, *rest = tensor_shape
    return (_share(length, "The sequence length") if sequence_parallel else length, *rest)


def warn_of_deallocation(requested: bool) -> None:
    if requested:
        warnings.warn("deallocate_pipeline_outputs is needless: a stage never keeps what it has sent.", stacklevel=3)


class Suppression(contextlib.ExitStack):
    """The client's context that holds back the reduction of gradients. `close` leaves it, and `resume` enters again."""

    def __init__(self, handler: Callable[[], ContextManager[Any]] | None) -> None:
        super().__init__()
        self._handler = handler or contextlib.nullcontext

    def __enter__(self) -> Suppression:
        self.resume()
        return self

    def resume(self) -> None:
        self.enter_context(self._handler())

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        self.close()
        yield
        self.resume()


@dataclasses.dataclass
class Stage:
    """Call `run` on each of `steps()`. The schedules put their hooks around that."""

    timetable: Timetable
    forward_step_func: Callable[..., Any]
    batch: Any
    chunks: Sequence[nn.Module]
    input_shapes: Sequence[Shape]
    output_shapes: Sequence[Shape]
    dtype: torch.dtype | None
    grad_scaler: Any
    disable_autocast: bool
    partial_checkpoints: int | None
    overlap: bool = False  # for a timetable with a lag of 2: messages travel during the next slot's step

    def __post_init__(self) -> None:
        self.losses: list[Any] = []
        self.rank = parallel_state.get_pipeline_model_parallel_rank()
        self._slot, self._device = 0, device_for(self.chunks[0])
        self._in_flight: collections.deque[Transfer | None] = collections.deque()
        # Messages are used in the order in which they came.
        self._activations: collections.deque[list[Tensor]] = collections.deque()
        self._gradients: collections.deque[list[Tensor]] = collections.deque()
        self._unfinished: dict[tuple[int, int], tuple[list[Any], Any]] = {}
        # Asked before the client's context is entered: no_sync around the whole schedule means no reduction.
        self._reduces = [
            isinstance(chunk, DistributedDataParallel) and chunk.require_backward_grad_sync for chunk in self.chunks
        ]

    def steps(self) -> Iterator[Step]:
        for slot in range(self.timetable.length):
            self._slot, step = slot, self.timetable.step(self.rank, slot)
            if step is None:
                self._exchange()
            else:
                yield step
        self._wait(0)

    def run(self, step: Step) -> None:
        if parallel_state.get_virtual_pipeline_model_parallel_world_size() is not None:
            parallel_state.set_virtual_pipeline_model_parallel_rank(step.chunk)
        if step.backward:
            self._exchange(to_previous=self._backward(step))
        else:
            self._exchange(to_next=self._forward(step))

    def _forward(self, step: Step) -> list[Tensor]:
        inputs: list[Any] = [None] if parallel_state.is_pipeline_first_stage() else self._activations.popleft()
        chunk: Any = self.chunks[step.chunk]
        recompute = None
        if self.partial_checkpoints is not None:
            recompute = step.number % (self.timetable.warmup(self.rank) + 1) >= self.partial_checkpoints
        microbatch = get_kth_microbatch(self.batch, step.microbatch)
        options = self.dtype, self.disable_autocast, recompute
        with chunk.no_sync() if self._reduces[step.chunk] else contextlib.nullcontext():
            outputs = forward_step(self.forward_step_func, microbatch, chunk, inputs, self.losses, *options)
        sent = [] if self.timetable.ends_here(self.rank, step) else outputs[: len(self.output_shapes)]
        for output, shape in zip(sent, self.output_shapes):
            require_shape(output, shape)
        if not self.timetable.forward_only:
            self._unfinished[step.chunk, step.microbatch] = inputs, Graph(sent) if sent else outputs[0]
        return sent

    def _backward(self, step: Step) -> list[Tensor]:
        inputs, result = self._unfinished.pop((step.chunk, step.microbatch))
        if self._reduces[step.chunk] and step.microbatch == self.timetable.microbatches - 1:
            # Torch's DDP reduces only the backward that directly follows a forward, which the last ones here do not.
            chunk: Any = self.chunks[step.chunk]
            root = result.root if isinstance(result, Graph) else result
            chunk.reducer.prepare_for_backward([root] if chunk.find_unused_parameters else [])
            chunk.require_forward_param_sync = True
        if isinstance(result, Graph):
            result.backward(self._gradients.popleft())
        else:
            backward_from_loss(result, self.grad_scaler)
        return [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs if x is not None]

    def _exchange(self, to_next: Sequence[Tensor] = (), to_previous: Sequence[Tensor] = ()) -> None:
        from_previous = self.input_shapes if self.timetable.arrives(self.rank, self._slot, False) else ()
        from_next = self.output_shapes if self.timetable.arrives(self.rank, self._slot, True) else ()
        messages = to_next, to_previous, from_previous, from_next
        self._in_flight.append(Transfer(self.dtype, self._device, *messages) if any(messages) else None)
        self._wait(1 if self.overlap else 0)

    def _wait(self, slots_left: int) -> None:
        while len(self._in_flight) > slots_left:
            transfer = self._in_flight.popleft()
            if transfer is not None:
                transfer.wait()
                if transfer.from_previous:
                    self._activations.append(transfer.from_previous)
                if transfer.from_next:
                    self._gradients.append(transfer.from_next)
