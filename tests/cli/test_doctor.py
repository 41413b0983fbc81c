"""Each fault is set up on disk or in the environment, and doctor must name it with its cure."""

import base64
import hashlib
import importlib.machinery
import importlib.util
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from apogee.cli import main
from apogee.cli.doctor import cases, installation, machine, self_test
from support.checking import write
from support.machine import ROOT, run_python

BINARY = importlib.machinery.EXTENSION_SUFFIXES[0]
NVIDIA = "Name: apex\nVersion: 0.1\nSummary: PyTorch Extensions written by NVIDIA\n"
UNRELATED = "Name: apex\nVersion: 0.9.10.dev0\nSummary: Pyramid starter project\n"


def path_from(folder):
    return os.pathsep.join([str(folder), *sys.path])


def messages(report, status):
    return "\n".join(finding["message"] for finding in report["findings"] if finding["status"] == status)


def doctor(capsys):
    status = main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert status == (0 if report["ok"] else 1)
    return report


def doctor_apart(**variables):
    result = run_python("-m", "apogee", "doctor", "--json", APOGEE_BACKEND="portable", **variables)
    return result.returncode, json.loads(result.stdout)


def test_a_healthy_machine(capsys):
    assert main([]) == 0
    text = capsys.readouterr().out
    assert f"torch {torch.__version__}" in text
    assert ", ".join(cases.CASES) in text
    assert "APOGEE_BACKEND" not in os.environ


def test_the_self_test_passes_on_each_backend(device):
    assert [finding.status for finding in self_test.findings(device, os.environ["APOGEE_BACKEND"])] == ["ok"]


@pytest.mark.parametrize(
    "ours, complaint",
    [
        (lambda x: x * 1.0001, "differs from its reference by 1.0e-04"),
        (lambda x: 2 * x - x.detach(), "differs from its reference by 1.0e+00"),
        (lambda x: x * float("nan"), "differs from its reference by nan"),
        (lambda x: x.detach(), "other shapes"),
        (lambda x: x.missing, "raised AttributeError"),
    ],
    ids=["value", "gradient", "nan", "no gradient", "error"],
)
def test_the_self_test_sees_a_wrong_op(monkeypatch, capsys, ours, complaint):
    same = cases.Case(lambda make: [make.leaf(9)], torch.clone, torch.clone)
    monkeypatch.setattr(self_test, "CASES", {"wrong": same._replace(ours=ours), "right": same})
    report = doctor(capsys)
    assert not report["ok"]
    assert complaint in messages(report, "broken")
    assert "match their references: right" in messages(report, "ok")


@pytest.fixture
def site(tmp_path):
    """Apogee's files and their record, as pip leaves them."""
    rows = []
    for root in (ROOT / "src", ROOT / "compat"):
        for path in root.rglob("*.py"):
            name = path.relative_to(root).as_posix()
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            digest = hashlib.sha256(Path(shutil.copy(path, tmp_path / name)).read_bytes()).digest()
            rows.append(f"{name},sha256={base64.urlsafe_b64encode(digest).decode().rstrip('=')},")
    write(tmp_path, {"apogee_torch-0.1.0.dist-info/RECORD": "\n".join(rows)})
    return tmp_path.resolve()


def test_nvidias_apex_installed_in_the_same_folder(site):
    theirs = {"apex/__init__.py": "raise SystemExit(9)", "apex/pyprof/__init__.py": "", "apex/amp/stray.py": ""}
    binaries = {f"amp_C{BINARY}": "", f"nccl_p2p_cuda{BINARY}": ""}
    write(site, {"apex-0.1.dist-info/METADATA": NVIDIA, **theirs, **binaries})
    (site / "apex/mlp/mlp.py").unlink()  # as `pip uninstall apex` would
    status, report = doctor_apart(PYTHONPATH=path_from(site))
    other, loaded, damaged, strangers = messages(report, "broken").splitlines()
    assert status == 1
    assert other.startswith("NVIDIA's Apex") and "pip uninstall apex" in other
    assert "nccl_p2p_cuda" in loaded and "amp_C" not in loaded
    assert f"never loaded: {site / 'amp_C'}{BINARY};" in messages(report, "note")
    assert {f"{site}/apex/__init__.py", f"{site}/apex/mlp/mlp.py"} == set(
        damaged.split(": ")[1].split(";")[0].split(", ")
    )
    assert f": {site}/apex/pyprof, {site}/apex/amp/stray.py; delete" in strangers


def test_others_earlier_on_the_path(tmp_path):
    program = "raise SystemExit(9)"
    write(tmp_path, {"apex/__init__.py": program, "apex-0.9.10.dev0.dist-info/METADATA": UNRELATED, "amp_C.so": ""})
    status, report = doctor_apart(PYTHONPATH=path_from(tmp_path))
    assert status == 1
    assert f"`import apex` runs {tmp_path / 'apex/__init__.py'}" in messages(report, "broken")
    assert f"`import amp_C` runs {tmp_path / 'amp_C.so'}" in messages(report, "broken")
    assert "unrelated PyPI package apex (Pyramid starter project)" in messages(report, "note")

    result = run_python("-m", "apogee", "check", tmp_path, PYTHONPATH=path_from(tmp_path))
    assert (result.returncode, result.stdout) == (2, "")
    assert "in place of Apogee's" in result.stderr


@pytest.mark.parametrize(
    "name, text, expected",
    [
        ("apex-0.1-py3.8.egg-info/PKG-INFO", NVIDIA, "NVIDIA's Apex"),
        ("apex-0.1-py3.8-linux-x86_64.egg/EGG-INFO/PKG-INFO", NVIDIA, "NVIDIA's Apex"),
        ("apex-0.1-py3.7.egg", NVIDIA, "NVIDIA's Apex"),
        ("apex.egg-info/PKG-INFO", "Name: apex\n", "A distribution called apex"),
        ("apex-0.1.dist-info/RECORD", "", "A distribution called apex"),
        ("apex-0.1+apogee.dist-info/METADATA", "Name: apex\nVersion: 0.1+apogee\n", None),
        ("apex_tools-1.0.dist-info/METADATA", NVIDIA, None),
    ],
)
def test_each_way_of_installing_an_apex(monkeypatch, tmp_path, name, text, expected):
    before = installation.findings()
    if name.endswith(".egg"):
        with zipfile.ZipFile(tmp_path / name, "w") as egg:
            egg.writestr("EGG-INFO/PKG-INFO", text)
    else:
        write(tmp_path, {name: text})
    eggs = map(str, tmp_path.glob("*.egg"))  # easy-install.pth lists each
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path), f"{tmp_path}/.", *eggs])
    new = [
        finding.message.partition(" is installed")[0] for finding in installation.findings() if finding not in before
    ]
    assert new == ([expected] if expected else [])


def test_another_packages_words_are_printed_as_text(monkeypatch, tmp_path, capsys):
    write(tmp_path, {"apex-1.dist-info/METADATA": "Name: apex\nVersion: 1\nSummary: \x1b[2Jgone\n"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(self_test, "findings", lambda *_: [])
    main(["doctor"])
    assert r"package apex (\x1b[2Jgone)" in capsys.readouterr().out


def test_a_copy_in_the_working_folder_is_noted(monkeypatch, tmp_path):
    write(tmp_path, {"apex/__init__.py": ""})
    monkeypatch.chdir(tmp_path)
    assert [each.status for each in installation.findings() if "scripts in this folder" in each.message] == ["note"]


def test_a_bare_folder_in_place_of_a_package(monkeypatch, tmp_path):
    (tmp_path / "apex").mkdir()
    namespace = importlib.machinery.PathFinder.find_spec("apex", [str(tmp_path)])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: namespace)
    monkeypatch.setattr(namespace, "submodule_search_locations", [str(tmp_path / "apex")])
    assert f"finds only the bare folder {tmp_path / 'apex'}" in installation.wrong_modules()[0].message


def test_a_cache_that_cannot_be_written_is_a_note(monkeypatch):
    monkeypatch.setenv("APOGEE_CACHE_DIR", f"{__file__}/cache")
    (finding,) = machine.toolchain_findings([torch.device("cpu")])
    assert finding.status == "note" and "set APOGEE_CACHE_DIR" in finding.message


@pytest.mark.parametrize("value, complaint", [("cuda", "must be one of"), ("kernels", "forbids the portable path")])
def test_a_backend_that_cannot_be_had(monkeypatch, capsys, value, complaint):
    monkeypatch.setenv("APOGEE_BACKEND", value)
    monkeypatch.setattr(machine, "devices", lambda: [torch.device("cpu")])
    assert complaint in messages(doctor(capsys), "broken")


def test_a_gpu_gets_its_kernels(gpu, monkeypatch, capsys):
    monkeypatch.delenv("APOGEE_BACKEND")
    report = doctor(capsys)
    assert (messages(report, "broken"), report["backends"]["cuda:0"]) == ("", "kernels")


TRAIN_THEN_DOCTOR = """
import json, sys, warnings, torch
from apex.contrib.clip_grad import clip_grad_norm_
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam
from apogee.cli import main

def train(norm, build):
    torch.manual_seed(0)
    model = torch.nn.Sequential(norm, torch.nn.Linear(1024, 1)).to(sys.argv[1])
    optimizer, x = build(model.parameters(), lr=1e-4, weight_decay=0.0), torch.randn(4096, 1024).to(sys.argv[1])
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.item()

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    ours = list(train(FusedLayerNorm(1024), FusedAdam))
warned = [str(warning.message) for warning in caught if "apogee" in (warning.filename + str(warning.message)).lower()]
print(json.dumps([ours, list(train(torch.nn.LayerNorm(1024), torch.optim.AdamW)), warned]))
sys.exit(main(["doctor", "--json"]))
"""


def test_without_nvrtc_training_goes_on_with_one_warning(gpu, tmp_path):
    cure = "set APOGEE_NVRTC"
    result = run_python("-c", TRAIN_THEN_DOCTOR, gpu, APOGEE_NVRTC=str(tmp_path / "libnvrtc.so"))
    training, _, rest = result.stdout.partition("\n")
    assert rest, result.stderr
    (ours, torchs, warned), report = json.loads(training), json.loads(rest)
    assert ours == pytest.approx(torchs, rel=1e-3)  # the products may use TF32
    assert ours[-1] < ours[0]
    assert [cure in message for message in warned] == [True]
    assert (result.returncode, report["backends"]["cuda:0"]) == (1, "portable")
    assert cure in messages(report, "broken")
    assert ", ".join(cases.CASES) in messages(report, "ok")
