"""A data-parallel training step on two gloo ranks, beside torch's DistributedDataParallel."""

from __future__ import annotations

import functools
import multiprocessing
import tempfile
import weakref
from multiprocessing.connection import Connection, wait
from typing import Any, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import nn

from apogee.cli.bench.job import Job
from apogee.distributed import DistributedDataParallel

RANKS, BATCH, STEPS = 2, 32, 4  # a call is several steps, since single ones scatter
WRAPPERS = {"apogee": DistributedDataParallel, "torch": nn.parallel.DistributedDataParallel}
MODELS = {"24x1024": (24, 1024), "200x128": (200, 128)}  # layers and width: bound by traffic, and by the hooks


def _work(rank: int, folder: str, contender: str, size: str, orders: Connection) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    layers, width = MODELS[size]
    blocks = (nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(layers))
    model = WRAPPERS[contender](nn.Sequential(*blocks))
    optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(BATCH, width)
    while orders.recv():
        for _ in range(STEPS):
            optimizer.zero_grad(set_to_none=True)
            (model(x) * x).mean().backward()
            optimizer.step()
        orders.send(True)


class _Ranks:
    """Workers that train when called, and end with this object."""

    def __init__(self, contender: str, size: str) -> None:
        context, folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        self._pipes, workers = [], []
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            workers.append(
                context.Process(target=_work, args=(rank, folder.name, contender, size, theirs), daemon=True)
            )
            workers[-1].start()
            theirs.close()  # so that a worker's death ends our wait
            self._pipes.append(ours)
        weakref.finalize(self, _end, workers, self._pipes, folder)

    def __call__(self) -> None:
        for pipe in self._pipes:
            pipe.send(True)
        waiting: list[Any] = list(self._pipes)
        while waiting:
            waiting.pop(waiting.index(wait(waiting)[0])).recv()


def _end(workers: Sequence[Any], pipes: Sequence[Connection], folder: tempfile.TemporaryDirectory[str]) -> None:
    for worker in workers:
        worker.terminate()
    for worker, pipe in zip(workers, pipes):
        worker.join()
        pipe.close()
    folder.cleanup()


def jobs(device: torch.device) -> Iterator[Job]:
    if device.type == "cpu" and dist.is_available():
        for size in MODELS:
            yield Job(f"ddp-{STEPS}-steps", size, 0, {name: functools.partial(_Ranks, name, size) for name in WRAPPERS})
