"""Parameters whose gradients are known exactly, and Adam in float64 beside them."""

import io

import numpy as np
import torch
import torch.distributed as dist

from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apogee._runtime.versions import TORCH
from support import formulas
from support.compare import BF16, F32, assert_rounded, assert_same, exact

SHAPES = [(7,), (13, 31), (0,), (), (2, 3, 4, 5), (64,)]
REMAINDERS = dict(store_params=False, store_param_remainders=True, param_sync_dtype=BF16)
SMALL = 2**-10  # a bucket of 256 float32s
KEYS = ("param", "exp_avg", "exp_avg_sq")


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **(dict(weights_only=True) if TORCH >= (2, 1) else {}))


def nearest_bfloat16(master, param):
    """Ties go away from zero, as the remainder is signed."""
    bits = master.numpy().view(np.uint32).astype(np.int64)
    return torch.tensor(np.array((bits + 0x8000) // 65536 * 65536, np.uint32).view(np.float32)).to(param.dtype)


def make_params(device, dtypes=F32, shapes=SHAPES, seed=0):
    generator = torch.Generator().manual_seed(seed)
    dtypes = dtypes if isinstance(dtypes, list) else [dtypes] * len(shapes)
    values = [torch.randn(shape, generator=generator).to(device, dtype) for shape, dtype in zip(shapes, dtypes)]
    values = [x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in values]
    return [torch.nn.Parameter(x) for x in values]


def build(params, **options):
    groups = [dict(params=params[:2]), dict(params=[]), dict(params=params[2:], lr=0.03, betas=(0.75, 0.875))]
    defaults = dict(lr=0.1, betas=(0.5, 0.9375), weight_decay=0.1, bucket_cap_mb=SMALL)
    return DistributedFusedAdam(groups, **{**defaults, **options})


def local_grads(params, seed, rank=None):
    """Small multiples of 3/8, whose sums and means over up to four ranks are exact in every dtype."""
    generator = torch.Generator().manual_seed(100 * seed + (dist.get_rank() if rank is None else rank))
    return [torch.randint(-4, 5, p.shape, generator=generator).double() * 0.375 for p in params]


def mean_grads(params, *seeds, ranks=None):
    """The mean over the ranks of the sum over `seeds`."""
    ranks = range(dist.get_world_size()) if ranks is None else ranks
    return [sum(parts) / len(ranks) for parts in zip(*(local_grads(params, s, r) for s in seeds for r in ranks))]


def loss_for(params, seed, used=None):
    pairs = enumerate(zip(params, local_grads(params, seed)))
    return sum((p.float() * g.to(p.device, F32)).sum() for i, (p, g) in pairs if used is None or i in used)


def adam(optimizer, param, grad, state, step):
    (group,) = (group for group in optimizer.param_groups if any(p is param for p in group["params"]))
    rule = dict(betas=group["betas"], eps=group["eps"], decay=group["weight_decay"], decoupled=optimizer.adam_w_mode)
    return formulas.adam(grad, *state, float(group["lr"]), step=step, bias_correction=group["bias_correction"], **rule)


def step_and_compare(optimizer, grads, step=None, model_gets=None):
    """Take a step, which must be Adam's for `grads` from the state before it. None marks a frozen parameter."""
    params, before = list(optimizer.parameters()), optimizer.state_dict()["state"]
    old_weights = [param.detach().clone() for param in params]
    (step or optimizer.step)()
    after = optimizer.state_dict()["state"]
    assert int(after["step"]) == int(before["step"]) + 1
    for index, (param, grad) in enumerate(zip(params, grads)):
        if grad is None:
            assert_same([param, after[index]], [old_weights[index], before[index]])
            continue
        wanted = adam(optimizer, param, grad, [exact(before[index][key]) for key in KEYS], int(after["step"]))
        has_master = optimizer.store_params or optimizer.store_param_remainders
        for key, want in zip(KEYS, wanted):
            if has_master or key != "param":
                assert_rounded(after[index][key], want)
        if model_gets is not None:
            assert_same(param, model_gets(after[index]["param"], param))
        elif has_master:
            assert_same(param, after[index]["param"].to(optimizer.param_sync_dtype).to(param.dtype))
        else:
            assert_rounded(param, wanted[0], F32)


def train(optimizer, seeds=(0, 1), **comparison):
    params = list(optimizer.parameters())
    for seed in seeds:
        optimizer.zero_grad()
        loss_for(params, seed).backward()
        step_and_compare(optimizer, mean_grads(params, seed), **comparison)
