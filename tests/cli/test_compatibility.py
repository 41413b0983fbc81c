"""The table of modules, the manual's page and the real imports agree."""

import importlib

import pytest
import torch

import apex
from apogee.cli.compatibility import ABSENT, SHIPPED_PACKAGES, SUPPORTED, replacement, with_tables
from support.machine import ROOT, run_python


def names(entries):
    return [name for entry in entries for name in entry.names]


def test_the_page_has_the_table():
    page = (ROOT / "docs/compatibility.md").read_text(encoding="utf-8")
    assert with_tables(page) == page, "run `python -m apogee.cli.compatibility docs/compatibility.md`"


def test_the_command_mends_a_stale_page(tmp_path):
    page = (ROOT / "docs/compatibility.md").read_text(encoding="utf-8")
    stale = tmp_path / "page.md"
    stale.write_text(page.replace("| `apex.amp` |", "| `old` |").replace("| `apex.pyprof` |", "| `older` |"))
    assert stale.read_text() != page
    assert run_python("-m", "apogee.cli.compatibility", stale).returncode == 0
    assert stale.read_text() == page


def test_no_module_has_two_entries():
    listed = names(SUPPORTED + ABSENT)
    assert sorted(listed) == sorted(set(listed))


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
    assert {name for name in packages if name.rpartition(".")[0] in ("apex", "apex.contrib")} <= set(names(SUPPORTED))


@pytest.mark.parametrize("version, enough", [(None, False), (8399, False), (8400, True)])
def test_the_check_of_cudnns_version(monkeypatch, recwarn, version, enough):
    monkeypatch.setattr(torch.backends.cudnn.m, "is_available", lambda: version is not None)
    monkeypatch.setattr(torch.backends.cudnn.m, "version", lambda: version)
    assert apex.check_cudnn_version_and_warn("--fast", 8400) is enough
    assert ["`--fast` needs cuDNN 8400" in str(warning.message) for warning in recwarn] == [True] * (not enough)
