"""Lets the command lines written for Apex install Apogee. The project itself is described in pyproject.toml."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import setuptools
from setuptools.command.build_py import build_py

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
    roots = {name: root for root in ("src", "compat") for name in setuptools.find_packages(root)}
    source = Path("src/apogee/__init__.py").read_text(encoding="utf-8")
    return dict(
        name="apogee-torch",
        version=re.findall(r'__version__ = "(.+)"', source)[0],
        python_requires=">=3.7",
        install_requires=["torch>=1.10", "tqdm"],
        entry_points={"console_scripts": ["apogee = apogee.cli:main"]},
        packages=list(roots),
        package_dir={name: f"{root}/{name}" for name, root in roots.items() if "." not in name},
        package_data={"": ["py.typed"]},
    )


class BuildWithExample(build_py):
    """`apogee bench train` times the example's own code, so the wheel needs it."""

    def run(self) -> None:
        super().run()
        folder = Path(self.build_lib, "apogee", "examples")
        self.mkpath(str(folder))
        self.copy_file("examples/train_gpt.py", str(folder))


sys.argv[1:] = without_apex_flags(sys.argv[1:])
if "develop" in sys.argv[1:]:  # It links one source folder, and we have two.
    sys.exit("An editable install of Apogee needs `pip install -e .`, with pip 21.3 and setuptools 64 or later.")
is_old = int(setuptools.__version__.split(".")[0]) < 61
# Triton reads the kernels' source, so an egg must be unpacked.
setuptools.setup(
    zip_safe=False, cmdclass={"build_py": BuildWithExample}, **(description_for_old_setuptools() if is_old else {})
)
