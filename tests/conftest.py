"""The `device` fixture runs a test once on every backend that this machine has."""

import os

import hypothesis
import pytest
import torch

from support import emulator
from support.machine import HAS_GPU, ROOT, TORCH

os.environ.setdefault("APOGEE_CACHE_DIR", str(ROOT / ".kernel_cache"))  # shared by the workers, and by later runs

torch.set_num_threads(1)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")

# name: (device, APOGEE_BACKEND)
if HAS_GPU:
    TARGETS = {"gpu_portable": ("cuda", "portable")}
else:  # In the second, as on a GPU, flags and scalars are never read by the host.
    TARGETS = {"portable": ("cpu", "portable"), "portable_unread": ("cpu", "portable")}
if HAS_GPU or emulator.COMPILER:
    TARGETS["gpu" if HAS_GPU else "emulated"] = ("cuda" if HAS_GPU else "cpu", "kernels")


def pytest_configure(config):
    # The slow tests lie together, and xdist's default would leave them all to one worker.
    if config.getoption("dist", None) == "load":
        config.option.dist = "worksteal"


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    monkeypatch.delenv("APOGEE_BACKEND", raising=False)
    torch.manual_seed(0)


_destroyed_groups = []


@pytest.fixture(autouse=(2, 0) <= TORCH < (2, 10))
def unfreed_groups(monkeypatch):
    """These torches can deadlock when they free a gloo group just after its last collective."""
    destroy = torch.distributed.destroy_process_group

    def destroy_and_keep(group=None):
        _destroyed_groups.append(group or torch.distributed.group.WORLD)
        destroy(group)

    monkeypatch.setattr(torch.distributed, "destroy_process_group", destroy_and_keep)


@pytest.fixture(params=list(TARGETS))
def device(request, fresh_start, monkeypatch):
    name, backend = TARGETS[request.param]
    monkeypatch.setenv("APOGEE_BACKEND", backend)
    if request.param == "portable_unread":
        monkeypatch.setattr("apogee._runtime.tensors._HOST", None)
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    return torch.device(name, 0) if name == "cuda" else torch.device(name)


@pytest.fixture
def emulated(fresh_start, monkeypatch):
    """The emulator, as the GPU that serves CPU tensors."""
    from apogee._runtime import backend

    if emulator.COMPILER is None:
        pytest.skip("needs g++ on Linux")
    monkeypatch.setenv("APOGEE_BACKEND", "kernels")
    monkeypatch.setitem(backend._gpus, torch.device("cpu"), emulator.shared_gpu())
    return emulator.shared_gpu()


@pytest.fixture
def gpu(fresh_start, monkeypatch):
    if not HAS_GPU:
        pytest.skip("needs a GPU")
    monkeypatch.setenv("APOGEE_BACKEND", "kernels")
    return torch.device("cuda", 0)


@pytest.fixture
def kernels(request):
    """The device that runs our kernels: the GPU, or else the CPU with the emulator."""
    request.getfixturevalue("gpu" if HAS_GPU else "emulated")
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def mixed_paths(monkeypatch):
    """Let tensors that no kernel takes go the portable way, while the others keep the target's backend."""
    from apogee._multi_tensor import layout
    from apogee._multi_tensor.cache import BoundedCache

    monkeypatch.setattr("apogee._runtime.backend.fall_back", lambda reason, warn=False: None)
    monkeypatch.setattr(layout, "_layouts", BoundedCache(2**16))


@pytest.fixture(autouse=True)
def no_amp_left_over():
    yield
    from apex import amp

    amp.deinitialize()
    vars(amp._amp_state).update(hard_override=False, allow_incoming_model_not_fp32=False, verbosity=1)
