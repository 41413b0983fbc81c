"""Finds Apex's names in a syntax tree."""

from __future__ import annotations

import ast
from typing import Iterator, NamedTuple

from apogee.cli.compatibility import TOP_LEVEL_NAMES

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_IMPORT_CALLS = ("import_module", "__import__", "find_spec", "optional_import", "safe_import", "importorskip")
_IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError", "Exception", "BaseException")


class Name(NamedTuple):
    """A module to import, and the attributes to read from it. `apex.amp._amp_state` is one thing or the other."""

    module: str
    attributes: tuple[str, ...] = ()


class Use(NamedTuple):
    line: int
    name: Name
    guarded: bool  # inside a `try` that catches a failed import


class _Scope:
    def __init__(self, outer: _Scope | None, is_class: bool = False) -> None:
        self.is_class: bool = is_class  # a class's variables are out of sight of the scopes inside it
        self.outer: _Scope | None = outer.outer if outer is not None and outer.is_class else outer
        self.bindings: dict[str, list[Name]] = {}  # empty for a variable that is not Apex's
        self.shared: dict[str, _Scope] = {}  # by `global` or `nonlocal`

    def bind(self, variable: str, *names: Name) -> None:
        if variable in self.shared:
            self.shared[variable].bind(variable, *names)
        else:
            self.bindings.setdefault(variable, []).extend(name for name in names if _is_apex(name.module))

    def look_up(self, variable: str) -> list[Name]:
        if variable in self.bindings:
            return self.bindings[variable]
        wider = self.shared.get(variable, self.outer)
        return [] if wider is None else wider.look_up(variable)


def find(tree: ast.AST) -> list[Use]:
    """The imports of Apex, and the attributes read from what they bind. The order of statements plays no part."""
    uses: set[Use] = set()
    chains = []
    for node, scope, guarded in _walk(tree):
        _bind(node, scope)
        uses.update(Use(line, name, guarded) for line, name in _imported(node) if _is_apex(name.module))
        if isinstance(node, ast.Attribute):
            chains.append((node, scope, guarded))
    inner = {node.value for node, _, _ in chains}
    for node, scope, guarded in chains:
        if node not in inner:
            uses.update(Use(node.lineno, name, guarded) for name in _reached(node, scope))
    return sorted(uses)


def _is_apex(module: str) -> bool:
    return module.partition(".")[0] in TOP_LEVEL_NAMES


def _walk(tree: ast.AST) -> Iterator[tuple[ast.AST, _Scope, bool]]:
    """Each node in source order. A stack takes the place of recursion, which a long expression would exhaust."""
    stack = [(tree, _Scope(None), False)]
    while stack:
        node, scope, guarded = stack.pop()
        yield node, scope, guarded
        own_scope = isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef))
        inside = _Scope(scope, isinstance(node, ast.ClassDef)) if own_scope else scope
        protected = set(node.body) if isinstance(node, ast.Try) and any(map(_catches_import, node.handlers)) else set()
        guarded = guarded and not isinstance(node, _FUNCTIONS)
        stack += [(child, inside, guarded or child in protected) for child in ast.iter_child_nodes(node)][::-1]


def _catches_import(handler: ast.ExceptHandler) -> bool:
    if isinstance(handler.body[-1], ast.Raise):
        return False
    return handler.type is None or any(getattr(node, "id", None) in _IMPORT_ERRORS for node in ast.walk(handler.type))


def _imported(node: ast.AST) -> list[tuple[int, Name]]:
    if isinstance(node, ast.Import):
        return [(node.lineno, Name(alias.name)) for alias in node.names]
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        return [
            (getattr(alias, "lineno", node.lineno), Name(node.module, () if alias.name == "*" else (alias.name,)))
            for alias in node.names
        ]
    if isinstance(node, ast.Call) and node.args and _callee(node) in _IMPORT_CALLS:
        module = _text(node.args[0])
        wanted = [_text(keyword.value) for keyword in node.keywords if keyword.arg == "name"]
        return [(node.lineno, Name(module, tuple(filter(None, wanted))))] if module else []
    return []


def _callee(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def _text(node: ast.AST) -> str:
    """The value of a string literal, which Python 3.7 keeps in `s`."""
    value = vars(node).get("value", vars(node).get("s"))
    return value if isinstance(value, str) else ""


def _bind(node: ast.AST, scope: _Scope) -> None:
    if isinstance(node, ast.Import):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            scope.bind(alias.asname or top, Name(alias.name if alias.asname else top))
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            scope.bind(alias.asname or alias.name, Name("." * node.level + (node.module or ""), (alias.name,)))
    elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Call) and _callee(node.value) == "import_module":
        for target in node.targets:
            if isinstance(target, ast.Name):
                scope.bind(target.id, *(name for _, name in _imported(node.value)))
    elif isinstance(node, (ast.Global, ast.Nonlocal)) and scope.outer is not None:
        owner = scope.outer
        while isinstance(node, ast.Global) and owner.outer is not None:
            owner = owner.outer
        scope.shared.update(dict.fromkeys(node.names, owner))
    elif isinstance(node, ast.arg):
        scope.bind(node.arg)
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        scope.bind(node.id)


def _reached(chain: ast.Attribute, scope: _Scope) -> list[Name]:
    attributes: tuple[str, ...] = ()
    node: ast.AST = chain.value if isinstance(chain.ctx, ast.Store) else chain  # an assignment may create the last one
    while isinstance(node, ast.Attribute):
        attributes, node = (node.attr, *attributes), node.value
    bound = scope.look_up(node.id) if isinstance(node, ast.Name) else []
    return [Name(name.module, name.attributes + attributes) for name in bound]
