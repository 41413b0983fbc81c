"""Test cases whose methods run once on each rank."""

from __future__ import annotations

import importlib.util
import re
import unittest
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.utils import collect_env

from apex.distributed_testing._ucc_util import HAS_UCC

if TYPE_CHECKING or all(map(importlib.util.find_spec, ("expecttest", "numpy"))):
    from torch.testing._internal.common_distributed import MultiProcessTestCase
else:

    class MultiProcessTestCase(unittest.TestCase):
        """Tools that only import this module, such as `apogee check`, need not have torch's test framework."""

        def setUp(self) -> None:
            raise ModuleNotFoundError("Torch's test framework needs more packages: pip install expecttest numpy")


def _driver_version() -> tuple[int, ...]:
    version = collect_env.get_nvidia_driver_version(collect_env.run) if torch.cuda.is_available() else None
    return tuple(int(number) for number in re.findall(r"\d+", version or ""))


HAS_TORCH_UCC_COMPAT_NVIDIA_DRIVER = _driver_version() >= (470, 42, 1)


class DistributedTestBase(MultiProcessTestCase):
    DISTRIBUTED_BACKEND = "gloo"

    @property
    def world_size(self) -> int:
        """A rank for each GPU, up to four. Without a GPU, two."""
        return min(torch.cuda.device_count(), 4) or 2

    @property
    def init_method(self) -> str:
        return f"file://{self.file_name}"

    @property
    def destroy_pg_upon_exit(self) -> bool:
        return False

    def _setup_pre_spawn(self) -> None:
        """For subclasses: runs in the parent, before the ranks start."""

    def setUp(self) -> None:
        super().setUp()
        self._setup_pre_spawn()
        self._spawn_processes()

    @classmethod
    def _run(cls, rank: int, test_name: str, file_name: str, pipe: Any, **kwargs: Any) -> None:  # type: ignore[override]
        case = cls(test_name)
        case.rank, case.file_name = rank, file_name
        if torch.cuda.is_available():
            torch.cuda.set_device(rank % torch.cuda.device_count())
        dist.init_process_group(case.DISTRIBUTED_BACKEND, case.init_method, world_size=int(case.world_size), rank=rank)
        dist.barrier()
        case.run_test(test_name, pipe)
        dist.barrier()
        dist.destroy_process_group()


@unittest.skipUnless(torch.cuda.is_available() and dist.is_nccl_available(), "needs a GPU and NCCL")
class NcclDistributedTestBase(DistributedTestBase):
    DISTRIBUTED_BACKEND = "nccl"


@unittest.skipUnless(HAS_UCC and HAS_TORCH_UCC_COMPAT_NVIDIA_DRIVER, "needs UCC, and driver 470.42.01 or newer")
class UccDistributedTestBase(DistributedTestBase):
    DISTRIBUTED_BACKEND = "ucc"
