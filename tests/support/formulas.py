"""Each update as the papers and Apex's documentation state it, for one tensor. They return the new values."""

import torch


def corrections(betas, step, bias_correction=True):
    return [1 - beta**step if bias_correction else 1.0 for beta in betas]


def adam_direction(g, p, m, v, betas, eps, step, decay, decoupled, bias_correction=True, averaging=True):
    c1, c2 = corrections(betas, step, bias_correction)
    g = g if decoupled else g + decay * p
    m = betas[0] * m + ((1 - betas[0]) if averaging else 1) * g
    v = betas[1] * v + (1 - betas[1]) * g * g
    return (m / c1) / ((v / c2).sqrt() + eps) + (decay * p if decoupled else 0), m, v


def adam(g, p, m, v, lr, **options):
    u, m, v = adam_direction(g, p, m, v, **options)
    return p - lr * u, m, v


def lamb(g, p, m, v, lr, always_adapt=False, **options):
    u, m, v = adam_direction(g, p, m, v, **options)
    adapts = (always_adapt or options["decay"] != 0) and p.norm() != 0 and u.norm() != 0
    return p - lr * (p.norm() / u.norm() if adapts else 1) * u, m, v


def sgd(g, p, b, lr, momentum, dampening, decay, first, nesterov=False, decay_after=False):
    d = g if decay_after else g + decay * p
    if momentum != 0:
        b = d if first else momentum * b + (1 - dampening) * d
        d = d + momentum * b if nesterov else b
    return p - lr * (d + decay * p if decay_after else d), b


def adagrad(g, p, h, lr, eps, decay, decoupled):
    g = g if decoupled else g + decay * p
    h = h + g * g
    return p - lr * (g / (h.sqrt() + eps) + (decay * p if decoupled else 0)), h


def largest(x):
    return x.abs().max() if x.numel() else x.new_zeros(())


def novograd(g, p, m, n, lr, betas, eps, step, decay, decoupled, maximum, bias_correction=True, averaging=True):
    c1, c2 = corrections(betas, step, bias_correction)
    weight = (1 - betas[0]) if averaging else 1
    if maximum:
        n = betas[1] * n + (1 - betas[1]) * largest(g)
    else:
        n = (betas[1] * n * n + (1 - betas[1]) * (g * g).sum()).sqrt()
    denominator = n / c2**0.5 + eps
    if decoupled:
        m = betas[0] * m + weight * g
        return p - lr * (m / c1 / denominator + decay * p), m, n
    m = betas[0] * m + weight * (g / denominator + decay * p)
    return p - lr * m / c1, m, n


def total_norm(tensors, order=2):
    sizes = torch.cat([x.reshape(-1) for x in tensors]).abs()
    return sizes.max() if order == float("inf") else sizes.pow(order).sum() ** (1 / order)  # sum adds in a tree


def clipped(grads, max_norm, order=2):
    factor = (max_norm / (total_norm(grads, order) + 1e-6)).clamp(max=1)
    return [g * factor for g in grads]
