"""What each NVRTC makes of the kernels. This needs no GPU.

A compiler that is not installed is skipped, unless REQUIRE_NVRTCS is set. noxfile.py names their wheels.
"""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from apogee._runtime import nvrtc
from support.machine import ROOT
from support.recorder import recording
from support.workloads import launch_everything

# They handle a few numbers for each tensor or row, so the width of their loads does not matter.
SMALL_KERNELS = {"prepare_rows", "fold_rows", "compute", "add_up", "join_slices", "join_groups", "walk_lattice"}
MOST_INSTRUCTIONS = 6000  # a loop that was unrolled by mistake spills nothing, and is many times slower
NARROW = re.compile(r"VECTOR = [12];")  # for odd sizes
WIDE_LOAD = re.compile(r"ld\.global(\.\w+)*\.(v4\.[bfu]32|v2\.[bfu](32|64))")


@pytest.fixture(scope="module")
def sources():
    with recording() as found:
        launch_everything(torch.device("cpu"))
    return list(found)


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("REQUIRE_NVRTCS") else pytest.skip)(f"needs {what}")
    return found[0]


@functools.lru_cache(maxsize=None)
def compiler_of(version):
    return nvrtc.Nvrtc(require(list(filter(os.path.isabs, nvrtc.candidates(version))), f"NVRTC {version}"))


def assemble(ptx, architecture, folder):
    """The log of a ptxas, for an NVRTC that has none inside."""
    found = [path for entry in sys.path for path in Path(entry).glob("nvidia/cuda_nvcc/bin/ptxas")]
    (folder / "in.ptx").write_text(ptx)
    command = [require(found, "ptxas"), "-v", f"-arch=sm_{architecture}", "in.ptx", "-o", "out.cubin"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr


def test_the_workloads_reach_every_file(sources):
    package = ROOT / "src" / "apogee"
    assert {each.path for each in sources} == {path.relative_to(package).as_posix() for path in package.rglob("*.cu")}


@pytest.mark.parametrize("which", ["oldest", "newest"])
@pytest.mark.parametrize("version", [(10, 2), (11, 7), (13, 0)], ids=["10.2", "11.7", "13"])
def test_every_kernel_has_vector_loads_and_no_spills(sources, version, which, tmp_path):
    compiler, faults = compiler_of(version), []
    architecture = compiler.architectures()[0 if which == "oldest" else -1]
    for source in sources:
        files, target = source.files(), compiler.target(architecture)
        ptx, log = "", ""
        if which == "oldest" or target.startswith("compute"):
            code, log = compiler.compile(source.path, files, compiler.options(f"compute_{architecture}"))
            ptx = code.rstrip(b"\0").decode()
        if target.startswith("compute"):
            log += assemble(ptx, architecture, tmp_path)
        else:
            log = compiler.compile(source.path, files, [*compiler.options(target), "--ptxas-options=-v"])[1]
        frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
        assert len(frames) >= len(source.kernel_names()), log
        if any(spilled != "0" for _, spilled in frames) or "warning" in log.replace("ptxas warning : Support", ""):
            faults.append((source, log))
        for name, body in re.findall(r"\.entry (\w+)\((.*?)\n}\n(?=\s*(?:\.|//|$))", ptx, re.DOTALL):
            if "__local_depot" in body or body.count(";") > MOST_INSTRUCTIONS:
                faults.append((source, f"{name} has local memory, or {body.count(';')} instructions"))
            if name not in SMALL_KERNELS and not NARROW.search(source.variant) and not WIDE_LOAD.search(body):
                faults.append((source, f"{name} has no wide load"))
    assert not len(faults), "\n".join(f"{each.path}: {each.variant[:300]}\n{fault}" for each, fault in faults[:3])
