"""A program as the header "variant.cuh". Names are numbered and numbers are arguments: no user's text enters."""

from __future__ import annotations

from typing import Iterator, NamedTuple

import torch

from apogee._multi_tensor.bits import FINGERPRINT_RUN
from apogee._multi_tensor.graph import Action, Effect, Level, Node, Program, Source, reachable
from apogee._multi_tensor.operations import Operation
from apogee._runtime.gpu import C_TYPES
from apogee._runtime.tensors import width_of

_WARP, _ACCESS_BYTES = 32, 16


class Shape(NamedTuple):
    """How `map` is launched."""

    threads: int
    unroll: int  # accesses of each column that a thread has under way at once
    block_limit: int = 2**30  # which bounds the partial totals
    least_span: int = 1  # tiles for each block, which share its set-up


class Variant:
    """The code for a program, and what must be passed to it."""

    def __init__(self, program: Program) -> None:
        self._program = program
        effects = program.element_effects
        self._loaded = [node.detail for node in program.element if node.kind is Source.LOAD]
        stored = [effect.target for effect in effects if effect.action is Action.STORE]
        self._recalled = [node.detail for node in program.element if node.kind is Source.DIFFERS]
        remembered = [effect.target for effect in effects if effect.action is Action.REMEMBER]
        self._data = sorted({*self._loaded, *stored})
        self.columns = sorted({*self._data, *self._recalled, *remembered})
        widest = max([width_of(program.dtypes[column]) for column in self._data] + [2])
        self.width = FINGERPRINT_RUN // _WARP if self._recalled or remembered else _ACCESS_BYTES // widest
        self.loaded_bytes = self.width * sum(width_of(program.dtypes[column]) for column in self._loaded)
        self.writes = bool(stored)

        # What a thread can work out from the device's scalars in passing needs no launch of its own.
        self.prepares = bool(program.row_effects) or not all(
            node.kind.is_exact for node in program.device if isinstance(node.kind, Operation)
        )
        self.prepared = [node for node in program.scalars if node.level is Level.DEVICE] if self.prepares else []
        roots = [*self.prepared, *(effect.value for effect in program.row_effects)]
        roots += [program.skip] if program.skip is not None and program.row_effects else []
        self._in_prepare, self.wide = _device_part(roots)
        self._in_job, self.narrow = _device_part([node for node in program.scalars if node not in self.prepared])

    def header(self, shape: Shape) -> str:
        program = self._program
        sizes = f"{len(self.columns)}, {len(program.inputs)}, {len(self.wide)}, {len(self.narrow)}"
        term = next((kind.dtype for kind in program.inputs if kind.summed), torch.float32)
        skips_alike = not (program.totals or self.prepares or any(kind.per_row for kind in program.inputs))
        lines = [
            f"typedef {C_TYPES[program.real]} Real;",
            f"typedef {C_TYPES[term]} Term;",
            f"typedef {'Largest' if program.largest else 'Sum'} Fold;",
            f"typedef ArgumentsOf<Real, {sizes}> Arguments;",
            f"constexpr int THREADS = {shape.threads}, WIDTH = {self.width}, UNROLL = {shape.unroll};",
            f"constexpr int TOTALS = {program.totals};",
            f"constexpr bool ROWS_SKIP_ALIKE = {int(skips_alike)};",
            "DEVICE void prepare(const Arguments& arguments, int entry, int64 row, double sum) {",
            *self._prepare(),
            "}",
            *self._job(),
        ]
        return "\n".join(lines) + "\n"

    def _prepare(self) -> Iterator[str]:
        program = self._program
        for position, node in enumerate(self.wide):
            yield f"const {_type(node, 'double')} {_name(node)} = arguments.wide[{position}];"
        for node in self._in_prepare:
            yield f"const {_type(node, 'double')} {_name(node)} = {self._scalar(node, 'double')};"
        for position, node in enumerate(self.prepared):
            yield f"arguments.prepared[entry * {len(self.prepared)} + {position}] = {_name(node)};"
        if program.skip is not None and program.row_effects:
            yield f"if ({_name(program.skip)}) return;"
        for action, target, value, *_ in program.row_effects:
            if action is Action.CHECK:
                yield f"if (!is_finite({_name(value)})) {self._input(target)} = 1;"
            else:
                yield f"{self._input(target)} = narrow<{C_TYPES[program.inputs[target].dtype]}>({_name(value)});"

    def _input(self, position: int) -> str:
        kind, given = self._program.inputs[position], f"arguments.inputs[{position}]"
        offset = f"{given}.index[row]" if kind.indexed else "row" if kind.per_row else "0"
        return f"(({C_TYPES[kind.dtype]}*){given}.values)[{offset}]"

    def _scalar(self, node: Node, real: str) -> str:
        if isinstance(node.kind, Operation):
            return node.kind.cuda.format(*map(_name, node.operands))
        return "sum" if self._program.inputs[node.detail].summed else f"widen<{real}>({self._input(node.detail)})"

    def _members(self) -> Iterator[tuple[str, str, str]]:
        """The type, name and value of all that a thread keeps for its row."""
        program = self._program
        for position, column in enumerate(self.columns):
            pointer = C_TYPES[program.dtypes[column]] + "*"
            yield pointer, f"column{column}", f"({pointer})__ldg((const int64*)arguments.columns[{position}] + entry)"
        for position, node in enumerate(self.narrow):
            yield _type(node), _name(node), f"arguments.narrow[{position}]"
        for position, node in enumerate(self.prepared):
            yield _type(node), _name(node), f"__ldg(arguments.prepared + entry * {len(self.prepared)} + {position})"
        for node in self._in_job:
            yield _type(node), _name(node), self._scalar(node, "Real")
        for node in program.element:
            if node.kind is Source.NOISE:
                key = f"noise_key({self._input(node.detail)}, {_name(node.operands[0])})"
                yield "unsigned", f"key{node.number}", key
        for flag in sorted({effect.target for effect in program.element_effects if effect.action is Action.CHECK}):
            yield C_TYPES[program.inputs[flag].dtype] + "*", f"flag{flag}", "&" + self._input(flag)
        tests = [f"is_aligned<{C_TYPES[program.dtypes[each]]}, WIDTH>(column{each})" for each in self._data]
        yield "bool", "aligned", " & ".join(tests or ["true"])
        yield "bool", "skipped", "false" if program.skip is None else _name(program.skip)

    def _job(self) -> Iterator[str]:
        program, members = self._program, list(self._members())
        yield "struct Job {"
        yield from (f"{kind} {name};" for kind, name, _ in members)
        yield "DEVICE Job(const Arguments& arguments, int entry, int64 row) {"
        yield from (f"{name} = {value};" for _, name, value in members)
        yield "}\nstruct Loaded {"
        yield from (f"{self._chunk(column)} column{column};" for column in self._loaded)
        yield from (f"int64 column{column};" for column in self._recalled)
        yield "};\ntemplate <class At> DEVICE void load(const At& at, Loaded& loaded) const {"
        yield from (f"at.load(column{column}, loaded.column{column});" for column in self._loaded)
        yield from (f"loaded.column{column} = at.recall(column{column});" for column in self._recalled)
        yield "}\ntemplate <class At> DEVICE void apply(const At& at, const Loaded& loaded, Real* totals) const {"
        yield from map(_statement, program.element)
        yield from ("{ " + self._effect(effect) + " }" for effect in program.element_effects)
        yield "}\n};"

    def _chunk(self, column: int) -> str:
        return f"Chunk<{C_TYPES[self._program.dtypes[column]]}, WIDTH>"

    def _effect(self, effect: Effect) -> str:
        value, target = _element(effect.value), effect.target
        if effect.action is Action.TOTAL:
            term = f"fabs({value})" if self._program.largest else f"{value} * {value}"
            return f"EACH if (at.holds(i)) totals[{target}] = Fold::of(totals[{target}], {term});"
        if effect.action is Action.CHECK:
            return f"Real zero = 0; EACH if (at.holds(i)) zero += {value} * 0; if (zero != 0) *flag{target} = 1;"
        if effect.action is Action.REMEMBER:
            return f"at.remember(column{target}, at.fingerprint({_name(effect.value)}));"
        item = f"narrow<{C_TYPES[self._program.dtypes[target]]}>({value})"
        if effect.noise is not None:
            item = f"dithered<{effect.draw}>({value}, {_element(effect.noise)})"
        store = f"at.store(column{target}, out);"
        if effect.before is not None:
            changes = f"widen<Real>(out.items[i]) != {_element(effect.before)}"
            store = f"bool changes = false; EACH changes |= {changes}; if (changes) {store}"
        return f"{self._chunk(target)} out; EACH out.items[i] = {item}; {store}"


def _device_part(roots: list[Node]) -> tuple[list[Node], list[Node]]:
    """The device's nodes that `roots` need, and the host's values that either take."""
    nodes = [node for node in reachable(roots) if node.level is Level.DEVICE]
    taken = [*roots, *(operand for node in nodes for operand in node.operands)]
    return nodes, list(dict.fromkeys(node for node in taken if node.level is Level.HOST))


def _name(node: Node) -> str:
    return f"n{node.number}"


def _type(node: Node, real: str = "Real") -> str:
    return "bool" if node.is_bool else real


def _element(node: Node) -> str:
    return _name(node) + ("[i]" if node.level is Level.ELEMENT else "")


def _statement(node: Node) -> str:
    name, kind, first = _name(node), _type(node), ""
    if isinstance(node.kind, Operation):
        value = node.kind.cuda.format(*map(_element, node.operands))
    elif node.kind is Source.LOAD:
        value = f"widen<Real>(loaded.column{node.detail}, i)"
    elif node.kind is Source.NOISE:
        kind, value = "unsigned", f"mix(key{node.number} + (unsigned)at.start + i)"
    else:
        value = f"differs{node.number}"
        first = f"const bool {value} = at.fingerprint({_name(node.operands[0])}) != loaded.column{node.detail}; "
    return f"{first}{kind} {name}[WIDTH]; EACH {name}[i] = {value};"
