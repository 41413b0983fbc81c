from apogee.optim import FusedAdagrad
