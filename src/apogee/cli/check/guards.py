"""Where a program is prepared for a name to be absent.

A guard is a word: the name of an error that is handled, or of something whose presence was tested.
"""

from __future__ import annotations

import ast
import sys
from typing import Iterable

from apogee.cli.check.syntax import last_name, text

# Each error that an absent name can cause, and the narrow classes that catch it
_CAUGHT_BY = {
    "ImportError": {"ImportError"},
    "ModuleNotFoundError": {"ModuleNotFoundError", "ImportError"},
    "AttributeError": {"AttributeError"},
    "PackageNotFoundError": {"PackageNotFoundError", "ModuleNotFoundError", "ImportError"},
    "DistributionNotFound": {"DistributionNotFound", "ResolutionError"},
}
EVERY_ERROR = frozenset(_CAUGHT_BY)
_TRY = (ast.Try, ast.TryStar) if sys.version_info >= (3, 11) else (ast.Try,)


def set_by(node: ast.AST) -> dict[ast.AST, frozenset[str]]:
    """The guards that a statement adds to those directly inside it."""
    if isinstance(node, _TRY):
        return dict.fromkeys(node.body, frozenset(error for error in _CAUGHT_BY if _survives(error, node.handlers)))
    if isinstance(node, ast.With):
        calls = [item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call)]
        classes = [each for call in calls if last_name(call.func) == "suppress" for each in call.args]
        return dict.fromkeys(node.body, frozenset(error for error in _CAUGHT_BY if _catches(error, classes)))
    if isinstance(node, ast.If):
        if last_name(node.test) == "TYPE_CHECKING":
            return dict.fromkeys(node.body, EVERY_ERROR)
        calls = [each for each in ast.walk(node.test) if isinstance(each, ast.Call)]
        probes = [each for call in calls if last_name(call.func) in ("find_spec", "hasattr") for each in call.args]
        tested = frozenset(text(probe).rpartition(".")[2] for probe in probes) - {""}
        return dict.fromkeys([*node.body, *node.orelse], tested)
    return {}


def _catches(error: str, classes: Iterable[ast.AST]) -> bool:
    named = {last_name(node) for each in classes for node in ast.walk(each)}
    return not named.isdisjoint({*_CAUGHT_BY[error], "Exception", "BaseException"})


def _survives(error: str, handlers: list[ast.ExceptHandler]) -> bool:
    for handler in handlers:
        if handler.type is None or _catches(error, [handler.type]):
            last = handler.body[-1]
            call = last.value if isinstance(last, ast.Expr) else None
            exits = isinstance(call, ast.Call) and last_name(call.func) in ("exit", "_exit", "quit")
            return not (exits or isinstance(last, ast.Raise))
    return False
