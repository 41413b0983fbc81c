"""The reduction of one backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._runtime.streams import stream_handle
from apogee.distributed._bucket import Recipe, buckets_for_existing_gradients
from apogee.distributed._schedule import Schedule


class Round:
    """Whatever arrives, every rank sends the same messages in the same order. Only their timing differs."""

    def __init__(self, schedule: Schedule, recipe: Recipe) -> None:
        self.arrivals: dict[int, int] = {}
        self.schedule, self._recipe = schedule, recipe
        self._awaited = [len(bucket.params) for bucket in schedule.buckets]
        self._sent = 0
        self._streams: dict[tuple[int, int], torch.cuda.Stream] = {}

    def arrive(self, param: Tensor) -> None:
        name = id(param)
        self.arrivals[name] = count = self.arrivals.get(name, 0) + 1
        index = self.schedule.bucket_of.get(name)
        if index is None:
            return
        if index < self._sent:
            raise RuntimeError(
                f"A parameter of shape {tuple(param.shape)} got a second gradient in one backward, after its first had "
                "been sent. Reentrant checkpointing does that to shared weights. Checkpoint with use_reentrant=False, "
                "or pass delay_allreduce=True."
            )
        if param.is_cuda:
            key = (param.get_device(), stream_handle(param.device))
            if key not in self._streams:
                self._streams[key] = torch.cuda.current_stream(param.device)
        self._awaited[index] -= count == 1
        while self._sent < len(self._awaited) and not self._awaited[self._sent]:
            self._join_streams()
            self._send_next()

    def finish(self, group: Any) -> list[Tensor]:
        """Send what is left, and write all results. Returns the retained buffers."""
        while self._sent < len(self.schedule.buckets):
            self._send_next()
        late = buckets_for_existing_gradients(self.schedule.irregular, group)
        for bucket in late:
            bucket.send(self._recipe)
        buffers = [bucket.receive(self._recipe) for bucket in (*self.schedule.buckets, *late)]
        return [buffer for buffer in buffers if buffer is not None]

    def _send_next(self) -> None:
        self.schedule.buckets[self._sent].send(self._recipe)
        self._sent += 1

    def _join_streams(self) -> None:
        """A model may compute gradients on several streams. Autograd joins them only at the end of the backward."""
        for (_, handle), stream in self._streams.items():
            if handle != stream_handle(stream.device):
                torch.cuda.current_stream(stream.device).wait_stream(stream)
