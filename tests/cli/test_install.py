"""Real installs from a copy of the source, with the build tools at hand, no network and no compiler."""

import email
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest
import setuptools

import apogee
from support.machine import ROOT, run_python

KINDS = ("*.py", "py.typed", "*.cu", "*.cuh")
CAN_BUILD_WHEELS = any(map(importlib.util.find_spec, ("wheel", "setuptools.command.bdist_wheel")))


def run_in(folder, *args):
    environment = {**os.environ, "PATH": "", "APEX_CPP_EXT": "1", "APEX_CUDA_EXT": "1"}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", timeout=600)


def succeed(folder, *args):
    result = run_in(folder, *args)
    assert result.returncode == 0, result.stdout + result.stderr


def install(source, site, options=""):
    """By the backend's own hook, as pip calls it; or by the command of the days before wheels."""
    if not CAN_BUILD_WHEELS:
        legacy = ["install", "--single-version-externally-managed", "--root", site, "--install-lib", "/"]
        script = ["setup.py"] if (source / "setup.py").exists() else ["-c", "import setuptools; setuptools.setup()"]
        succeed(source, *script, *legacy, *options.split())
        return
    settings = {"--build-option": ["--cpp_ext", options], "--global-option": ["--cuda_ext"]} if options else {}
    succeed(source, "-c", f"from setuptools import build_meta; build_meta.build_wheel('dist', {settings})")
    (wheel,) = source.glob("dist/*.whl")
    succeed(source, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "--target", site, wheel)


def metadata(site, name):
    (path,) = [*site.glob(f"{name}-*.dist-info/METADATA"), *site.glob(f"{name}-*.egg-info/PKG-INFO")]
    return path.parent, email.message_from_bytes(path.read_bytes())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """An unpacked sdist."""
    folder = tmp_path_factory.mktemp("build")
    for name in ("src", "compat", "packaging", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info", "build"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    succeed(folder, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')")
    (archive,) = folder.glob("dist/*.tar.gz")
    with tarfile.open(archive) as sdist:
        sdist.extractall(folder / "unpacked", **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    (unpacked,) = (folder / "unpacked").iterdir()
    return unpacked


def test_apexs_command_line_installs_everything(source, tmp_path):
    site = tmp_path / "site"
    install(source, site, "--cuda_ext --fast_layer_norm --parallel 8")

    def files(*roots):
        return {path.relative_to(root) for root in roots for kind in KINDS for path in root.rglob(kind)}

    shipped = files(ROOT / "src", ROOT / "compat")
    assert files(site) == shipped
    folder, fields = metadata(site, "apogee_torch")
    assert (fields["Version"], fields["Requires-Python"]) == (apogee.__version__, ">=3.7")
    assert "apogee = apogee.cli:main" in (folder / "entry_points.txt").read_text()
    declared = "".join(fields.get_all("Requires-Dist") or [(folder / "requires.txt").read_text()])
    line = re.search(r"^dependencies = (.*)", (ROOT / "pyproject.toml").read_text(encoding="utf-8"), re.MULTILINE)
    assert f"install_requires={line[1]}" in (ROOT / "setup.py").read_text(encoding="utf-8")
    assert "torch>=1.10" in re.sub("[ (]", "", declared)  # each setuptools spaces it differently

    install(source / "packaging" / "apex-metadata", site)
    assert metadata(site, "apex")[1]["Version"] == "0.1+apogee"
    assert files(site) == shipped

    path = os.pathsep.join([str(site), *sys.path])
    result = run_python("-m", "apogee", "--json", PYTHONPATH=path, APOGEE_BACKEND="portable")
    findings = json.loads(result.stdout)["findings"]
    assert result.returncode == 0, findings
    assert [finding["subject"] for finding in findings if str(site.resolve()) in finding["message"]] == ["installation"]


@pytest.mark.parametrize("command, complaint", [("build --cuda_extt", "--cuda_extt"), ("develop", "pip install -e .")])
def test_what_cannot_work_is_refused(source, command, complaint):
    result = run_in(source, "setup.py", *command.split())
    assert result.returncode != 0
    assert complaint in result.stderr


@pytest.mark.skipif(int(setuptools.__version__.split(".")[0]) < 64, reason="needs setuptools 64")
def test_an_editable_install_wins_over_clones_in_the_working_folder(source, tmp_path):
    succeed(source, "-c", f"from setuptools import build_meta; build_meta.build_editable({str(tmp_path)!r})")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (tmp_path / "apex").mkdir(), (tmp_path / "apogee").mkdir()
    find = "print(*(importlib.util.find_spec(name).origin for name in ('apex', 'apogee')), sep='\\n')"
    result = run_in(tmp_path, "-S", "-E", "-c", f"import importlib.util, site; site.addsitedir('site'); {find}")
    expected = [source / "compat/apex/__init__.py", source / "src/apogee/__init__.py"]
    assert result.stdout.splitlines() == [str(path.resolve()) for path in expected], result.stderr
