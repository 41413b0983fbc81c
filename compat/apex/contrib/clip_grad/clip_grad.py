from apogee.optim import clip_grad_norm_
