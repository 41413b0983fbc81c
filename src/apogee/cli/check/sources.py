"""Finds and parses a project's Python files."""

from __future__ import annotations

import ast
import os
import platform
import warnings
from typing import Callable, Iterator


class Unreadable(Exception):
    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


def files(path: str, on_error: Callable[[OSError], None]) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
        return
    for folder, subfolders, names in os.walk(path, onerror=on_error):
        subfolders[:] = sorted(name for name in subfolders if not _is_foreign(folder, name))
        yield from (os.path.join(folder, name) for name in sorted(names) if name.lower().endswith((".py", ".ipynb")))


def _is_foreign(parent: str, name: str) -> bool:
    is_environment = any(os.path.exists(os.path.join(parent, name, mark)) for mark in ("pyvenv.cfg", "conda-meta"))
    return is_environment or name.startswith(".") or name in ("site-packages", "node_modules")


def parse(path: str) -> ast.AST:
    """Python's parser gets the bytes, so a BOM or a coding line means what it means to Python."""
    if not os.path.isfile(path):
        raise Unreadable("it is not a regular file, or is a broken link")
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        raise Unreadable(str(error.strerror)) from error
    if path.lower().endswith(".ipynb"):  # Its JSON would parse as Python that uses nothing.
        raise Unreadable("it is a notebook; export it with `jupyter nbconvert --to script`")
    if b"\0" in source:
        raise Unreadable("it has null bytes; if it is UTF-16, save it as UTF-8")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the project's escape sequences, say
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = f"Python {platform.python_version()} cannot parse it: {getattr(error, 'msg', repr(error))}"
        raise Unreadable(reason, getattr(error, "lineno", None) or None) from error
