"""Every optimizer as data, with a float64 model of it."""

from typing import NamedTuple

import torch

from apex import optimizers
from support import formulas
from support.compare import BF16, F32, F64, exact

SHAPES = [(7,), (0,), (9, 5), ()]


class Recipe(NamedTuple):
    kind: str
    options: dict

    def build(self, params, **options):
        """Two groups, the second without decay."""
        groups = [{"params": params[:-1]}, {"params": params[-1:], "weight_decay": 0.0}]
        return getattr(optimizers, self.kind)(groups, **{"lr": 0.125, "weight_decay": 0.25, **self.options, **options})

    @property
    def keeps_masters(self):
        return self.options.get("master_weights", False)


RECIPES = {
    "adamw": Recipe("FusedAdam", {}),
    "adam_l2": Recipe("FusedAdam", dict(adam_w_mode=False, bias_correction=False)),
    "adam_capturable": Recipe("FusedAdam", dict(capturable=True)),
    "adam_masters": Recipe("FusedAdam", dict(capturable=True, master_weights=True)),
    "adam_one_pass": Recipe("FusedAdam", dict(max_grad_norm=2.0, eps=0.1)),
    "sgd": Recipe("FusedSGD", dict(momentum=0.75, dampening=0.25)),
    "sgd_nesterov": Recipe("FusedSGD", dict(momentum=0.75, nesterov=True, wd_after_momentum=True)),
    "sgd_one_pass": Recipe("FusedSGD", dict(momentum=0.75, dampening=0.25, max_grad_norm=2.0, master_weights=True)),
    "lamb": Recipe("FusedLAMB", dict(eps=0.01)),
    "lamb_nv": Recipe("FusedLAMB", dict(use_nvlamb=True, adam_w_mode=False, grad_averaging=False, max_grad_norm=50.0)),
    "mixed_lamb": Recipe("FusedMixedPrecisionLamb", dict(eps=0.01, reduced_precision_dtype=BF16)),
    "novograd": Recipe("FusedNovoGrad", {}),
    "novograd_max": Recipe("FusedNovoGrad", dict(norm_type=0, reg_inside_moment=True, init_zero=True)),
    "adagrad": Recipe("FusedAdagrad", {}),
    "adagrad_w": Recipe("FusedAdagrad", dict(adagrad_w_mode=True)),
}
# Their results are random, so `Model` does not describe them.
LEAN_RECIPES = {
    "lean_" + name: Recipe(RECIPES[like].kind, {**RECIPES[like].options, "state_dtype": BF16, **changes})
    for name, like, changes in [
        ("adam", "adamw", {}),
        ("adam_capturable", "adam_capturable", {}),
        ("adam_masters", "adam_masters", {}),
        ("adam_one_pass", "adam_one_pass", {}),
        ("sgd", "sgd_nesterov", {}),
        ("sgd_one_pass", "sgd_one_pass", {"master_weights": False}),
    ]
}


def make_params(device, dtype=F32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(1)
    return [torch.nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def set_grads(params, seed, absent=(), scale=1.0):
    generator = torch.Generator().manual_seed(100 + seed)
    for index, param in enumerate(params):
        grad = (torch.randn(param.shape, generator=generator) * scale).to(param.device, param.dtype)
        param.grad = None if index in absent else grad


def train(optimizer, params, seeds):
    for seed in seeds:
        set_grads(params, seed)
        optimizer.step()


class Model:
    """What a recipe's optimizer should do, in float64. It goes on from 16-bit values as they were rounded."""

    def __init__(self, recipe, params):
        self.recipe, self.counts = recipe, [0] * len(params)
        self.weights, self.states = [exact(param) for param in params], [None] * len(params)

    def step(self, params):
        options = self.recipe.options
        present = [index for index, param in enumerate(params) if param.grad is not None]
        grads = [exact(params[index].grad) for index in present]
        if "lamb" in self.recipe.kind.lower():
            norm, limit = formulas.total_norm(grads), options.get("max_grad_norm", 1.0)
            grads = [grad * min(1.0, limit / norm) for grad in grads]
        elif "max_grad_norm" in options:
            grads = formulas.clipped(grads, options["max_grad_norm"])
        for index, grad in zip(present, grads):
            decay = 0.0 if index == len(params) - 1 else 0.25
            dtype = params[index].dtype
            has_master = self.recipe.keeps_masters or dtype is options.get("reduced_precision_dtype")
            rounds = params[index].element_size() == 2 and not has_master
            start = exact(params[index]) if rounds else self.weights[index]
            self.counts[index] += 1
            weight, *state = self._update(grad, start, self.states[index], decay, self.counts[index])
            if rounds and self.recipe.kind in ("FusedSGD", "FusedNovoGrad"):
                state[0] = state[0].to(dtype).to(F64)
            self.weights[index], self.states[index] = weight, state

    def _update(self, g, p, state, decay, step):
        kind, get, zero = self.recipe.kind, self.recipe.options.get, torch.zeros_like(p)
        if kind == "FusedSGD":
            switches = (state is None, get("nesterov"), get("wd_after_momentum"))
            return formulas.sgd(g, p, *(state or [zero]), 0.125, get("momentum"), get("dampening", 0), decay, *switches)
        if kind == "FusedAdagrad":
            return formulas.adagrad(g, p, *(state or [zero]), 0.125, 1e-10, decay, get("adagrad_w_mode"))
        common = dict(betas=(0.9, 0.999), step=step, decay=decay, bias_correction=get("bias_correction", True))
        if kind == "FusedNovoGrad":
            state = state or [zero, torch.zeros((), dtype=F64) if get("init_zero") else g.norm()]
            switches = dict(decoupled=not get("reg_inside_moment"), maximum=get("norm_type") == 0)
            return formulas.novograd(g, p, *state, 0.125, eps=1e-8, **switches, **common)
        state, common["decoupled"] = state or [zero, zero], get("adam_w_mode", True)
        if kind == "FusedAdam":
            return formulas.adam(g, p, *state, 0.125, eps=get("eps", 1e-8), **common)
        switches = dict(always_adapt=get("use_nvlamb"), averaging=get("grad_averaging", True))
        return formulas.lamb(g, p, *state, 0.125, eps=get("eps", 1e-6), **switches, **common)
