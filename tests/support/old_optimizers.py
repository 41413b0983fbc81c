"""The Adam of 2019 in float64."""

import torch

from support.compare import F32, exact
from support.formulas import corrections, total_norm

SHAPES = [(33, 5), (7,), (130,), (2, 3, 2)]


def randoms(device, dtype=F32, scale=1.0):
    return [(scale * torch.randn(shape)).to(device, dtype) for shape in SHAPES]


def old_adam(g, p, m, v, lr, betas, eps, weight_decay, step, bias_correction=True, eps_inside_sqrt=False):
    c1, c2 = corrections(betas, step, bias_correction)
    m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g * g
    denominator = (v + eps).sqrt() if eps_inside_sqrt else v.sqrt() + eps
    return p - lr * c2**0.5 / c1 * (m / denominator + weight_decay * p), m, v


class OldAdam:
    """`rows` has [weight, exp_avg, exp_avg_sq] for each parameter. `limits` has each group's `max_grad_norm`."""

    def __init__(self, groups, limits, **options):
        self.rows = [[exact(param), 0, 0] for group in groups for param in group]
        self.counts, self.limits, self.options = [0] * len(self.rows), limits, options

    def step(self, grads, scale):
        index = 0
        for group, limit in zip(grads, self.limits):
            present = [exact(grad) for grad in group if grad is not None]
            clip = max(1, (total_norm(present) / scale + 1e-6) / limit) if limit > 0 and present else 1
            for grad in group:
                if grad is not None:
                    self.counts[index] += 1
                    operands = (exact(grad) / (scale * clip), *self.rows[index])
                    self.rows[index] = list(old_adam(*operands, step=self.counts[index], **self.options))
                index += 1
