"""The layers that Apex wrote in Triton for OpenFold."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from apex.contrib.openfold_triton.layer_norm import LayerNormSmallShapeOptImpl
from apex.contrib.openfold_triton.mha import AttnBiasJIT, AttnNoBiasJIT, AttnTri, CanSchTriMHA

_tuneable_triton_kernels: OrderedDict[str, Any] = OrderedDict()  # nothing is tuned at run time


def sync_triton_auto_tune_cache_across_gpus(strict: bool = True, verbose: bool = False) -> None:
    """Returns at once: with nothing tuned at run time, the ranks always agree."""
