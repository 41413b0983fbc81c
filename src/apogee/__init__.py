"""Apogee: fused optimizers and layers for PyTorch, with NVIDIA Apex's interface and nothing to compile."""

from apogee import amp, distributed, linalg, nn, optim, testing
from apogee.runtime.backend import backend

__version__ = "0.1.0"
__all__ = ["amp", "backend", "distributed", "linalg", "nn", "optim", "testing"]
