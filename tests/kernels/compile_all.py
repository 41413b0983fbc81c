"""Compile every kernel for the GPU generation in argv[1], with no GPU, and print a JSON report.

The ops run on CPU tensors, with each launch turned into a compilation. argv[2] may name one family of ops.
"""

import importlib
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

import apogee.kernels
from apogee.kernels import column_sums, layer_norm_shapes
from apogee.kernels.launcher import Kernel
from apogee.ops import triton_choice

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.workloads import launch_everything

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
SHARED_MEMORY = 1024 * {80: 163, 86: 99, 90: 227, 100: 227}[int(sys.argv[1])]
variants = {}


def resources(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.run([CUOBJDUMP, "-res-usage", file.name], capture_output=True, text=True, check=True).stdout
    return {name.lower(): int(re.search(name + r":(\d+)", usage).group(1)) for name in ("REG", "STACK")}


def compile_instead(kernel, programs, device, *args, warps, double=False):
    compiled = kernel.compile(args, warps, double, GPUTarget("cuda", int(sys.argv[1]), 32))
    if compiled.hash not in variants:
        ptx = compiled.asm["ptx"]
        variants[compiled.hash] = dict(
            resources(compiled.asm["cubin"]),
            name=compiled.name,
            instructions=len(re.findall(r"(?m)^\s+[@a-z].*;", ptx)),
            wide_loads=len(
                re.findall(r"ld\.global[.\w:]*\.(v4\.[bf]32|v2\.[bf]64|v8\.b32|v4\.b64)|cp\.async\.cg", ptx)
            ),
            spare_shared=SHARED_MEMORY - compiled.metadata.shared,
        )


if __name__ == "__main__":
    triton_choice.serves = lambda device: True
    Kernel.launch = compile_instead
    column_sums.processors = lambda device: 132  # its tiles follow the GPU's size
    layer_norm_shapes.shared_memory = lambda device: SHARED_MEMORY
    if len(sys.argv) > 2:
        importlib.import_module("support.launch_" + sys.argv[2]).launch(torch.device("cpu"))
    else:
        launch_everything(torch.device("cpu"))
    modules = [
        importlib.import_module(m.name) for m in pkgutil.walk_packages(apogee.kernels.__path__, "apogee.kernels.")
    ]
    defined = {name for module in modules for name, value in vars(module).items() if isinstance(value, Kernel)}
    print(json.dumps({"defined": sorted(defined), "variants": list(variants.values())}))
