"""The `device` fixture runs a test once on every backend that this machine has."""

import os

import hypothesis
import pytest
import torch

from support.machine import HAS_GPU, HAS_KERNELS

if HAS_KERNELS and not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    from support.interpreter import keep_masks_boolean, patch_the_language_once_a_launch, round_bfloat16_to_nearest

    keep_masks_boolean()
    patch_the_language_once_a_launch()
    round_bfloat16_to_nearest()

torch.set_num_threads(1)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

# name: (device, APOGEE_BACKEND)
TARGETS = {"portable": ("cpu", "portable")}
if HAS_GPU:
    TARGETS["gpu_portable"] = ("cuda", "portable")
else:
    TARGETS["portable_unread"] = ("cpu", "portable")  # as on a GPU, flags and scalars are never read by the host
if HAS_KERNELS:
    TARGETS["gpu" if HAS_GPU else "interpreter"] = ("cuda" if HAS_GPU else "cpu", "triton")


def pytest_configure(config):
    # The slow tests lie together, and xdist's default would leave them all to one worker.
    if config.getoption("dist", None) == "load":
        config.option.dist = "worksteal"


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    monkeypatch.delenv("APOGEE_BACKEND", raising=False)
    torch.manual_seed(0)


@pytest.fixture(params=list(TARGETS))
def device(request, fresh_start, monkeypatch):
    name, backend = TARGETS[request.param]
    monkeypatch.setenv("APOGEE_BACKEND", backend)
    if request.param == "portable_unread":
        for module in ("apogee.portable.rows", "apogee.ops.dispatch"):
            monkeypatch.setattr(module + ".is_on_host", lambda tensor: False)
    return torch.device(name, 0) if name == "cuda" else torch.device(name)


@pytest.fixture
def gpu(fresh_start, monkeypatch):
    if not (HAS_GPU and HAS_KERNELS):
        pytest.skip("needs a GPU that runs the kernels")
    monkeypatch.setenv("APOGEE_BACKEND", "triton")
    return torch.device("cuda", 0)


@pytest.fixture
def mixed_paths(monkeypatch):
    """Let tensors that no kernel takes go the portable way, while the others keep the target's backend."""
    from apogee.runtime import layout
    from apogee.runtime.cache import BoundedCache

    monkeypatch.setattr("apogee.runtime.backend.fall_back", lambda reason: None)
    monkeypatch.setattr(layout, "_layouts", BoundedCache(2**16))


@pytest.fixture(autouse=True)
def no_amp_left_over():
    yield
    from apex import amp

    amp.deinitialize()
    vars(amp._amp_state).update(hard_override=False, allow_incoming_model_not_fp32=False, verbosity=1)
