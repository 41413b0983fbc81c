"""Optimizers as a user writes them."""

import torch

from apogee.optim import FormulaOptimizer


class Lion(FormulaOptimizer):
    @staticmethod
    def update(param, grad, exp_avg, *, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0):
        beta1, beta2 = betas
        direction = (beta1 * exp_avg + (1 - beta1) * grad).sign()
        return param - lr * (direction + weight_decay * param), beta2 * exp_avg + (1 - beta2) * grad


class EveryOperation(FormulaOptimizer):
    @staticmethod
    def update(param, grad, first, second, third, *, lr=0.1, beta=0.5, step, flip=False):
        first = first.lerp(grad, 1 - beta**step)
        second = second.maximum(grad.abs()) + (grad * grad + 1).log() * (-param.abs()).exp()
        third = torch.where((grad > 0) & ~(param <= -1), third + 1, -third).minimum(second).clamp(-2, 3)
        change = first * (second + 1).rsqrt() + third.tanh() / (second.sqrt() + 2) + grad.where(grad != param, first)
        return param + lr * change if flip else param - lr * change, first, second, third
