"""The ops of this folder have no kernels."""

from __future__ import annotations

import torch


def serves(device: torch.device) -> bool:
    return False
