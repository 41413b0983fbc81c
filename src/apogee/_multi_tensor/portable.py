"""Running a program through torch's operators, on any device, with no wait for it and with bounded scratch memory."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Dict, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import bits
from apogee._multi_tensor import operations as ops
from apogee._multi_tensor.batch import Batch, dense, split
from apogee._multi_tensor.graph import Action, Effect, Level, Node, Program, Source
from apogee._multi_tensor.layout import Lists, Section
from apogee._multi_tensor.operations import Operation
from apogee._multi_tensor.schedule import Known, Schedule, Step
from apogee._multi_tensor.table import index_tensor
from apogee._multi_tensor.tracing import Arguments
from apogee._runtime import tensors, versions

# A node's value is a number, a tensor of no dimensions, a vector by row, or a list with a tensor for each piece.
Values = Dict[Node, Any]


def _compute(operation: Operation, operands: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Any:
    """One call of torch, on tensors and numbers."""
    if operation not in ops.TAKE_NUMBERS:  # older torches refuse a number here, or wait for the GPU to take it
        operands = [_as_tensor(each, dtype, device) for each in operands]
    elif operation in (ops.ADD, ops.SUB) and _is_sparse(operands[0]) and not _is_sparse(operands[1]):
        return operands[1] + operands[0] if operation is ops.ADD else -operands[1] + operands[0]
    return operation.in_torch(*operands)


def _is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is not torch.strided


def _as_tensor(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return dense(value)
    if isinstance(value, bool):
        return torch.full((), value, dtype=torch.bool, device=device)
    return torch.ones((), dtype=dtype, device=device) * value  # `full` refuses what overflows


def run_scalars(program: Program, arguments: Arguments, device: torch.device, rows: Sequence[int] = ()) -> Values:
    """Compute all that is not for each element, and make the writes that need no more."""
    values = program.host_values(arguments.numbers)
    wide = torch.float32 if device.type == "mps" else torch.float64

    def view(position: int) -> tuple[Tensor, Tensor | None]:
        """An input, and where in it these rows are."""
        (tensor, index), kind = arguments.inputs[position], program.inputs[position]
        tensor = tensor.data if tensors.is_plain(tensor) else tensor.detach()
        if not kind.per_row:
            return tensor if kind.summed else tensors.first_element(tensor), None
        chosen = index_tensor(rows, device)
        return tensor, chosen if index is None else index.index_select(0, chosen)

    for node in program.device:
        if isinstance(node.kind, Operation):
            values[node] = _compute(node.kind, [values[operand] for operand in node.operands], wide, device)
        else:
            tensor, places = view(node.detail)
            read = (tensor if places is None else tensor.index_select(0, places)).to(wide, copy=True)
            values[node] = read.sum() if program.inputs[node.detail].summed else read
    skip: Any = False if program.skip is None else values[program.skip]
    for action, target, node, *_ in program.row_effects if skip is not True else ():
        (tensor, places), value = view(target), _as_tensor(values[node], wide, device)
        if action is Action.CHECK:
            tensor.masked_fill_(~(value.isfinite().all() | skip), 1)
            continue
        before = tensor if places is None else tensor.index_select(0, places)
        value = value.to(tensor.dtype) if skip is False else torch.where(skip, before, value.to(tensor.dtype))
        tensor.copy_(value) if places is None else tensor.index_copy_(0, places, value.expand_as(before))
    return values


def _classify(value: Any) -> Known:
    if isinstance(value, Tensor):
        return Known.TENSOR
    return Known.ZERO if value == 0 else Known.ONE if value == 1 else Known.NUMBER


class Runner:
    """A program, with a schedule for each pattern of scalars that it has met."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._schedules: dict[tuple[Known, ...], Schedule] = {}
        self._lead = next((each.target for each in program.element_effects if each.action is Action.STORE), 0)

    @torch.no_grad()
    def run(self, section: Section, lists: Lists, untracked: bool, arguments: Arguments, totals: Tensor | None) -> None:
        program = self.program
        computed = run_scalars(program, arguments, section.device, section.rows)
        scalars = {node: _read_if_free(computed[node]) for node in program.scalars}
        skip: Any = False if program.skip is None else scalars[program.skip]
        pattern = tuple(map(_classify, scalars.values()))
        if pattern not in self._schedules:
            self._schedules[pattern] = Schedule(program, dict(zip(scalars, pattern)), not isinstance(skip, Tensor))
        schedule, entries = self._schedules[pattern], dict(zip(section.rows, itertools.count()))
        measured: list[tuple[list[int], list[Tensor]]] = []
        for pieces in split(section, schedule.needs_scratch) if skip is not True and schedule.effects else ():
            batch = Batch(section, lists, pieces, untracked, self._lead)
            work = _Evaluation(batch, section.device, arguments, None if skip is False else skip)
            work.take(scalars, [entries[piece.row] for piece in pieces])
            measured.append(([piece.row for piece in pieces], work.run(schedule, program.largest)))
        if totals is not None:
            _fold_pieces(totals, section.rows, measured, program.largest)


runner = functools.lru_cache(maxsize=1024)(Runner)


def _read_if_free(value: Any) -> Any:
    if not (isinstance(value, Tensor) and tensors.is_on_host(value)):
        return value
    return value.item() if value.dim() == 0 else value[0].item() if (value == value[0]).all() else value


def _fold_pieces(
    totals: Tensor, rows: list[int], measured: list[tuple[list[int], list[Tensor]]], largest: bool
) -> None:
    owners = [row for batch_rows, _ in measured for row in batch_rows]
    totals.index_fill_(1, index_tensor(rows, totals.device), 0)
    if not owners:
        return
    parts = torch.cat([torch.stack(sets) for _, sets in measured], 1).to(totals.dtype)
    counts = {row: len(list(run)) for row, run in itertools.groupby(owners)}
    if len(counts) < len(owners):
        runs = parts.split(list(counts.values()), 1)
        parts = torch.cat([x if x.shape[1] == 1 else x.amax(1, True) if largest else x.sum(1, True) for x in runs], 1)
    totals.index_copy_(1, index_tensor(list(counts), totals.device), parts)


class _Evaluation:
    """One schedule on one batch."""

    def __init__(self, batch: Batch, device: torch.device, arguments: Arguments, skip: Tensor | None) -> None:
        self._batch, self._device, self._arguments, self._skip = batch, device, arguments, skip
        self._values: Values = {}

    def take(self, scalars: Values, entries: list[int]) -> None:
        # A scalar of a wider dtype would cost a launch for each tensor, and would widen tensors of no dimensions.
        for node, value in scalars.items():
            if isinstance(value, Tensor):
                value = value if node.is_bool else value.to(self._batch.real)
                value = list(value.index_select(0, index_tensor(entries, self._device))) if value.dim() else value
            self._values[node] = value

    def run(self, schedule: Schedule, largest: bool) -> list[Tensor]:
        batch, values = self._batch, self._values
        for step in schedule.steps:
            values[step.node] = self._step(step, [values[operand] for operand in step.operands])
            for node in step.frees:
                del values[node]
        stores = [effect for effect in schedule.effects if effect.action is Action.STORE]
        results = [self._result(effect, stores) for effect in stores]
        totals = []
        for action, target, node, *_ in schedule.effects:
            if action is Action.TOTAL:
                totals.append(batch.totals(values[node], largest))
            elif action is Action.CHECK:
                flag = tensors.first_element(self._arguments.inputs[target][0].data)
                flag.masked_fill_(batch.any_not_finite(values[node]), 1)
            elif action is Action.REMEMBER:
                for held, new in zip(batch.fingerprints(target), self._fingerprints(values[node])):
                    held.copy_(new if self._skip is None else torch.where(self._skip, held, new))
        for effect, result in zip(stores, results):
            batch.store(effect.target, result, self._skip)
        return totals

    def _result(self, effect: Effect, stores: list[Effect]) -> list[Tensor]:
        batch, node, result = self._batch, effect.value, self._values[effect.value]
        if node.level < Level.ELEMENT:
            zeros = map(torch.zeros_like, batch.load(effect.target))
            result = [zero + each for zero, each in zip(zeros, self._by_piece(result))]
        elif node.kind is Source.LOAD and any(store.target == node.detail for store in stores):
            result = [each.clone() for each in result]  # another store is about to overwrite it
        if effect.noise is None:
            return result
        rounded = bits.dithered(torch.cat(batch.flatten(result)), self._values[effect.noise], effect.draw)
        return batch.unflatten(rounded.split([piece.size for piece in batch.pieces]))

    def _by_piece(self, value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value] * len(self._batch.pieces)

    def _fingerprints(self, values: list[Tensor]) -> list[Tensor]:
        factors = bits.fingerprint_factors(self._device)
        return [bits.fingerprints(vector, factors) for vector in self._batch.flatten(values)]

    def _step(self, step: Step, operands: list[Any]) -> Any:
        batch, node = self._batch, step.node
        if isinstance(node.kind, Operation):
            return self._operate(node.kind, step, operands)
        if node.kind is Source.LOAD:
            return batch.load(node.detail)
        if node.kind is Source.RESULT:
            return operands[0][node.detail]
        if node.kind is Source.CALL:
            changed = [each if free else [t.clone() for t in each] for each, free in zip(operands, step.in_place)]
            node.detail[0](*changed, *operands[len(changed) :], self._skip)
            return changed
        rows, starts, sizes, _ = zip(*batch.pieces)
        if node.kind is Source.NOISE:
            labels = self._arguments.inputs[node.detail][0].index_select(0, index_tensor(rows, self._device))
            count = torch.stack(operands[0]) if isinstance(operands[0], list) else operands[0]
            return bits.noise(labels, count.int() if isinstance(count, Tensor) else int(count), starts, sizes)
        differing = [new != held for new, held in zip(self._fingerprints(operands[0]), batch.fingerprints(node.detail))]
        widened = [runs[:, None].expand(-1, bits.FINGERPRINT_RUN).reshape(-1) for runs in differing]
        return batch.unflatten([vector[:size] for vector, size in zip(widened, sizes)])

    def _operate(self, operation: Operation, step: Step, operands: list[Any]) -> list[Tensor]:
        first, options = operands[0], {} if step.alpha is None else {"alpha": self._values[step.alpha]}
        if operation.has_foreach and step.operands[0].level is Level.ELEMENT:
            name = operation.name + "_" * step.in_place[0]
            takes_tensor = operation is ops.MUL and versions.TORCH >= (2, 2)
            if self._batch.foreach and (takes_tensor or not isinstance(operands[-1], Tensor)):
                results = getattr(torch, "_foreach_" + name)(*operands, **options)
                return first if step.in_place[0] else list(results)
            writable = not versions.is_zero_tensor(first[0]) and (operation is ops.MUL or not _is_sparse(first[0]))
            if step.in_place[0] and writable:
                for row in zip(*map(self._by_piece, operands)):
                    getattr(row[0], name)(*row[1:], **options)
                return first
        if options:
            operands = [first, [each * options["alpha"] for each in operands[1]]]
        elif operation not in ops.TAKE_NUMBERS:
            operands = [x if isinstance(x, list) else _as_tensor(x, self._batch.real, self._device) for x in operands]
        rows = zip(*map(self._by_piece, operands))
        return [_compute(operation, row, self._batch.real, self._device) for row in rows]
