"""NVRTC, the driver and the cache, with stand-ins for the machines that we do not have."""

import concurrent.futures
import ctypes
import os
import re
import sys

import pytest
import torch

from apogee._runtime import backend, disk_cache, driver, nvrtc, streams, versions
from apogee._runtime.errors import DriverError, Unavailable
from apogee._runtime.gpu import Gpu, Source
from support import emulator
from support.machine import ROOT

pytestmark = pytest.mark.skipif(emulator.COMPILER is None, reason="needs g++ on Linux")
CUDA, PROBE = torch.device("cuda", 0), Source("_runtime/probe.cu")
REAL_FIND = nvrtc.find.__wrapped__


@pytest.fixture
def cache(tmp_path, monkeypatch):
    emulator.shared_gpu()  # whose scheduler comes from the usual cache
    monkeypatch.setenv("APOGEE_CACHE_DIR", str(tmp_path))
    return disk_cache.folder()


def test_a_second_process_compiles_nothing(cache):
    assert [len(emulator.new_gpu().compiler.compiled) for _ in range(2)] == [1, 0]
    assert cache.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("harm", ["cut", "flip", "empty", "shared"])
def test_a_damaged_or_foreign_file_costs_only_time(cache, harm):
    emulator.new_gpu()
    (file,) = cache.iterdir()
    code = file.read_bytes()
    file.write_bytes({"cut": code[:-9], "flip": code[:99] + b"x" + code[100:], "empty": b"", "shared": code}[harm])
    file.chmod(0o666 if harm == "shared" else 0o600)
    assert [len(emulator.new_gpu().compiler.compiled) for _ in range(2)] == [1, 0]


def test_an_unusable_folder_costs_only_time(cache):
    cache.write_text("a file in the folder's place")
    assert [len(emulator.new_gpu().compiler.compiled) for _ in range(2)] == [1, 1]
    assert "APOGEE_CACHE_DIR" in disk_cache.fault()


def test_writers_that_start_together_never_show_half_a_file(cache):
    def write_and_read(_):
        disk_cache.write("key", bytes(2**18))
        return disk_cache.read("key")

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, range(64))) == {bytes(2**18)}
    assert os.listdir(cache) == ["key"]


@pytest.fixture
def machine(monkeypatch):
    """One with an NVIDIA GPU that has not been used yet."""
    monkeypatch.setattr(backend, "_gpus", {})
    monkeypatch.setattr(backend, "_warned", set())
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(nvrtc, "find", emulator.HostCompiler)
    monkeypatch.setattr(driver, "context", lambda index: driver.Context(emulator.FakeCuda(), index))


def warns_once_and_falls_back(message):
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert [backend.backend(CUDA) for _ in range(2)] == ["portable"] * 2
    assert len(caught) == 1


def test_a_sound_gpu_gets_the_kernels(machine):
    assert backend.backend(CUDA) == "kernels"


def test_a_missing_compiler(machine, monkeypatch, tmp_path):
    monkeypatch.setenv("APOGEE_NVRTC", str(tmp_path / "libnvrtc.so"))
    monkeypatch.setattr(nvrtc, "find", REAL_FIND)
    warns_once_and_falls_back("NVRTC does not load.*reinstall torch")


def test_a_missing_driver(machine, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: open("/" + name + "/absent"))  # noqa: SIM115
    monkeypatch.setattr(driver, "context", lambda index: driver.library.__wrapped__())
    warns_once_and_falls_back("does not load.*NVIDIA driver")


def test_a_wrong_answer_from_the_trial_kernel(machine, monkeypatch):
    compiler = emulator.HostCompiler()
    compiler.version, own = (0, 0), compiler._own
    own["_runtime/intrinsics.cuh"] = own["_runtime/intrinsics.cuh"].replace("__builtin_rintf", "__builtin_ceilf")
    monkeypatch.setattr(nvrtc, "find", lambda: compiler)
    warns_once_and_falls_back("a trial kernel answered")


def test_rocm_takes_the_portable_path_without_a_word_or_cuda(machine, monkeypatch, recwarn):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    monkeypatch.setattr(driver, "context", None)
    monkeypatch.setattr(streams, "stream_handle", lambda device: 7)
    monkeypatch.setattr(versions, "TORCH", (1, 10))
    assert (backend.backend(CUDA), streams.is_capturing(CUDA), len(recwarn)) == ("portable", False, 0)


def test_a_launch_error_names_the_kernel():
    with pytest.raises(DriverError, match="probe.cu:probe failed with CUDA_ERROR"):
        emulator.shared_gpu().kernels(PROBE)["probe"].launch(1, 2048, 0, bytes(4))


def test_a_thread_keeps_the_context_that_it_had():
    cuda = emulator.FakeCuda()
    kernel = emulator.new_gpu(1, cuda).kernels(PROBE)["probe"]

    def launch(contexts):
        cuda.contexts[:] = contexts
        kernel.launch(1, 32, 0, bytes(4))
        return list(cuda.contexts)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert list(pool.map(launch, [[], [100], [101]])) == [[], [100], [101]]


def test_a_first_use_in_a_capture_works_or_gives_the_cure(machine, monkeypatch):
    cuda = emulator.FakeCuda()
    monkeypatch.setattr(driver, "context", lambda index: driver.Context(cuda, index))
    cuda.recording, cuda.refuses_loads_in_capture = [], True
    with pytest.raises(DriverError, match="Run one step before capturing"):
        backend.gpu_for(CUDA)
    cuda.refuses_loads_in_capture = False
    assert isinstance(backend.gpu_for(CUDA), Gpu) and cuda.recording == []


def test_an_old_torch_asks_the_driver_about_capture(machine, monkeypatch):
    cuda = emulator.FakeCuda()
    monkeypatch.setattr(driver, "context", lambda index: driver.Context(cuda, index))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: type("Stream", (), {"cuda_stream": 7}))
    monkeypatch.setattr(versions, "TORCH", (1, 10))
    assert not streams.is_capturing(CUDA)
    cuda.recording = []
    assert streams.is_capturing(CUDA)


@pytest.mark.parametrize(
    "version, known, card, target",
    [
        ((10, 2), None, 52, "compute_52"),
        ((10, 2), None, 90, "compute_75"),
        ((11, 1), None, 86, "sm_86"),
        ((11, 7), [50, 80, 86, 87], 89, "compute_86"),
        ((11, 7), [50, 80, 86, 87], 87, "sm_87"),
        ((13, 0), [75, 90, 120], 121, "compute_120"),
        ((13, 0), [75, 90, 120], 70, None),
    ],
)
def test_the_target_for_a_card(version, known, card, target):
    compiler = nvrtc.Nvrtc.__new__(nvrtc.Nvrtc)
    compiler.version = version
    if known:
        compiler.architectures = lambda: known
    if target:
        assert compiler.target(card) == target
    else:
        with pytest.raises(Unavailable, match="starts at sm_75"):
            compiler.target(card)


@pytest.mark.parametrize(
    "cuda, place",
    [
        ((10, 2), "torch/lib/libnvrtc-08c4863f.so.10.2"),
        ((11, 3), "lib/libnvrtc.so.11.2"),
        ((11, 7), "nvidia/cuda_nvrtc/lib/libnvrtc.so.11.2"),
        ((12, 4), "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
        ((13, 0), "nvidia/cu13/lib/libnvrtc.so.13"),
    ],
)
def test_where_pip_and_conda_put_the_compiler(tmp_path, monkeypatch, cuda, place):
    (tmp_path / place).parent.mkdir(parents=True)
    for name in (place, place.replace(".so", ".alt.so"), place + "9"):
        (tmp_path / name).touch()
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "torch" / "__init__.py"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert list(nvrtc.candidates(cuda))[:-1] == [str(tmp_path / place)]


@pytest.mark.parametrize("cuda, tag", [((10, 2), 102), ((11, 1), 111), ((11, 8), 112), ((12, 6), 120), ((13, 0), 130)])
def test_its_name_on_windows(monkeypatch, cuda, tag):
    monkeypatch.setattr(sys, "platform", "win32")
    assert list(nvrtc.candidates(cuda)) == [f"nvrtc64_{tag}_0.dll"]


# Names that we use only from the torch that has them. The test below shows all others on the oldest torch.
LATER_NAMES = {
    "_C._cuda_getCurrentRawStream": (1, 13),
    "_C._cuda_isCurrentStreamCapturing": (1, 12),
}


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch, but no GPU")
def test_this_torch_has_every_cuda_name_that_we_use():
    files = [path for folder in ("src", "compat") for path in (ROOT / folder).rglob("*.py")]
    text = "\n".join(line for path in files for line in path.read_text("utf-8").splitlines() if "`" not in line)
    names = set(re.findall(r"\btorch\.(cuda\.\w+|_C\._cuda\w+)", text))
    missing = {name for name in names if not hasattr(getattr(torch, name.split(".")[0]), name.split(".")[1])}
    assert len(names) > 5 and {name for name in missing if LATER_NAMES.get(name, (0,)) <= versions.TORCH} == set()
