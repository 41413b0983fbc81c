"""Running a function in a real group of processes: gloo on the CPU, or one NCCL rank on the GPU."""

import atexit
import datetime
import gc
import importlib
import inspect
import multiprocessing
import os
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from support.machine import HAS_GPU, HAS_KERNELS, TORCH

if TORCH < (2, 4):  # whose compiler starts a pool as it is imported, which a daemon may not
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

# Workers fork from a process that has imported torch and has started neither threads nor CUDA.
# Each optimizer imports torch._dynamo, which takes seconds, but might look at a GPU.
multiprocessing.set_forkserver_preload(["torch", "torch.distributed", *([] if HAS_GPU else ["torch._dynamo"])])

_NEEDS_GPU = pytest.mark.skipif(not (HAS_GPU and HAS_KERNELS), reason="needs a GPU that runs the kernels")
NCCL = pytest.param("nccl", marks=_NEEDS_GPU)
GROUPS = [2, 3, 4, NCCL]  # a number of gloo ranks, or one NCCL rank
SOME_GROUPS = [3, NCCL]  # for what needs only one uneven split
SHARED_GPU = pytest.param("gloo-cuda", marks=_NEEDS_GPU)  # two gloo ranks can share a GPU, which NCCL's cannot
_GPU_GROUPS = {"nccl": ("nccl", 1), "gloo-cuda": ("gloo", 2)}
_on_gpu = False


def rank_device():
    return torch.device("cuda", 0) if _on_gpu or dist.get_backend() == "nccl" else torch.device("cpu")


def _join_and_run(rank, world_size, transport, on_gpu, folder, function, args):
    global _on_gpu
    _on_gpu = on_gpu
    os.environ["APOGEE_BACKEND"] = "kernels" if on_gpu else "portable"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    patience = datetime.timedelta(seconds=120)  # a hang becomes a failure
    dist.init_process_group(transport, f"file://{folder}/rendezvous", patience, world_size, rank)
    function(*args)
    dist.barrier()
    dist.destroy_process_group()


def run_on_ranks(function, group, *args):
    """Call `function(*args)` on every rank of `group`, one of GROUPS. The workers must be able to import it."""
    transport, world_size = _GPU_GROUPS.get(group, ("gloo", group))
    with tempfile.TemporaryDirectory() as folder:
        arguments = (world_size, transport, group in _GPU_GROUPS, folder, function, args)
        torch.multiprocessing.start_processes(_join_and_run, arguments, world_size, start_method="forkserver")


def _serve(pipes):
    from apex import amp

    orders = pipes[dist.get_rank()]
    gc.freeze()  # so that collecting after each test is quick
    for module, name, arguments in iter(orders.recv, None):
        try:
            body = getattr(importlib.import_module(module), name).body
            if "device" in inspect.signature(body).parameters:
                arguments["device"] = rank_device()
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Consider decreasing|GradScaler is going to stop")
                body(**arguments)
            orders.send(None)
        except pytest.skip.Exception as skip:
            orders.send(("skip", skip.msg))
        except BaseException:
            orders.send(("fail", f"On rank {dist.get_rank()}: {traceback.format_exc()}"))
        amp.deinitialize()
        gc.collect()


class _KeptRanks:
    """A group that runs test after test. Starting one costs more than any of them."""

    def __init__(self, group):
        transport, size = _GPU_GROUPS.get(group, ("gloo", group))
        self._folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("forkserver")
        self._pipes, self._workers = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, transport, group in _GPU_GROUPS, self._folder.name, _serve, [{rank: theirs}])
            self._workers.append(context.Process(target=_join_and_run, args=arguments, daemon=True))
            self._workers[-1].start()
            theirs.close()  # so that a worker's death ends our wait
            self._pipes.append(ours)
        atexit.register(self.end)

    def run(self, *order):
        """None, or how to end the test and why."""
        for pipe in self._pipes:
            pipe.send(order)
        waiting, verdict = list(self._pipes), None
        while waiting:
            verdict = waiting.pop(waiting.index(wait(waiting)[0])).recv()
            if verdict is not None and verdict[0] == "fail":
                break
        return verdict

    def end(self):
        for worker in self._workers:
            worker.kill()
            worker.join()
        self._folder.cleanup()


_kept = {}


def on_ranks(*groups):
    """Make a test that runs on every rank of each of `groups`. An argument called `device` gets the rank's."""

    def decorate(body):
        def test(group, **arguments):
            ranks, verdict = _kept.pop(group, None) or _KeptRanks(group), ("fail", "")
            try:
                verdict = ranks.run(body.__module__, body.__name__, arguments)
            finally:
                if verdict is not None and verdict[0] == "fail":  # the others may be waiting for the rank that failed
                    ranks.end()
                else:
                    _kept[group] = ranks
            if verdict is not None:
                getattr(pytest, verdict[0])(verdict[1])

        names = ["group", *(name for name in inspect.signature(body).parameters if name != "device")]
        test.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names])
        test.body, test.__doc__ = body, body.__doc__
        return pytest.mark.parametrize("group", groups)(test)

    return decorate
