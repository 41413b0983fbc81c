from apogee.optim import FusedLAMB
