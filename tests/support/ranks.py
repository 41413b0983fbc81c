"""Running a function in a real group of processes: gloo on the CPU, or one NCCL rank on the GPU."""

import datetime
import multiprocessing
import os
import tempfile

import pytest
import torch
import torch.distributed as dist

from support.machine import HAS_GPU, HAS_KERNELS

# Workers fork from a process that has imported torch and has started neither threads nor CUDA.
# Each optimizer imports torch._dynamo, which takes seconds, but might look at a GPU.
multiprocessing.set_forkserver_preload(["torch", "torch.distributed", *([] if HAS_GPU else ["torch._dynamo"])])

_NEEDS_GPU = pytest.mark.skipif(not (HAS_GPU and HAS_KERNELS), reason="needs a GPU that runs the kernels")
NCCL = pytest.param("nccl", marks=_NEEDS_GPU)
GROUPS = [2, 3, 4, NCCL]  # a number of gloo ranks, or one NCCL rank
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
