"""The multi-tensor engine: check parallel tensor lists once, then run jobs on them."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Container, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import across_shards, portable
from apogee._multi_tensor.launch import Launch, ScalarLaunch, SectionKernels
from apogee._multi_tensor.layout import Describe, Layout, Lists, Path, Roles, Section, learn_layout, recall_layout
from apogee._multi_tensor.spread import Spread, find_spread
from apogee._multi_tensor.tracing import Arguments, Job, trace
from apogee._runtime import backend
from apogee._runtime.shards import has_dtensor, local_shards
from apogee._runtime.tensors import is_plain, to_device

Work = Callable[[], Any]


def _describe_position(column: int, row: int) -> str:
    return f"tensor_lists[{column}][{row}]"


class Call:
    """A job that is ready to run: its kernels are loaded and its memory is allocated. Nothing is written yet."""

    def __init__(self, work: list[Work], totals: Any) -> None:
        self._work = work
        self.totals: Tensor = totals  # [sets, rows] on the plan's home device, filled by the run; or None

    def __call__(self) -> None:
        for each in self._work:
            each()


class Plan:
    """Equally long tensor lists, checked and sorted into sections that each take one launch or one portable call.

    Building a plan raises for bad input and writes nothing. It holds addresses, so it serves one step only.

    Args:
        written: the columns that jobs will write.
        sparse: those of gradients, which may be sparse or Partial.
        integers, complexes: take these dtypes too. An integer result is cut toward zero.
        untracked: writes leave autograd's version counters alone on the portable path too.
        fingerprints: one more column, with those of each row's part on this rank.

    Jobs run on this rank's shards of DTensors. Building a plan, and a job with totals, may then communicate.
    """

    def __init__(
        self,
        lists: Lists,
        describe: Describe = _describe_position,
        *,
        written: Sequence[int] = (),
        sparse: Sequence[int] = (),
        integers: bool = False,
        complexes: bool = False,
        untracked: bool = False,
        fingerprints: Sequence[Tensor] = (),
    ) -> None:
        self.lists, self.count, self.untracked = lists, len(lists[0]), untracked
        self.placed = lists  # with redistributed copies of the DTensors that are placed otherwise than their rows
        self.spread: Spread | None = None
        extra = [fingerprints] if fingerprints else []
        self.shards = [*lists, *extra]
        assert set(map(len, self.shards)) == {self.count}
        roles = Roles(tuple(column for column in written if column < len(lists)), bool(extra))
        found = recall_layout(self.shards, roles)  # first, so that plain lists pay nothing for what follows
        if found is None and any(map(has_dtensor, lists)):
            self.spread = find_spread(lists, describe, written, sparse)
            self.placed = self.spread.place(lists)
            self.shards = [*map(local_shards, self.placed), *extra]
            found = recall_layout(self.shards, roles)
        self.layout, self.addresses = found or learn_layout(self.shards, roles, describe)
        self._refuse_misfits(describe, written, sparse, (integers, complexes))

    @classmethod
    def like(cls, layout: Layout, lists: Lists, fingerprints: Sequence[Tensor], steady: Container[int]) -> Plan | None:
        """A plan for plain lists that have the layout of an earlier one, or None. `Layout.locate` explains `steady`."""
        shards = [*lists, fingerprints] if fingerprints else [*lists]
        addresses = layout.locate(shards, steady) if layout.backend == backend.requested() else None
        if addresses is None:
            return None
        plan = cls.__new__(cls)
        plan.lists, plan.placed, plan.shards, plan.count = lists, lists, shards, len(lists[0])
        plan.layout, plan.addresses, plan.spread, plan.untracked = layout, addresses, None, False
        return plan

    def _refuse_misfits(
        self, describe: Describe, written: Sequence[int], sparse: Sequence[int], takes: Sequence[bool]
    ) -> None:
        for column, row in self.layout.not_float:
            tensor = self.shards[column][row]
            if takes[tensor.is_complex()] and not tensor.is_floating_point():
                continue
            name = tensor.type().rpartition(".")[2].replace("Tensor", "")
            raise RuntimeError(
                f"{describe(column, row)} is {tensor.dtype}: this operation is not implemented for '{name}'."
            )
        for column, row in self.layout.sparse:
            if column not in sparse:
                raise RuntimeError(f"{describe(column, row)} must be dense, but is {self.shards[column][row].layout}.")
        for column, row in self.layout.expanded:
            if column in written:
                raise RuntimeError(
                    f"{describe(column, row)} cannot be written: several of its elements share one address. Clone it."
                )

    @property
    def sparse_rows(self) -> list[int]:
        return [row for _, row in self.layout.sparse]

    @property
    def home(self) -> torch.device:
        """Where results over all the tensors go: the first accelerator among them, if any."""
        devices = self.layout.devices
        return devices[0] if len(devices) == 1 else next((d for d in devices if d.type != "cpu"), torch.device("cpu"))

    def run(self, job: Job, *arguments: Any) -> Tensor:
        """Returns the job's totals, which are those of whole tensors. `tracing` describes the arguments."""
        call = self.prepare(job, *arguments)
        call()
        return call.totals

    def prepare(self, job: Job, *given: Any) -> Call:
        """Tensors among the arguments are read here if they must move or are on the host, and else by the run."""
        work: list[Work] = []
        totals: dict[torch.device, Tensor] = {}
        largest = False
        for section in self.layout.sections:
            arguments = Arguments(given, section.device, section.gpu is not None)
            runner = self._runner(section, job, arguments)
            sets, largest = runner.program.totals, runner.program.largest
            if sets and section.device not in totals:
                allocate = torch.empty if len(self.layout.devices) == 1 else torch.zeros
                totals[section.device] = allocate(
                    sets, self.count, dtype=self.layout.totals_dtype, device=section.device
                )
            if isinstance(runner, SectionKernels):
                work.append(Launch(runner, section, self.addresses, arguments, totals.get(section.device)))
            else:
                operands = (section, self.shards, self.untracked, arguments, totals.get(section.device))
                work.append(functools.partial(runner.run, *operands))
        if len(totals) > 1 or (totals and self.spread is not None):
            work.append(functools.partial(self._join, totals, largest))
        return Call(work, totals[self.home] if totals else None)

    def _runner(self, section: Section, job: Job, arguments: Arguments) -> SectionKernels | portable.Runner:
        by_kernel = section.gpu is not None and _kernels_can_read(arguments)
        key = (job, arguments.kinds, by_kernel)
        runner = section.runners.get(key)
        if runner is None:
            path = "kernel" if by_kernel else section.device.type if section.path is Path.FOREACH else "single"
            program = trace(job, arguments.kinds, section.dtypes, section.real, path)
            runner = section.runners[key] = SectionKernels(program, section) if by_kernel else portable.runner(program)
        return runner

    def _join(self, totals: dict[torch.device, Tensor], largest: bool) -> None:
        whole = totals[self.home]
        for part in totals.values():
            if part is not whole:
                whole += to_device(part, whole.device)
        if self.spread is not None:
            whole.copy_(across_shards.combine(self.spread, whole, math.inf if largest else 1))

    def share_flag(self, flag: Tensor) -> None:
        """After a job that may have set `flag`: have it set on all ranks that share the rows, or on none."""
        if self.spread is not None:
            across_shards.share_flag(self.spread, flag)


def _kernels_can_read(arguments: Arguments) -> bool:
    for values, _ in arguments.inputs:
        if not is_plain(values):
            backend.fall_back("an argument is not an ordinary dense tensor")
            return False
    return True


def prepare_scalars(job: Job, device: torch.device, *given: Any) -> Work:
    """A job without rows, which only assigns to the tensors among its arguments."""
    gpu = backend.gpu_for(device)
    arguments = Arguments(given, device, gpu is not None)
    program = trace(job, arguments.kinds, (), torch.float64, "single")
    if gpu is not None and _kernels_can_read(arguments):
        return ScalarLaunch(gpu, program, arguments, device)
    return functools.partial(portable.run_scalars, program, arguments, device)
