"""Calls that between them launch every kernel. Results are not looked at: the callers study the kernels."""

import importlib
from pathlib import Path

import torch

import amp_C
from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam, FusedSGD
from support.amp_c_cases import CASES, make_flag, make_lists
from support.compare import BF16, F16, F32, F64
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


def launch_everything(device):
    """Each other op family has a module `support/launch_<family>.py` with a function `launch(device)`."""
    launch_multi_tensor(device)
    for path in sorted(Path(__file__).parent.glob("launch_*.py")):
        importlib.import_module("support." + path.stem).launch(device)
