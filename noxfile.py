"""Every environment that Apogee is tested in. docs/testing.md says how to run them."""

import os
import shutil
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"  # its environments share one copy of each torch
nox.options.error_on_missing_interpreters = True
nox.options.sessions = ["lint", "docs", "torch-1.10", "torch-newest"]
nox.options.download_python = "never"

# pyenv's shims hide the versions that are not selected.
PYENV = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], *map(str, sorted(PYENV.glob("versions/3.*/bin")))])

NEWEST_PYTHON = "3.13"
NUMPY_1 = "numpy<2"  # torch before 2.3 cannot exchange arrays with NumPy 2
ONNX = ["onnxruntime", "onnxscript"]  # the export tests skip without them
NEWEST_TORCH = ["--upgrade-package=torch", "torch"]
# Beside torch 1.10's own NVRTC 10.2: two later ones, and a ptxas for the oldest's output
NVRTCS = ["nvidia-cuda-nvrtc-cu11==11.7.99", "nvidia-cuda-nvrtc==13.*", "nvidia-cuda-nvcc-cu12==12.*"]

# name: (Python, requirements)
STACKS = {
    "1.10": ("3.7", ["torch==1.10.1", *NVRTCS]),
    "1.11": ("3.10", ["torch==1.11.0", NUMPY_1]),
    "1.12": ("3.8", ["torch==1.12.1"]),
    "1.13": ("3.10", ["torch==1.13.1", NUMPY_1]),
    "2.0": ("3.10", ["torch==2.0.1", NUMPY_1]),
    "2.4": ("3.11", ["torch==2.4.1"]),
    "2.6": ("3.11", ["torch==2.6.0"]),
    "2.8": ("3.11", ["torch==2.8.0"]),
    "2.10": ("3.12", ["torch==2.10.0", *ONNX]),
    "newest": (NEWEST_PYTHON, [*NEWEST_TORCH, *ONNX]),
}

KNOWN_TORCH = "torch==2.13.0"
TRANSFORMERS = ["transformers==4.57.6", KNOWN_TORCH]
ACCELERATE = "accelerate==1.10.1"
APEX_METADATA = "./packaging/apex-metadata"
# The tests of each are in clients/test_<name>.py.
CLIENTS = {
    "patch": ("3.11", ["transformers>=5", "peft", "accelerate", "trl", KNOWN_TORCH]),
    "t5": ("3.11", TRANSFORMERS),
    "t5_pretrained": ("3.11", TRANSFORMERS),
    "trainer": ("3.11", [*TRANSFORMERS, ACCELERATE, APEX_METADATA]),
    "trainer_import": ("3.11", ["transformers==4.46.3", KNOWN_TORCH, ACCELERATE, APEX_METADATA]),
    "mmengine": ("3.11", ["mmengine==0.10.7", KNOWN_TORCH]),
    "timm": ("3.12", ["timm==1.0.32", "torch==2.10.0"]),  # torchvision does not import beside a CPU build
    "megatron": ("3.11", ["megatron-core==0.16.1", KNOWN_TORCH]),
    "monai": ("3.11", ["monai==1.6.2", KNOWN_TORCH]),
    "lightning": ("3.11", ["pytorch-lightning==1.8.6", "setuptools==79.*", KNOWN_TORCH]),
    "ignite": ("3.11", ["pytorch-ignite==0.5.5", KNOWN_TORCH]),
    "deepspeed": ("3.11", ["deepspeed==0.16.9", "setuptools==79.*", KNOWN_TORCH]),
    "bert": ("3.11", ["pytorch-pretrained-bert==0.6.2", KNOWN_TORCH]),
    "fairseq": ("3.8", ["fairseq==0.12.2", "torch==1.10.2", "torchaudio==0.10.2", "numpy<1.24"]),
}


def sessions(prefix, table):
    """Make a session named `<prefix>-<name>` of each row, all tagged with the prefix."""

    def register(function):
        for name, (python, requirements) in table.items():

            def run(session, name=name, requirements=requirements):
                function(session, name, requirements)

            run.__doc__ = function.__doc__
            nox.session(run, name=f"{prefix}-{name}", python=python, tags=[prefix], venv_params=["--seed"])

    return register


wheels = []  # one build serves all the sessions of a run


def install(session, *requirements, extras=""):
    """Install Apogee as a user gets it: a wheel, built from the sdist. With `nox -R` nothing is built or installed."""
    # uv installs no bytecode. Unless Python may write it, each process that a test starts compiles torch anew.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    if not wheels:
        folder = Path(session.create_tmp()) / "dist"
        shutil.rmtree(folder, ignore_errors=True)
        session.run_install("uv", "build", "--quiet", "--out-dir", folder, external=True)
        wheels.extend(folder.glob("*.whl"))
    session.install("--reinstall-package=apogee-torch", *(f"{wheel}{extras}" for wheel in wheels), *requirements)


@sessions("torch", STACKS)
def stack(session, name, requirements):
    """Run the main job and the tests on one Python and torch."""
    install(session, *requirements, extras="[test]")
    session.env["REQUIRE_NVRTCS"] = "1" if NVRTCS[0] in requirements else ""
    session.run("python", "examples/train_gpt.py")
    session.run("pytest", "-q", *(session.posargs or ["-n", "auto"]))


@sessions("client", CLIENTS)
def client(session, name, requirements):
    """Run another project's code on Apogee."""
    session.env.update(DS_BUILD_OPS="0", DS_ACCELERATOR="cpu")  # DeepSpeed's build reads them too
    if name == "fairseq":  # its omegaconf has metadata that uv and later pips refuse
        session.install("pip<24.1")
        session.run_install("python", "-m", "pip", "install", "-q", *requirements)
        requirements = []
    install(session, "pytest", *requirements)
    session.run("pytest", "-q", f"clients/test_{name}.py", *session.posargs)


@nox.session(python="3.11", tags=["lint"])
def lint(session):
    """Check style, types and the direction of imports."""
    session.install("-e", ".[test,lint]", KNOWN_TORCH)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")


@nox.session(python="3.11", tags=["lint"])
def docs(session):
    """Build the manual in build/docs. A warning is an error."""
    session.install("-e", ".[docs]", KNOWN_TORCH)
    session.run("sphinx-build", "--quiet", "--fail-on-warning", "--fresh-env", "docs", "build/docs")
