"""The ways of storing and sending state."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from support.compare import BF16, F16, F32, F64, assert_rounded, assert_same, exact
from support.ranks import SOME_GROUPS, on_ranks
from support.zero import (
    KEYS,
    REMAINDERS,
    adam,
    build,
    local_grads,
    loss_for,
    make_params,
    mean_grads,
    nearest_bfloat16,
    step_and_compare,
    train,
)

MIXED = [F16, BF16, F32, F32, F64, F16]


@on_ranks(*SOME_GROUPS)
def test_dtypes(device):
    for dtypes, options in [
        (MIXED, {}),
        (BF16, dict(grad_sync_dtype=BF16, param_sync_dtype=BF16, adam_w_mode=False)),
        (F16, dict(dtype=F16, bias_correction=False)),
        (F32, dict(dtype=BF16, grad_sync_dtype=F32, param_sync_dtype=F32)),
    ]:
        train(build(make_params(device, dtypes), **options))


@on_ranks(*SOME_GROUPS)
def test_without_masters(device):
    params = make_params(device)
    optimizer = build(params, store_params=False)
    train(optimizer, [0])
    with torch.no_grad():
        params[1].fill_(5)
    assert bool((optimizer.state_dict()["state"][1]["param"] == 5).all())
    train(optimizer, [1])
    assert all(bucket.params_shard is None for bucket in optimizer.state["buckets"])


@on_ranks(*SOME_GROUPS)
def test_remainders_hold_all_of_float32(device):
    for options in ({}, dict(contiguous_param_buffer=True, adam_w_mode=False)):
        optimizer = build(make_params(device, BF16), **REMAINDERS, **options)
        train(optimizer, model_gets=nearest_bfloat16)
        assert {(b.params_shard, b.param_remainders_shard.dtype) for b in optimizer.state["buckets"]} == {
            (None, torch.int16)
        }


@on_ranks(*SOME_GROUPS)
def test_remainders_neither_hide_nor_make_nan(device):
    params = make_params(device, BF16)
    optimizer = build(params, **REMAINDERS)
    train(optimizer, [0], model_gets=nearest_bfloat16)
    with torch.no_grad():
        params[1].zero_()  # as pruning does; half of the remainders are negative
    train(optimizer, [1], model_gets=nearest_bfloat16)
    params[0].grad = torch.full((7,), 0x7FFF, dtype=torch.int16, device=device).view(BF16)
    optimizer.step()
    assert bool(params[0].float().isnan().all())


@on_ranks(*SOME_GROUPS)
def test_scaled_states_keep_what_16_bits_cannot(device):
    for dtype in (F16, BF16):
        params = make_params(device)
        optimizer = build(params, dtype=dtype, grad_sync_dtype=F32, with_scaled_states=True, eps=1e-12)
        for seed in range(2):
            optimizer.zero_grad()
            (loss_for(params, seed) * 2**-30).backward()
            before = optimizer.state_dict()["state"]
            optimizer.step()
            after = optimizer.state_dict()["state"]
            for index, (param, grad) in enumerate(zip(params, mean_grads(params, seed))):
                wanted = adam(optimizer, param, grad * 2**-30, [exact(before[index][k]) for k in KEYS], seed + 1)
                assert_rounded(param.to(dtype), wanted[0])
                for key, want in zip(KEYS, wanted):
                    largest = float(want.abs().max()) if want.numel() else 0.0
                    allowed = torch.finfo(dtype).eps / 2 * want.abs() + 16 * torch.finfo(F32).eps * largest
                    assert after[index][key].dtype is F32
                    assert bool(((exact(after[index][key]) - want).abs() <= allowed).all())


@on_ranks(*SOME_GROUPS)
def test_integer_sync_sends_the_leading_bytes(device):
    for dtypes, wire, options in [
        (MIXED, torch.uint8, {}),
        (MIXED, torch.int32, {}),
        (MIXED, torch.int64, dict(dtype=BF16)),
        (F32, torch.int32, dict(contiguous_param_buffer=True)),
    ]:

        def leading_bytes(master, param, wire=wire):
            kept = min(master.element_size(), param.element_size(), torch.iinfo(wire).bits // 8)
            carrier = {2: torch.int16, 4: torch.int32, 8: torch.int64}[param.element_size()]
            bits = master.to(param.dtype).view(carrier).numpy().reshape(-1).copy()
            bits.view(np.uint8).reshape(-1, param.element_size())[:, :-kept] = 0
            return torch.from_numpy(bits).view(param.dtype).reshape(param.shape)

        train(build(make_params(device, dtypes), param_sync_dtype=wire, **options), [0], model_gets=leading_bytes)


@on_ranks(*SOME_GROUPS)
def test_an_overridden_sync_dtype_gets_a_master(device):
    params = make_params(device, [BF16, BF16, BF16, BF16, F32, BF16])
    optimizer = build(params, **REMAINDERS)
    optimizer.init_params(params[0])
    optimizer.init_params(params[4], grad_sync_dtype=BF16, param_sync_dtype=F32)
    train(optimizer, model_gets=lambda master, p: master if p.dtype is F32 else nearest_bfloat16(master, p))
    bucket = optimizer.state["buckets"][optimizer.state[params[4]]["fragments"][0].bucket_id]
    assert (bucket.dtypes(), bucket.params_shard.dtype) == ((F32, BF16, F32), F32)


@on_ranks(*SOME_GROUPS)
def test_the_contiguous_parameter_buffer(device):
    params = make_params(device)
    strides, weights = params[4].stride(), [param.detach().clone() for param in params]
    optimizer = build(params)
    optimizer.init_param_buffer()
    assert_same(params, weights)
    assert params[4].stride() == strides and params[1].data_ptr() == params[0].data_ptr() + 128
    train(optimizer)
    params[1].data = params[1].data.clone()
    train(optimizer, [2])

    params = make_params(device, [F32] * 5 + [F16])
    optimizer, addresses = build(params, contiguous_param_buffer=True), [param.data_ptr() for param in params]
    with pytest.raises(RuntimeError, match=r"\['params'\]\[3\] is torch.float16"):
        optimizer.step()
    assert (optimizer.state["step"], [param.data_ptr() for param in params]) == (0, addresses)


@on_ranks(*SOME_GROUPS)
def test_the_contiguous_gradient_buffer(device):
    params = make_params(device, [F32, F32, F32, BF16, F32, F32])
    optimizer = build(params, contiguous_grad_buffer=True, nccl_ub=True)
    train(optimizer)
    optimizer.zero_grad()
    views = [optimizer.grad_buffer_view(param) for param in params]
    assert (params[4].grad.data_ptr(), views[4].stride()) == (views[4].data_ptr(), params[4].stride())
    assert params[3].grad is None
    with optimizer.no_sync():
        loss_for(params, 0).backward()
    loss_for(params, 1).backward()
    for view, grad in zip(views, local_grads(params, 2)):  # after the reduction, and with no hook to tell of it
        view.add_(grad.to(view))
    step_and_compare(optimizer, mean_grads(params, 0, 1, 2))


@on_ranks(*SOME_GROUPS)
def test_parameters_with_gaps_or_on_the_cpu(device):
    for store_params in (True, False):
        params = make_params(device, seed=dist.get_rank())
        params[0] = torch.nn.Parameter(params[0].detach().cpu())
        params[1] = torch.nn.Parameter(torch.cat([params[1].detach()] * 2, 1)[:, ::2])
        train(build(params, store_params=store_params))
