"""Finds Apex's names in syntax trees."""

from __future__ import annotations

import ast
from typing import Iterator, NamedTuple

from apogee.cli.check import calls, guards, notebooks, verdicts
from apogee.cli.check.sources import Unreadable
from apogee.cli.check.syntax import last_name, text
from apogee.cli.check.verdicts import Name, Verdict
from apogee.cli.compatibility import TOP_LEVEL_NAMES

MOST_SCOPES = 100  # inside each other
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Use(NamedTuple):
    cell: int | None
    line: int
    name: str
    instead: str | None  # None if the name is supported
    guarded: bool  # the program goes on without it


class _Scope:
    def __init__(self, outer: _Scope | None, is_class: bool = False) -> None:
        self.depth: int = 0 if outer is None else outer.depth + 1
        self.is_class: bool = is_class  # a class's variables are out of sight of the scopes inside it
        self.outer: _Scope | None = outer.outer if outer is not None and outer.is_class else outer
        self.bindings: dict[str, set[Name]] = {}  # the modules of ours that a variable may hold
        self.shared: dict[str, _Scope] = {}  # by `global` or `nonlocal`

    def bind(self, variable: str, *names: Name) -> None:
        if variable in self.shared:
            self.shared[variable].bind(variable, *names)
        else:  # What is absent is judged where it is imported, since a guard there covers its uses too.
            modules = (name for name in names if _is_apex(name) and verdicts.judge(name).is_module)
            self.bindings.setdefault(variable, set()).update(modules)

    def look_up(self, variable: str) -> set[Name]:
        if variable in self.bindings:
            return self.bindings[variable]
        wider = self.shared.get(variable, self.outer)
        return set() if wider is None else wider.look_up(variable)


class _Context(NamedTuple):
    cell: int | None
    scope: _Scope
    guards: frozenset[str] = frozenset()
    line: int | None = None  # of the call that holds this code as a string

    def use(self, node: ast.AST, verdict: Verdict, error: str) -> Use:
        guarded = verdict.instead is not None and not self.guards.isdisjoint((error, verdict.missing))
        return Use(self.cell, self.line or vars(node)["lineno"], verdict.name, verdict.instead, guarded)


def of_requirement(line: int, demand: str) -> Use:
    verdict = verdicts.judge_distribution(demand)
    return Use(None, line, verdict.name, verdict.instead, False)


def find(cells: dict[int | None, ast.AST]) -> list[Use]:
    """The imports of Apex, and the attributes read from what they bind. The order of statements plays no part."""
    uses: set[Use] = set()
    chains: dict[ast.Attribute, _Context] = {}
    renamed: dict[str, str] = {}  # by `from importlib import import_module as load`
    for node, context in _walk(cells):
        _bind(node, context.scope, renamed)
        if isinstance(node, ast.Attribute):
            chains[node] = context
        elif isinstance(node, ast.Call):
            uses.update(_of_call(node, context, renamed))
        else:
            for place, name in _imported(node):
                uses.update(_of_import(place, name, context))
    inner = {chain.value for chain in chains}
    for chain, context in chains.items():
        if chain not in inner:
            uses.update(context.use(chain, verdicts.judge(name), "AttributeError") for name in _reached(chain, context))
    return sorted(uses, key=lambda use: (use.cell, use.line, use.name, use.guarded))


def _is_apex(name: Name) -> bool:
    return name.module.partition(".")[0] in TOP_LEVEL_NAMES


def _walk(cells: dict[int | None, ast.AST]) -> Iterator[tuple[ast.AST, _Context]]:
    """Each node in source order. A stack takes the place of recursion, which a long expression would exhaust."""
    module = _Scope(None)
    stack = [(tree, _Context(cell, module)) for cell, tree in cells.items()][::-1]
    while stack:
        node, context = stack.pop()
        yield node, context
        if isinstance(node, _SCOPES):
            if context.scope.depth == MOST_SCOPES:
                raise Unreadable(f"it nests scopes past the limit of {MOST_SCOPES}", node.lineno, context.cell)
            held = frozenset() if isinstance(node, _FUNCTIONS) else context.guards  # a function runs later
            context = context._replace(scope=_Scope(context.scope, isinstance(node, ast.ClassDef)), guards=held)
        elif isinstance(node, ast.Call):
            stack += _exported_cell(node, context)
        added = guards.set_by(node)
        for child in reversed(list(ast.iter_child_nodes(node))):
            wanted = added.get(child)
            stack.append((child, context._replace(guards=context.guards | wanted) if wanted else context))


def _exported_cell(call: ast.Call, context: _Context) -> list[tuple[ast.AST, _Context]]:
    cell = notebooks.exported_cell(last_name(call.func), [text(each) for each in call.args])
    if cell is None:
        return []
    line = context.line or call.lineno
    try:
        return [(notebooks.parse_cell(cell, context.cell), context._replace(line=line))]
    except Unreadable as error:
        raise Unreadable(str(error), line, context.cell) from error


def _imported(node: ast.AST) -> list[tuple[ast.AST, Name]]:
    if isinstance(node, ast.Import):
        return [(node, Name(alias.name)) for alias in node.names]
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        return [
            (alias if hasattr(alias, "lineno") else node, Name(node.module, () if alias.name == "*" else (alias.name,)))
            for alias in node.names
        ]
    return []


def _of_import(node: ast.AST, name: Name, context: _Context) -> Iterator[Use]:
    if _is_apex(name):
        verdict = verdicts.judge(name)
        yield context.use(node, verdict, verdict.error)


def _callee(call: ast.Call, renamed: dict[str, str]) -> str:
    return renamed.get(call.func.id, call.func.id) if isinstance(call.func, ast.Name) else last_name(call.func)


def _of_call(call: ast.Call, context: _Context, renamed: dict[str, str]) -> Iterator[Use]:
    function = _callee(call, renamed)
    if function in calls.NEVER_RAISE:
        context = context._replace(guards=guards.EVERY_ERROR)
    for name in calls.imported(function, call):
        yield from _of_import(call, name, context)
    for demand in calls.demanded(function, call):
        yield context.use(call, verdicts.judge_distribution(demand), calls.METADATA_ERRORS[function])


def _bind(node: ast.AST, scope: _Scope, renamed: dict[str, str]) -> None:
    if isinstance(node, ast.Import):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            scope.bind(alias.asname or top, Name(alias.name if alias.asname else top))
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            renamed[alias.asname or alias.name] = alias.name
            scope.bind(alias.asname or alias.name, Name("." * node.level + (node.module or ""), (alias.name,)))
    elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
        if _callee(node.value, renamed) == "import_module":
            for target in node.targets:
                if isinstance(target, ast.Name):
                    scope.bind(target.id, *calls.imported("import_module", node.value))
    elif isinstance(node, (ast.Global, ast.Nonlocal)) and scope.outer is not None:
        owner = scope.outer
        while isinstance(node, ast.Global) and owner.outer is not None:
            owner = owner.outer
        scope.shared.update(dict.fromkeys(node.names, owner))
    elif isinstance(node, ast.arg):
        scope.bind(node.arg)
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        scope.bind(node.id)


def _reached(chain: ast.Attribute, context: _Context) -> list[Name]:
    attributes = []
    node: ast.AST = chain.value if isinstance(chain.ctx, ast.Store) else chain  # an assignment may create the last one
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    bound = context.scope.look_up(node.id) if isinstance(node, ast.Name) else set()
    return [Name(name.module, (*name.attributes, *reversed(attributes))) for name in bound]
