"""Calls that launch the kernels that only DistributedFusedAdam uses."""

import torch

from apogee.ops.plan import Plan
from apogee.portable import sharded_adam
from apogee.runtime.rules import GradControl, MomentRule, PerTensor
from support.compare import BF16, F16, F32


def launch(device):
    lists = [[torch.ones(n, dtype=d, device=device) for n in (4096 + 3, 5)] for d in (F32, BF16, F32, F32, BF16, F16)]
    rule = MomentRule(1e-3, 0.9, 0.999, 1e-8, 0.1, 1.0, True, True)
    Plan(lists).run(sharded_adam.update_with_remainders, rule, GradControl(torch.ones((), device=device)))
    factors, skip = PerTensor(torch.ones(2, device=device)), torch.zeros((), device=device)
    Plan(lists[:2]).run(sharded_adam.copy, factors, skip=skip)
