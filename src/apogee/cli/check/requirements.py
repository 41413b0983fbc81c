"""Finds the distribution `apex` in lists of requirements."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Iterator

from apogee.cli.check.sources import Unreadable

_LIST = re.compile(r".*requirements.*\.(txt|in)|(environment|conda).*\.ya?ml", re.IGNORECASE)
_BY_NAME = re.compile(r"(?i)(?:- +)?apex *(?:\[[\w, ]*\] *)?([=<>~!@][^;#\\]*|(?=[;#\\]|$))")
_NVIDIAS = re.compile(r"(?i)(?:- +)?(?:-e +)?(?:\S*github\.com[/:]nvidia/|nvidia-)apex(?![\w-])")


def is_list_of_them(path: str) -> bool:
    file = Path(path)
    return bool(_LIST.fullmatch(file.name)) or (file.parent.name == "requirements" and file.suffix in (".txt", ".in"))


def demand(requirement: str) -> str | None:
    """The version or URL of Apex that a requirement asks for: "" for any, and None if it asks for something else."""
    by_name, nvidias = _BY_NAME.match(requirement.strip()), _NVIDIAS.match(requirement.strip())
    return by_name[1].replace(" ", "") if by_name else nvidias[0] if nvidias else None


def in_list(content: bytes) -> Iterator[tuple[int, str]]:
    """The lines that ask for Apex, by number, with what they demand."""
    try:
        lines = content.decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise Unreadable(f"{error}; save it as UTF-8") from error
    for number, asked in enumerate(map(demand, lines), 1):
        if asked is not None:
            yield number, asked
