"""Finds the files of a project, and tells them from the environments and copies of Apex that lie among them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterator

from apogee.cli import compatibility
from apogee.cli.check import requirements

_ENDINGS = (".py", ".pyw", ".ipynb")
_LITTER = ("._", ".#")  # what macOS adds to an archive, and Emacs' locks
_PACKAGE_STORES = ("site-packages", "dist-packages", "node_modules")
_SUBPACKAGES = {name.split(".")[1] for name in compatibility.NAMES if name.startswith("apex.")}


class Search:
    """Each file comes once, however many paths lead to it."""

    def __init__(self) -> None:
        self.unread: list[tuple[str, str]] = []  # folders, with the cause
        self.copies: list[str] = []
        self._files: set[str] = set()

    def files(self, path: str) -> Iterator[str]:
        is_empty, complaints = True, len(self.unread)
        for file in self._walk(path) if os.path.isdir(path) else [path]:
            is_empty, real = False, os.path.realpath(file)
            if real not in self._files:
                self._files.add(real)
                yield str(Path(file))  # which drops "./" but keeps "..", whose meaning a link changes
        if is_empty and len(self.unread) == complaints:
            self.unread.append((path, "it holds no Python file, outside of the folders that are skipped"))

    def _walk(self, root: str) -> Iterator[str]:
        stack, seen = [root], {os.path.realpath(root)}
        while stack:  # os.walk recurses, and would run in circles through links
            folder = stack.pop()
            try:
                names = sorted(os.listdir(folder))
            except OSError as error:
                self.unread.append((folder, str(error.strerror)))
                continue
            subfolders: list[str] = []
            for path in (os.path.join(folder, name) for name in names):
                if not os.path.isdir(path):
                    yield from [path] if _is_wanted(path) else []
                    continue
                real = os.path.realpath(path)
                if real in seen or Path(real) in Path(os.path.realpath(folder)).parents or _is_foreign(Path(path)):
                    continue
                seen.add(real)
                (self.copies if _is_apex(Path(path)) or _is_clone(Path(path)) else subfolders).append(path)
            stack += reversed(subfolders)


def _is_wanted(path: str) -> bool:
    name = os.path.basename(path).lower()
    if name.startswith(_LITTER):
        return False
    return name.endswith(_ENDINGS) or requirements.is_list_of_them(path) or ("." not in name and _is_script(path))


def _is_script(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # Python could not run it either.
        return False
    with open(path, "rb") as file:
        first = file.readline(256)
    return first.startswith(b"#!") and any(word in first for word in (b"python", b"uv run"))


def _is_foreign(folder: Path) -> bool:
    # Only a venv's own parts, since `python -m venv .` makes one of the project itself.
    is_of_venv = folder.name in ("bin", "Scripts") and os.path.exists(folder.parent / "pyvenv.cfg")
    is_conda = os.path.exists(folder / "conda-meta")
    return is_of_venv or is_conda or folder.name.startswith(".") or folder.name in _PACKAGE_STORES


def _is_apex(folder: Path) -> bool:
    return (
        folder.name == "apex"
        and os.path.isfile(folder / "__init__.py")
        and any(os.path.isdir(folder / name) for name in _SUBPACKAGES)
    )


def _is_clone(folder: Path) -> bool:
    """Apex's repository, with its tests and examples. A project of another name may just have taken the package."""
    return "apex" in folder.name.lower() and os.path.isfile(folder / "setup.py") and _is_apex(folder / "apex")


def has_own_module(file: str, name: str) -> bool:
    """Whether the project has a module that merely shares a top-level name with Apex, where `file` would find it."""
    folders = Path(os.path.realpath(file)).parents
    root = next((folder for folder in folders if not os.path.isfile(folder / "__init__.py")), folders[0])
    is_package = os.path.isfile(root / name / "__init__.py") and not _is_apex(root / name)
    return is_package or os.path.isfile(root / f"{name}.py")
