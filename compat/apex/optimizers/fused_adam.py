from apogee.optim import FusedAdam
