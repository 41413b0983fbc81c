"""The table of modules, the manual's page and the real imports agree."""

import importlib

import pytest

from apogee.cli.compatibility import ABSENT, SHIPPED_PACKAGES, SUPPORTED, replacement
from support.machine import ROOT


def names(entries):
    return [name for entry in entries for name in entry.names]


def row(entry):
    link = f" [More]({entry.page}.md)" if entry.page else ""
    return f"| {', '.join(f'`{name}`' for name in entry.names)} | {entry.note}{link} |"


def test_the_page_has_the_table():
    lines = (ROOT / "docs/compatibility.md").read_text(encoding="utf-8").splitlines()
    split = lines.index("## Absent")
    for part, entries in ((lines[:split], SUPPORTED), (lines[split:], ABSENT)):
        assert [line for line in part if line.startswith("| `")] == [row(entry) for entry in entries]


def test_what_is_supported_imports():
    for name in names(SUPPORTED):
        assert importlib.import_module(name).__file__ is not None
        assert replacement(name) is None


@pytest.mark.parametrize("name", names(ABSENT))
def test_what_is_absent_does_not(name):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)
    parent, _, member = name.rpartition(".")
    if parent:
        assert member not in vars(importlib.import_module(parent))


def test_every_package_is_in_the_table():
    compat = ROOT / "compat"
    packages = {".".join(path.parent.relative_to(compat).parts) for path in compat.rglob("__init__.py")}
    assert sorted(name for name in packages if "." not in name) == SHIPPED_PACKAGES
    assert packages - {"apex.amp.lists"} <= set(names(SUPPORTED))
