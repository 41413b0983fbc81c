"""DistributedFusedAdam in this process on one rank, for its arithmetic on every backend."""

import pytest
import torch
import torch.distributed as dist
from apogee._runtime.rules import GradControl, MomentRule
from apogee.ops.plan import Plan
from zero_checks import gradients, storage
from zero_checks.common import build, make_params, quietly, train

from apex import amp
from apogee.portable import sharded_adam
from support import formulas
from support.compare import BF16, F16, assert_rounded, assert_same, exact
from support.machine import needs_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*Consider decreasing")


@pytest.fixture
def join():
    def join_one_rank(device):
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
        )

    yield join_one_rank
    dist.destroy_process_group()


def test_a_missing_process_group_changes_nothing():
    params = make_params("cpu")
    with pytest.raises(RuntimeError, match="init_process_group"):
        build(params)
    params[0].sum().backward()
    assert params[0].grad is not None
    assert_same(params, make_params("cpu"))


@pytest.mark.parametrize(
    "check",
    [
        storage.check_dtypes,
        storage.check_remainders_hold_all_of_float32,
        storage.check_remainders_neither_hide_nor_make_nan,
        storage.check_scaled_states_keep_what_16_bits_cannot,
        pytest.param(gradients.check_an_overflow_on_one_rank_skips_the_step_on_all, marks=needs_torch(2, 3)),
    ],
)
def test_the_arithmetic(device, join, check):
    join(device)
    quietly(check, device)


@pytest.mark.parametrize("lr", [0.0, 0.125])
def test_remainders_of_every_kind_survive_the_update(device, lr):
    # The edges, and those whose bits are NaN or subnormal in float16, as which the kernel moves them
    low = torch.cat([torch.arange(edge - 1100, edge + 1100, dtype=torch.int32) for edge in (2**15, 2**16)]).to(device)
    master = ((torch.randn(len(low), device=device).view(torch.int32) & -(2**16)) | (low % 2**16)).view(torch.float32)
    weight, remainder = sharded_adam.split_master(master)
    grad, exp_avg, exp_avg_sq = torch.rand(3, len(low) + 1, device=device)[:, :-1]
    rule = dict(betas=(0.5, 0.75), eps=1e-3, step=3, decay=0.25, decoupled=True)
    wanted = formulas.adam(*map(exact, (grad / 2, master, exp_avg, exp_avg_sq)), lr, **rule)
    output = torch.empty_like(weight)
    plan = Plan([[x] for x in (grad, weight, exp_avg, exp_avg_sq, output, remainder.view(F16))])
    plan.run(
        sharded_adam.update_with_remainders, MomentRule(lr, 0.5, 0.75, 1e-3, 0.25, 3, True, True), GradControl(0.5)
    )
    joined = (output.view(torch.int16).long() * 2**16 + remainder.long()).int().view(torch.float32)
    for got, want in zip((joined, exp_avg, exp_avg_sq), wanted):
        assert_rounded(got, want)
    assert output.dtype is BF16 and (lr or torch.equal(joined, master))


def test_a_step_between_forward_and_backward_makes_autograd_raise(device, join):
    join(device)
    params = make_params(device)
    optimizer = build(params)
    loss = (params[0] * params[0]).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_scheduler_sets_the_rate(device, join):
    join(device)
    optimizer = build(make_params(device), capturable=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)
    for seed in range(3):
        assert float(optimizer.param_groups[0]["lr"]) == pytest.approx(0.1 * 0.5**seed)
        train(optimizer, [seed])
        scheduler.step()


def test_amp_is_refused_since_it_would_miss_overflows(join):
    join(torch.device("cpu"))
    model = torch.nn.Linear(2, 2)
    model, optimizer = amp.initialize(model, build(list(model.parameters())), opt_level="O1", verbosity=0)
    with pytest.raises(RuntimeError, match="torch.autocast"):
        optimizer.step()
