"""Running a function in a real group of gloo processes."""

import os

import torch
import torch.distributed as dist


def _join_and_run(rank, world_size, folder, function):
    os.environ["APOGEE_BACKEND"] = "portable"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=world_size)
    function()
    dist.barrier()
    dist.destroy_process_group()


def run_on_ranks(function, world_size, folder):
    torch.multiprocessing.spawn(_join_and_run, (world_size, folder, function), nprocs=world_size)
