from apogee.optim import LARC
