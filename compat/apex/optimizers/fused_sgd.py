from apogee.optim import FusedSGD
