"""Fused optimizers and gradient clipping."""

from apogee.ops.clip import clip_grad_norm_
from apogee.optim.adagrad import FusedAdagrad
from apogee.optim.adam import FusedAdam
from apogee.optim.lamb import FusedLAMB, FusedMixedPrecisionLamb
from apogee.optim.larc import LARC
from apogee.optim.novograd import FusedNovoGrad
from apogee.optim.sgd import FusedSGD

__all__ = [
    "LARC",
    "FusedAdagrad",
    "FusedAdam",
    "FusedLAMB",
    "FusedMixedPrecisionLamb",
    "FusedNovoGrad",
    "FusedSGD",
    "clip_grad_norm_",
]
