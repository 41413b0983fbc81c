"""Write what the installed release stores, and what it then computes: python tests/stored/record.py FILE.

Run it once for each format version, on the oldest stack, whose files every later torch reads.
"""

import io
import math
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn

from apex import amp, fp16_utils, normalization, optimizers
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.parallel.LARC import LARC

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
SHAPES = [(20, 15), (5,), (3,)]


def two_groups(kind, **options):
    return lambda params: kind([{"params": params[:2]}, {"params": params[2:], "lr": 0.25}], 0.125, **options)


def wrapped(params):
    inner = optimizers.FusedAdam(params, 0.125)
    return fp16_utils.FP16_Optimizer(inner, 1.0, True, {"init_scale": 4.0}, verbose=False)


# name: the weights' dtype, and what builds the optimizer
OPTIMIZERS = {
    "adam": (F32, two_groups(optimizers.FusedAdam, weight_decay=0.25)),
    "adam_l2": (F32, two_groups(optimizers.FusedAdam, weight_decay=0.25, adam_w_mode=False)),
    "adam_masters": (BF16, two_groups(optimizers.FusedAdam, capturable=True, master_weights=True)),
    "adam_float32_masters": (F32, two_groups(optimizers.FusedAdam, capturable=True, master_weights=True)),
    "adam_one_pass": (F32, two_groups(optimizers.FusedAdam, max_grad_norm=0.5, eps=0.1)),
    "adam_lean": (BF16, two_groups(optimizers.FusedAdam, state_dtype=BF16)),
    "sgd": (F32, two_groups(optimizers.FusedSGD, momentum=0.5, dampening=0.25)),
    "sgd_masters": (F16, two_groups(optimizers.FusedSGD, momentum=0.5, master_weights=True)),
    "sgd_lean": (BF16, two_groups(optimizers.FusedSGD, momentum=0.5, state_dtype=BF16)),
    "sgd_only_skips": (F32, two_groups(optimizers.FusedSGD, momentum=0.5, dampening=0.25, max_grad_norm=9.0)),
    "lamb": (F32, two_groups(optimizers.FusedLAMB)),
    "mixed_lamb": (BF16, two_groups(optimizers.FusedMixedPrecisionLamb, reduced_precision_dtype=BF16)),
    "novograd": (F32, two_groups(optimizers.FusedNovoGrad)),
    "adagrad": (F32, two_groups(optimizers.FusedAdagrad)),
    "larc": (F32, lambda params: LARC(optimizers.FusedSGD(params, 0.125, momentum=0.5))),
    "zero": (BF16, lambda params: DistributedFusedAdam(params, 0.125, bucket_cap_mb=2**-10)),
    "fp16_optimizer": (F16, wrapped),
}
NOT_PICKLED = ("zero", "fp16_optimizer")


def dump(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def pattern(tensor, step):
    """Small multiples of an eighth, which every dtype holds and every machine computes alike."""
    return ((torch.arange(tensor.numel()) * 7 + step * 5) % 17 - 8.5).view(tensor.shape).to(tensor.device) / 4


def train(name, params, optimizer, steps):
    for step in steps:
        optimizer.zero_grad(set_to_none=True)
        used = params[1:] if (name, step) == ("sgd_lean", 3) else params  # its random bits follow the group's count
        loss = sum((param.float() * pattern(param, step)).sum() for param in used)
        loss = loss * (math.inf if name == "sgd_only_skips" and step < 3 else 1)
        optimizer.backward(loss) if name == "fp16_optimizer" else loss.backward()
        optimizer.step()
    return [param.detach().clone() for param in params]


def under_o2():
    model = nn.ParameterList([nn.Parameter(pattern(torch.empty(shape), 0)) for shape in SHAPES])
    optimizer = optimizers.FusedAdam(model.parameters(), 0.125)
    return amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=64.0, verbosity=0)


def train_under_amp(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        with amp.scale_loss(sum((p.float() * pattern(p, step)).sum() for p in model.parameters()), optimizer) as loss:
            loss.backward()
        optimizer.step()
    return [param.detach().clone() for param in model.parameters()]


def models():
    yield "layer_norm", normalization.FusedLayerNorm(8)
    yield "rms_norm", normalization.MixedFusedRMSNorm(8)
    yield "o2", amp.initialize(nn.Sequential(nn.Linear(8, 8)), opt_level="O2", half_dtype=BF16, verbosity=0)
    yield "network_to_half", fp16_utils.network_to_half(nn.Identity())


def record():
    stored = {"optimizers": {}, "models": {}}
    for name, (dtype, build) in OPTIMIZERS.items():
        params = [nn.Parameter(pattern(torch.empty(shape), 1).to(dtype)) for shape in SHAPES]
        optimizer = build(params)
        train(name, params, optimizer, range(3))
        whole = None if name in NOT_PICKLED else dump((params, optimizer))
        stored["optimizers"][name] = dump((params, optimizer.state_dict())), whole
        stored["optimizers"][name] += (train(name, params, optimizer, range(3, 6)),)
    model, optimizer = under_o2()
    train_under_amp(model, optimizer, range(3))
    saved = dump([part.state_dict() for part in (model, optimizer, amp)])
    stored["o2"] = saved, train_under_amp(model, optimizer, range(3, 6))
    for name, model in models():
        stored["models"][name] = dump(model)
    return stored


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.save(record(), sys.argv[1])
