"""Small questions about the nodes of a syntax tree."""

from __future__ import annotations

import ast


def last_name(node: ast.AST) -> str:
    """The `c` of `a.b.c`, or of a plain `c`."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def text(node: ast.AST | None) -> str:
    """The value of a string literal, which Python 3.7 keeps in `s`. Anything else gives ""."""
    value = None if node is None else vars(node).get("value", vars(node).get("s"))
    return value if isinstance(value, str) else ""


def texts(node: ast.AST | None) -> list[str]:
    """The strings in a literal, or in a list or tuple of literals."""
    return list(filter(None, map(text, getattr(node, "elts", [node]))))


def argument(call: ast.Call, position: int, *keywords: str) -> ast.AST | None:
    if position < len(call.args):
        return call.args[position]
    return next((each.value for each in call.keywords if each.arg in keywords), None)
