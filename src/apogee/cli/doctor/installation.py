"""Finds what competes with our files for Apex's names, or has damaged them."""

from __future__ import annotations

import base64
import csv
import email
import hashlib
import re
import sys
import zipfile
from pathlib import Path
from typing import Iterator

from apogee.cli import compatibility
from apogee.cli.doctor import shadowing
from apogee.cli.doctor.finding import BROKEN, NOTE, OK, Finding

_REINSTALL = "install Apogee again, with pip's `--force-reinstall --no-deps`"
_METADATA = re.compile(r"apex(-[^-]*(-py.*)?)?\.(dist-info|egg-info|egg|egg-link)", re.IGNORECASE)


def findings() -> list[Finding]:
    folders = dict.fromkeys(Path(entry).resolve() for entry in sys.path)
    entries = [path for folder in folders for path in _listing(folder)]
    found = [*_distributions(entries), *_binaries(entries), *wrong_modules()]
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


def _distributions(entries: list[Path]) -> Iterator[Finding]:
    for path in (path for path in entries if _METADATA.fullmatch(path.name)):
        metadata = email.message_from_bytes(_metadata(path))
        if str(metadata["Version"]).endswith("+apogee"):
            continue
        if metadata["Summary"] is None:
            what = "A distribution called apex"
        elif "NVIDIA" in str(metadata["Summary"]):
            what = "NVIDIA's Apex"
        else:
            what = f"The unrelated PyPI package apex ({metadata['Summary']})"
        if path.parent == shadowing.home():
            cure = f"run `pip uninstall apex`, and then {_REINSTALL}"
            yield Finding("other apex", BROKEN, f"{what} shares a folder with Apogee: {path}; {cure}")
        else:  # If it hides ours, `_imports` says so.
            cure = "run `pip uninstall apex` in the environment that holds it"
            yield Finding("other apex", NOTE, f"{what} is installed too: {path}; {cure}")


def _metadata(path: Path) -> bytes:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as egg:
            return egg.read("EGG-INFO/PKG-INFO") if "EGG-INFO/PKG-INFO" in egg.namelist() else b""
    places = (path, path / "METADATA", path / "PKG-INFO", path / "EGG-INFO" / "PKG-INFO")
    return next((place.read_bytes() for place in places if place.is_file()), b"")


def _imports() -> Iterator[Finding]:
    for package in compatibility.SHIPPED_PACKAGES:
        origin = shadowing.origin(package)
        if origin is None:
            yield Finding("imports", BROKEN, f"the package {package} is missing; {_REINSTALL}")
        elif not shadowing.is_ours(package):
            cure = "uninstall or delete that, or take its folder off PYTHONPATH and work in another"
            yield Finding("imports", BROKEN, f"`import {package}` runs {origin} in place of Apogee's; {cure}")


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
    for record in home.glob("apogee_torch-*.dist-info/RECORD"):
        rows = csv.reader(record.read_text(encoding="utf-8").splitlines())
        digests = {home / row[0]: row[1] for row in rows if row and row[0].endswith(".py")}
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
