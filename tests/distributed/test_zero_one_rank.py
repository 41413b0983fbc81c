"""DistributedFusedAdam in this process on one rank, for its arithmetic on every backend."""

import pytest
import test_zero_gradients as gradients
import test_zero_storage as storage
import torch
import torch.distributed as dist

from support import formulas
from support.compare import BF16, assert_rounded, assert_same, exact
from support.machine import needs_torch
from support.zero import KEYS, REMAINDERS, DistributedFusedAdam, build, make_params, nearest_bfloat16, train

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
        storage.test_dtypes,
        storage.test_remainders_hold_all_of_float32,
        storage.test_remainders_neither_hide_nor_make_nan,
        storage.test_scaled_states_keep_what_16_bits_cannot,
        pytest.param(gradients.test_an_overflow_on_one_rank_skips_the_step_on_all, marks=needs_torch(2, 3)),
    ],
    ids=lambda check: check.body.__name__[5:],
)
def test_the_arithmetic(device, join, check):
    join(device)
    check.body(device)


@pytest.mark.parametrize("lr", [0.0, 0.125])
def test_remainders_of_every_kind_survive_the_update(device, join, lr):
    join(device)
    # The edges, and those whose bits are NaN or subnormal in float16
    low = torch.cat([torch.arange(edge - 1100, edge + 1100, dtype=torch.int32) for edge in (2**15, 2**16)])
    master = ((torch.randn(len(low)).view(torch.int32) & -(2**16)) | (low % 2**16)).view(torch.float32)
    param = torch.nn.Parameter(nearest_bfloat16(master, torch.empty(0, dtype=BF16)).to(device))
    optimizer = DistributedFusedAdam([param], lr, betas=(0.5, 0.75), eps=1e-3, bucket_cap_mb=0.02, **REMAINDERS)
    grad, *moments = torch.rand(3, len(low))
    saved = optimizer.state_dict()
    saved["state"] = {"step": 2, 0: dict(zip(KEYS, [master, *moments]))}
    optimizer.load_state_dict(saved)
    param.grad = grad.to(param)
    rule = dict(betas=(0.5, 0.75), eps=1e-3, step=3, decay=0.0, decoupled=True)
    wanted = formulas.adam(*map(exact, (param.grad, master, *moments)), lr, **rule)
    optimizer.step()
    got = optimizer.state_dict()["state"][0]
    for key, want in zip(KEYS, wanted):
        assert_rounded(got[key], want)
    assert lr or torch.equal(got["param"], master)


def test_a_kept_step_follows_weights_that_move_or_change_form(device, join):
    join(device)
    params = make_params(device)
    optimizer = build(params)
    train(optimizer, [0, 1])
    params[1].data = params[1].data.clone()
    train(optimizer, [2, 3])
    params[5].data = params[5].data.to(BF16)
    train(optimizer, [4, 5])
    params[5].data = params[5].data.float()
    optimizer.init_param_buffer()
    train(optimizer, [6, 7])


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


@needs_torch(2, 1)  # torch 2.0 then demands a GPU
def test_a_group_that_was_made_without_naming_a_backend():
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        train(build(make_params("cpu")))
    finally:
        dist.destroy_process_group()
