"""Fused optimizers and gradient clipping."""

from apogee._multi_tensor.values import FormulaError
from apogee.optim._clip import clip_grad_norm_
from apogee.optim.adagrad import FusedAdagrad
from apogee.optim.adam import FusedAdam
from apogee.optim.formula import FormulaOptimizer
from apogee.optim.lamb import FusedLAMB, FusedMixedPrecisionLamb
from apogee.optim.larc import LARC
from apogee.optim.novograd import FusedNovoGrad
from apogee.optim.sgd import FusedSGD
from apogee.optim.standard import SGD, Adam, AdamW

__all__ = [
    "LARC",
    "SGD",
    "Adam",
    "AdamW",
    "FormulaError",
    "FormulaOptimizer",
    "FusedAdagrad",
    "FusedAdam",
    "FusedLAMB",
    "FusedMixedPrecisionLamb",
    "FusedNovoGrad",
    "FusedSGD",
    "clip_grad_norm_",
]
