"""What the kernels compile to. This needs Triton, but no GPU."""

import json
from pathlib import Path

import pytest

from support.machine import HAS_TRITON, run_python

# They handle a few numbers for each tensor, so their loads' width does not matter.
SMALL_KERNELS = {
    "row_norm_kernel",
    "summary_kernel",
    "hysteresis_kernel",
    "group_statistics_kernel",
    "group_grad_fold_kernel",
    "transducer_lattice_kernel",
}


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize("generation", [80, 90, 100])
def test_every_kernel_has_vector_loads_and_no_spills(generation):
    result = run_python(Path(__file__).with_name("compile_all.py"), generation)
    assert result.returncode == 0, result.stderr[-3000:]
    report = json.loads(result.stdout)
    variants = report["variants"]
    assert sorted({variant["name"] for variant in variants}) == report["defined"]
    assert [v for v in variants if v["stack"]] == []
    assert [v for v in variants if v["spare_shared"] < 0] == []
    assert [v for v in variants if v["wide_loads"] == 0 and v["name"] not in SMALL_KERNELS] == []
    # A poor layout can make every thread repeat a whole tile. That spills nothing, and is 25 times slower.
    assert [v for v in variants if v["instructions"] > 2500] == []
