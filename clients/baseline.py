"""Run a function twice: here, and in a process that cannot import any of Apex's names."""

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]


def without_apogee(function, *args):
    """The function's module must import no name of Apex at its top."""
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "exchange"
        exchange.write_bytes(pickle.dumps((function.__module__, function.__name__, args)))
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, __file__, exchange], env=environment, check=True, timeout=900)
        return pickle.loads(exchange.read_bytes())


def with_and_without_apogee(function, *args):
    return _seeded(function, args), without_apogee(function, *args)


def assert_close(got, want, tolerance=1e-5):
    """Through any nesting of containers, with equal keys, shapes and dtypes."""
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)


def gradients(model):
    return {name: param.grad for name, param in model.named_parameters() if param.grad is not None}


def _seeded(function, args):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return function(*args)


def _serve(exchange):
    for package in (ROOT / "compat").glob("*/__init__.py"):
        sys.modules[package.parent.name] = None  # importing it now raises ModuleNotFoundError
    module, name, args = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps(_seeded(getattr(importlib.import_module(module), name), args)))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
