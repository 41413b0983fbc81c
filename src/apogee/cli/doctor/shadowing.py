"""Whether Apex's import names lead to our files."""

from __future__ import annotations

import importlib.util
from pathlib import Path

import apogee


def home() -> Path:
    """The folder that holds our `apex`: the library's own when installed, and compat/ in a checkout."""
    parent = Path(apogee.__file__).resolve().parents[1]
    compat = parent.parent / "compat"
    return compat if parent.name == "src" and (compat / "apex").is_dir() else parent


def origin(package: str) -> Path | None:
    """The file that importing a top-level name would run, or the folder that would pass for it. Nothing is run."""
    spec = importlib.util.find_spec(package)
    if spec is None:
        return None
    places = [spec.origin] if spec.has_location and spec.origin else spec.submodule_search_locations or []
    return next(map(Path, places), None)


def is_ours(package: str) -> bool:
    found = origin(package)
    return found is not None and found.resolve() == (home() / package / "__init__.py").resolve()
