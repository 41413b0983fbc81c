"""Jupyter's cells, in a notebook or in a script that was exported from one."""

from __future__ import annotations

import ast
import json
import re
import textwrap

from apogee.cli.check import sources
from apogee.cli.check.sources import Unreadable

_PROSE = ("markdown", "raw")
_RUN_PYTHON = r"(?:time|timeit|prun|capture|debug|python3?)\b"  # the magics whose argument is Python
_FOREIGN_CELL = re.compile(rf"\s*%%(?!{_RUN_PYTHON}|(?:writefile|file) .*\.py\b)")
_INDENT, _TARGET, _OPTIONS = r"(?m)^([ \t]*)(?![ \t])", r"(?:[\w., ]+= *)?", r"(?: +-(?:[nrplsDT] *\S+|\w+))*"
_TIMED_LINE = re.compile(rf"{_INDENT}({_TARGET})%{_RUN_PYTHON}{_OPTIONS} +(?=\S)")
_MAGIC_OR_SHELL, _HELP, _BARE_COMMAND = r"(?:%[%a-zA-Z]|!(?!=))", r"[\w.]*\?", r"(?:pip|conda|cd|ls) +[^ =(]"
_IPYTHON_LINE = re.compile(rf"{_INDENT}(?:{_TARGET}{_MAGIC_OR_SHELL}|{_HELP}|{_BARE_COMMAND})(?:.*\\\n)*.*")


def cells(content: bytes) -> dict[int | None, ast.AST]:
    """The code cells by their place among all cells, from 1."""
    try:
        numbered = enumerate(json.loads(content)["cells"], 1)
        code = {number: "".join(cell["source"]) for number, cell in numbered if cell["cell_type"] not in _PROSE}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise Unreadable(f"it is not a notebook of format 4: {cause}", getattr(error, "lineno", None)) from error
    if not any(map(sources.names_apex, code.values())):
        return {}
    sources.require_within(sources.MOST_CODE_BYTES, sum(map(len, code.values())), "its code")
    return {number: parse_cell(text, number) for number, text in code.items()}


def parse_cell(text: str, number: int | None) -> ast.AST:
    """A cell that does not parse cannot run, so it counts only if it names Apex."""
    if _FOREIGN_CELL.match(text):
        return sources.parse("")
    try:
        return _parse_ipython(textwrap.dedent(text))
    except Unreadable as error:
        if sources.names_apex(text):
            raise Unreadable(str(error), error.line, number) from error
        return sources.parse("")


def _parse_ipython(text: str) -> ast.AST:
    try:
        return sources.parse(text)  # first as it is, where a line that starts with % continues an expression
    except Unreadable:
        timed = _TIMED_LINE.sub(r"\1\2", text)
        return sources.parse(_IPYTHON_LINE.sub(lambda line: f"{line[1]}pass" + "\n" * line[0].count("\n"), timed))


def exported_cell(method: str, arguments: list[str]) -> str | None:
    """The cell that a call on `get_ipython()` stands for, if it does."""
    if method == "run_cell_magic" and len(arguments) == 3:
        return "%%{} {}\n{}".format(*arguments)
    return "%" + " ".join(arguments) if method in ("run_line_magic", "magic") and any(arguments) else None
