"""Finds what competes with our files for Apex's names, or has damaged them."""

from __future__ import annotations

import base64
import csv
import hashlib
import sys
from pathlib import Path
from typing import Iterator

from apogee.cli import compatibility, distributions
from apogee.cli.doctor import shadowing
from apogee.cli.doctor.finding import BROKEN, NOTE, OK, Finding

_SOURCES = (".py", ".cu", ".cuh")
_REINSTALL = "install Apogee again, with pip's `--force-reinstall --no-deps`"


def findings() -> list[Finding]:
    folders = dict.fromkeys(Path(entry).resolve() for entry in sys.path)
    entries = [path for folder in folders for path in _listing(folder)]
    found = [*_distributions(), *_binaries(entries), *wrong_modules(), *_working_folder()]
    return found or [Finding("installation", OK, f"Apex's names lead to {shadowing.home()}, and nothing competes")]


def wrong_modules() -> list[Finding]:
    """Where one of the names that we ship leads to something else."""
    return [*_imports(), *_files(shadowing.home())]


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:  # Python cannot import from it either.
        return []


def _some(paths: list[Path]) -> str:
    return ", ".join(map(str, paths[:8])) + (f" and {len(paths) - 8} more" if len(paths) > 8 else "")


def _distributions() -> Iterator[Finding]:
    for other in distributions.called("apex", sys.path):
        if distributions.is_our_metadata(other):
            continue
        summary, folder = distributions.field(other, "Summary"), Path(str(other.locate_file("")))
        if not summary:
            what = "A distribution called apex"
        else:
            what = "NVIDIA's Apex" if "NVIDIA" in summary else f"The unrelated PyPI package apex ({summary})"
        if folder == shadowing.home():
            cure = f"run `pip uninstall apex`, and then {_REINSTALL}"
            yield Finding("other apex", BROKEN, f"{what} shares a folder with Apogee: {folder}; {cure}")
        else:  # If it hides ours, `_imports` says so.
            cure = "run `pip uninstall apex` in the environment that holds it"
            yield Finding("other apex", NOTE, f"{what} is installed too, in {folder}; {cure}")


def _imports() -> Iterator[Finding]:
    for package in compatibility.SHIPPED_PACKAGES:
        origin = shadowing.origin(package)
        if origin is None:
            yield Finding("imports", BROKEN, f"the package {package} is missing; {_REINSTALL}")
        elif origin.is_dir():
            yield Finding("imports", BROKEN, f"`import {package}` finds only the bare folder {origin}; {_REINSTALL}")
        elif not shadowing.is_ours(package):
            cure = "uninstall or delete that, or take its folder off PYTHONPATH and work in another"
            yield Finding("imports", BROKEN, f"`import {package}` runs {origin} in place of Apogee's; {cure}")


def _working_folder() -> Iterator[Finding]:
    """The `apogee` command does not look there, but a user's scripts do."""
    package = Path("apex", "__init__.py").resolve()
    if package.is_file() and shadowing.is_ours("apex") and package.parents[1] != shadowing.home():
        yield Finding("imports", NOTE, f"scripts in this folder run {package} in place of Apogee's; work in another")


def _binaries(entries: list[Path]) -> Iterator[Finding]:
    binaries = {path: path.name.partition(".")[0] for path in entries if path.suffix in (".so", ".pyd")}
    apex = {path: name for path, name in binaries.items() if name in compatibility.TOP_LEVEL_NAMES}
    loaded = [path for path, name in apex.items() if _is_same(shadowing.origin(name), path)]
    idle = [path for path in apex if path not in loaded]
    if loaded:
        risk = "Python would load these, and one built for another torch crashes or miscomputes"
        yield Finding("old binaries", BROKEN, f"{risk}: {_some(loaded)}; delete them, unless your project built them")
    if idle:
        yield Finding("old binaries", NOTE, f"these are never loaded: {_some(idle)}; you can delete them")


def _is_same(origin: Path | None, path: Path) -> bool:
    return origin is not None and origin.resolve() == path.resolve()


def _files(home: Path) -> Iterator[Finding]:
    """Compare the installed packages with pip's record of them. A checkout has no such record."""
    for ours in distributions.called("apogee_torch", [str(home)]):
        rows = csv.reader((ours.read_text("RECORD") or "").splitlines())  # `files` leaves out those that are gone
        digests = {home / row[0]: row[1] for row in rows if row and row[0].endswith(_SOURCES)}
        damaged = [path for path, digest in digests.items() if not _is_intact(path, digest)]
        if damaged:
            yield Finding("files", BROKEN, f"these were changed or removed: {_some(damaged)}; {_REINSTALL}")
        folders = {parent for path in digests for parent in path.parents if home in parent.parents}
        strangers = [
            path
            for folder in sorted(folders)
            for path in _listing(folder)
            if path not in digests and path not in folders and _is_module(path)
        ]
        if strangers:
            yield Finding(
                "files", BROKEN, f"another Apex left these among our modules: {_some(strangers)}; delete them"
            )


def _is_intact(path: Path, recorded: str) -> bool:
    if not (path.is_file() and recorded):
        return path.is_file()
    algorithm, _, digest = recorded.partition("=")
    actual = hashlib.new(algorithm, path.read_bytes())
    return digest in (base64.urlsafe_b64encode(actual.digest()).decode().rstrip("="), actual.hexdigest())


def _is_module(path: Path) -> bool:
    # Even an empty folder imports, and so passes for a feature.
    return path.name.isidentifier() and path.name != "__pycache__" if path.is_dir() else path.suffix in (".py", ".so")
