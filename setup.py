"""Lets the command lines written for Apex install Apogee. The project itself is described in pyproject.toml."""

from __future__ import annotations

import argparse
import os
import re
import sys
from pathlib import Path
from typing import Any

import setuptools
from setuptools.command.build_py import build_py

ROOTS = ("src", "compat")
APEX_FLAGS = """
    bnp cpp_ext cuda_ext cudnn_gbn deprecated_fused_adam deprecated_fused_lamb distributed_adam distributed_lamb
    fast_bottleneck fast_layer_norm fast_multihead_attn fmha focal_loss fused_conv_bias_relu gpu_direct_storage
    group_norm index_mul_2d nccl_allocator nccl_p2p peer_memory permutation_search pyprof transducer xentropy
"""


def without_apex_flags(arguments: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in APEX_FLAGS.split():
        parser.add_argument(f"--{flag}", action="store_true")
    parser.add_argument("--parallel")
    # pip hands on the words of a repeated --build-option unsplit.
    words = [word for text in arguments for word in (text.split() if is_apex_options(text) else [text])]
    others = parser.parse_known_args(words)[1]
    if others != words:
        print("Apogee compiles nothing, so Apex's flags have no effect. docs/compatibility.md lists its modules.")
    return others


def is_apex_options(text: str) -> bool:
    return text.startswith("--") and text[2:].partition(" ")[0] in (*APEX_FLAGS.split(), "parallel")


def description_for_old_setuptools() -> dict[str, Any]:
    """Before version 61, setuptools ignores pyproject.toml, and would install an empty package called UNKNOWN."""
    roots = {name: root for root in ROOTS for name in setuptools.find_packages(root)}
    source = Path("src/apogee/__init__.py").read_text(encoding="utf-8")
    return dict(
        name="apogee-torch",
        version=re.findall(r'__version__ = "(.+)"', source)[0],
        python_requires=">=3.7",
        install_requires=["torch>=1.10", "tqdm", "importlib-metadata>=1.5; python_version < '3.8'"],
        entry_points={"console_scripts": ["apogee = apogee.cli:main"]},
        packages=list(roots),
        package_dir={name: f"{root}/{name}" for name, root in roots.items() if "." not in name},
        package_data={"": ["py.typed", "*.cu", "*.cuh"]},
    )


class Build(build_py):
    def run(self) -> None:
        super().run()
        if getattr(self, "editable_mode", False):
            self.put_sources_on_the_path()

    def put_sources_on_the_path(self) -> None:
        """Setuptools' own import hook is asked last, so any folder called apex, such as a clone, would hide ours."""
        wheel = Path(self.get_finalized_command("install").install_lib)
        lines = "".join(f"{Path(root).resolve()}\n" for root in ROOTS)
        (wheel / "apogee_torch.pth").write_bytes(os.fsencode(lines))


sys.argv[1:] = without_apex_flags(sys.argv[1:])
if "develop" in sys.argv[1:]:  # It links one source folder, and we have two.
    sys.exit("An editable install of Apogee needs `pip install -e .`, with pip 21.3 and setuptools 64 or later.")
is_old = int(setuptools.__version__.split(".")[0]) < 61
# The kernels are compiled from their source files, so an egg must be unpacked.
setuptools.setup(zip_safe=False, cmdclass={"build_py": Build}, **(description_for_old_setuptools() if is_old else {}))
