"""Prints text that came from elsewhere: paths, source and package metadata."""

from __future__ import annotations

from typing import Iterable, TextIO


def show(lines: Iterable[str], file: TextIO | None = None) -> None:
    """Each line stays one line, and a character that a terminal would obey is written as its escape."""
    for line in lines:
        print("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line), file=file)
