"""Calls that between them launch every kernel. Results are not looked at: the callers study the kernels."""

import torch

import amp_C
from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam, FusedSGD
from apogee._multi_tensor import masters
from apogee._ops.sample import Maker, all_samples
from support.amp_c_cases import CASES, make_flag, make_lists
from support.compare import BF16, F16, F32, F64
from support.samples import outcome
from support.user_formulas import EveryOperation, Lion

SHAPES = [(8192 + 3,), (0,), (5,)]


def launch_multi_tensor(device):
    for name, case in CASES.items():
        variants = [F32, F64, [BF16, F16, F16, F32, BF16]] if name in ("adamw", "lamb", "sgd", "scale") else [F32]
        for dtypes in variants:
            case.call(make_flag(device), make_lists(case, SHAPES, dtypes, device))
    one = torch.ones(1, device=device)
    amp_C.update_scale_hysteresis(one, make_flag(device), make_flag(device), one * 0, 2.0, 0.5, 3, 2)
    param = torch.ones(SHAPES[0], dtype=BF16, device=device)
    param.grad = param.clone()
    clip_grad_norm_(param, 1.0)
    FusedAdam([param], master_weights=True, max_grad_norm=1.0).step()
    FusedAdam([param], state_dtype=BF16).step()
    FusedSGD([param], lr=0.1, momentum=0.9, state_dtype=BF16).step()
    Lion([param], capturable=True).step()
    EveryOperation([param], state_dtype=F32).step()
    masters.run(masters.reconcile_late, [masters.new_master(param)], [param], [masters.fingerprints_for(param)])


def launch_layers(device):
    for sample in all_samples():
        for size in sample.checked:
            outcome(sample.ours, sample.inputs(Maker(device, BF16), *size))
        outcome(sample.ours, sample.inputs(Maker(device, F32), *sample.checked[-1]))


def launch_everything(device):
    launch_multi_tensor(device)
    launch_layers(device)
