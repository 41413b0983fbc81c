from apogee.optim import FusedNovoGrad
