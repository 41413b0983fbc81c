"""The state that each rank holds under DistributedFusedAdam, measured on CPUs.

torchrun --nproc-per-node 4 -m apogee.cli.bench.zero_memory
"""

from __future__ import annotations

import gc

import torch
import torch.distributed as dist

from apogee._runtime.versions import TORCH
from apogee.cli.bench.models import PARAMETER_LISTS
from apogee.distributed._zero import DistributedFusedAdam

_MODEL, _BUCKET_MB = "resnet50", 10
_STATE_TENSORS = 4  # the master, two moments, and the reduced gradient


def _live_bytes() -> int:
    """The size of the memory behind all tensors of this process, whoever holds them."""
    gc.collect()
    tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]
    storages = [x.untyped_storage() if TORCH >= (2, 0) else x.storage() for x in tensors]
    return sum({storage.data_ptr(): storage.size() * storage.element_size() for storage in storages}.values())


def main() -> None:
    dist.init_process_group("gloo")
    params = [torch.randn(shape, requires_grad=True) for shape in PARAMETER_LISTS[_MODEL]]
    before = _live_bytes()
    optimizer = DistributedFusedAdam(params, bucket_cap_mb=_BUCKET_MB)
    torch.stack([param.sum() for param in params]).sum().backward()
    optimizer.step()
    held = torch.tensor(_live_bytes() - before)
    dist.all_reduce(held, dist.ReduceOp.MAX)
    ranks, whole = dist.get_world_size(), _STATE_TENSORS * 4 * sum(param.numel() for param in params) / 2**20
    if dist.get_rank() == 0:
        print(
            f"{_MODEL}, W = {ranks}: the fullest rank holds {int(held) / 2**20:.1f} MiB. 1/W of the whole is "
            f"{whole / ranks:.1f} MiB, and its share of one bucket {_STATE_TENSORS * _BUCKET_MB / ranks:.1f} MiB."
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
