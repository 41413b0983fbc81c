"""Reads and parses the files that name Apex, within limits."""

from __future__ import annotations

import ast
import io
import os
import platform
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from apogee.cli.compatibility import TOP_LEVEL_NAMES

MOST_CODE_BYTES = 2**20  # its syntax tree takes up to 500 times as much
MOST_NOTEBOOK_BYTES = 100 * 2**20  # with its outputs
_STACK_BYTES = 2**27  # for the deepest tree that fits the first limit
_CHUNK_BYTES, _LONGEST_WORD = 2**20, 64
_WORDS = frozenset(name.lower().encode() for name in TOP_LEVEL_NAMES)
_TO_WORDS = bytes(byte if bytes([byte]).isalnum() or byte == ord("_") else ord(" ") for byte in range(256)).lower()


class Unreadable(Exception):
    def __init__(self, reason: str, line: int | None = None, cell: int | None = None) -> None:
        super().__init__(reason)
        self.line, self.cell = line, cell


def read_if_relevant(path: str, limit: int) -> bytes | None:
    """The file's bytes, or None if it never names Apex."""
    if not os.path.isfile(path):
        raise Unreadable("it is not a regular file, or is a broken link")
    try:
        with open(path, "rb") as file:
            if not _names_apex(file):
                return None
            require_within(limit, os.fstat(file.fileno()).st_size, "it")
            file.seek(0)
            return file.read()
    except OSError as error:
        raise Unreadable(str(error.strerror)) from error


def names_apex(text: str) -> bool:
    return _names_apex(io.BytesIO(text.encode(errors="replace")))


def _names_apex(file: BinaryIO) -> bool:
    carried = b""
    for chunk in iter(lambda: file.read(_CHUNK_BYTES), b""):
        # A tab in a notebook is an escape. Null bytes go, so that UTF-16 is refused later and not overlooked here.
        text = (carried + chunk).replace(b"\\t", b" ").translate(_TO_WORDS, b"\0")
        whole, _, carried = text.rpartition(b" ")
        if not _WORDS.isdisjoint(whole.split()):
            return True
        carried = carried[:_LONGEST_WORD]
    return carried in _WORDS


def require_within(limit: int, size: int, subject: str) -> None:
    if size > limit:
        raise Unreadable(f"it names Apex, and {subject} has {size:,} bytes, over the limit of {limit >> 20} MiB")


def parse(source: bytes | str) -> ast.AST:
    """Python's parser gets a file's bytes, so a BOM or a coding line means what it means to Python."""
    # Before 3.11, the parser crashes the process when a long expression overflows the stack.
    usual = threading.stack_size(_STACK_BYTES)
    try:
        with warnings.catch_warnings(), ThreadPoolExecutor(1) as roomy:
            warnings.simplefilter("ignore")  # about the project's escape sequences, say
            return roomy.submit(ast.parse, source).result()
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = getattr(error, "msg", None) or str(error) or "it is nested too deeply"
        reason = f"Python {platform.python_version()} cannot parse it: {cause}"
        hint = "; if it is UTF-16, save it as UTF-8" if "null bytes" in cause else ""
        raise Unreadable(reason + hint, getattr(error, "lineno", None) or None) from error
    finally:
        threading.stack_size(usual)
