"""Construction, the layout, and refusals."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist

from apex.parallel import DistributedDataParallel
from support.compare import BF16, F16, F32, F64, assert_same
from support.ranks import SOME_GROUPS, on_ranks
from support.zero import SMALL, DistributedFusedAdam, build, loss_for, make_params, step_and_compare, train


@on_ranks(*SOME_GROUPS)
def test_new_parameters_come_from_rank_0(device):
    dtypes = [F16, BF16, F32, F32, F64, F32]
    params = make_params(device, dtypes, seed=dist.get_rank())
    optimizer = DistributedFusedAdam(params[:2], betas=(0.5, 0.75), bucket_cap_mb=1.7e-5, contiguous_grad_buffer=True)
    assert_same(params[:2], make_params(device, dtypes)[:2])
    train(optimizer, [0])
    optimizer.add_param_group(dict(params=params[2:], lr=0.5))
    assert_same(params[2:], make_params(device, dtypes)[2:])
    train(optimizer, [1])


@on_ranks(*SOME_GROUPS)
def test_masters_are_taken_at_first_use(device):
    params = make_params(device)
    optimizer = build(params, lr=0.0)
    with torch.no_grad():
        params[1].fill_(5)
    optimizer.step()
    assert bool((params[1] == 5).all())


@on_ranks(*SOME_GROUPS)
def test_the_layout(device):
    size, rank = dist.get_world_size(), dist.get_rank()
    first, second, third = make_params(device, shapes=[(5,), (64 * size,), (40,)])
    optimizer = DistributedFusedAdam([third, first, second], bucket_cap_mb=(size * 256 + 100) / 2**20)
    assert (optimizer.alignment, optimizer.default_shard_size, optimizer.device) == (32, 64, device)
    assert (optimizer.distributed_rank, optimizer.distributed_size, optimizer.redundant_size) == (rank, size, 1)
    optimizer.init_params([first, torch.ones(1), second, first])
    optimizer.init_params_bucket([second, third])
    head, tail = optimizer.state[second]["fragments"]
    assert (head.bucket_id, head.param_range, head.bucket_range) == (0, (0, 64 * size - 32), (32, 64 * size))
    assert head.shard_range == ((0, 64) if rank else (32, 64))
    assert head.shard_param_range == (max(64 * rank - 32, 0), 64 * rank + 32)
    assert (tail.bucket_id, tail.bucket_range, tail.in_local_shard) == (1, (0, 32), rank == 0)
    assert [bucket.filled_size for bucket in optimizer.state["buckets"]] == [64 * size, 32, 40]
    assert optimizer.parameter(tail) is second is optimizer.parameter(0, 2)
    assert "bucket_cap_mb" in repr(optimizer) and "weight_decay" in repr(optimizer)


@on_ranks(*SOME_GROUPS)
def test_each_rank_holds_its_share_and_at_most_a_bucket_more(device):
    params = make_params(device, shapes=[(64, 50), (3200,), (1,)])
    optimizer = build(params)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.init_params()
    buckets = optimizer.state["buckets"]
    for name in ("params_shard", "exp_avg_shard", "exp_avg_sq_shard", "grads_shard"):
        held = sum(getattr(bucket, name).numel() for bucket in buckets)
        assert 0 <= held - 6401 / dist.get_world_size() <= optimizer.default_shard_size
    with pytest.warns(UserWarning, match="Consider decreasing the bucket_cap_mb argument."):
        build(params, bucket_cap_mb=1.0).init_params()


@on_ranks(*SOME_GROUPS)
def test_buckets_are_sent_while_backward_runs(device):
    params = make_params(device, shapes=[(384,)] * 4)
    optimizer = DistributedFusedAdam(params, bucket_cap_mb=384 * 4 / 2**20)
    optimizer.init_params(params[::-1])  # the first guess at the order is then the worst
    team, events = optimizer._layout.team, []
    start = team.start_reduce_scatter
    team.start_reduce_scatter = lambda *args: (events.append("send"), start(*args))[1]
    for _ in range(2):
        events.clear()
        optimizer.zero_grad()
        chain = torch.ones((), device=device)
        for param in params:
            chain = chain * param
            chain.register_hook(lambda grad: events.append("layer"))
        chain.sum().backward()
        optimizer.step()
    assert events == ["layer", "send"] * 4


@on_ranks(*SOME_GROUPS)
def test_the_newest_optimizer_gets_the_gradients(device):
    params = make_params(device)
    old, new = build(params), build(params)
    train(new, [0])
    with pytest.raises(RuntimeError, match="newer"):
        old.step()
    params = make_params(device)
    build(params).step()  # and dropped at once
    loss_for(params, 0).backward()
    assert params[1].grad is not None


@on_ranks(*SOME_GROUPS)
def test_a_wrapped_model_is_refused(device):
    model, inputs = torch.nn.Linear(3, 2).to(device), torch.ones(3, device=device)
    wrapper = DistributedDataParallel(model)
    optimizer = DistributedFusedAdam(model.parameters(), bucket_cap_mb=SMALL)
    with pytest.raises(RuntimeError, match="Leave the model unwrapped"):
        wrapper(inputs).sum().backward()
    wrapper.disable_allreduce()
    optimizer.zero_grad()
    wrapper(inputs).sum().backward()
    step_and_compare(optimizer, [torch.ones(param.shape, dtype=F64) for param in model.parameters()])


@on_ranks(*SOME_GROUPS)
def test_bad_arguments_change_nothing(device):
    params = make_params(device, seed=dist.get_rank())
    remainders = dict(store_params=False, store_param_remainders=True, param_sync_dtype=BF16)
    for error, message, options in [
        (RuntimeError, "AMSGrad", dict(amsgrad=True)),
        (ValueError, "^dtype", dict(dtype=F64)),
        (ValueError, "grad_sync_dtype", dict(grad_sync_dtype=torch.int32)),
        (ValueError, "param_sync_dtype", dict(param_sync_dtype=torch.bool)),
        (ValueError, "bucket_cap_mb", dict(bucket_cap_mb=0)),
        (ValueError, "pipeline_size", dict(pipeline_size=0)),
        (TypeError, "eps", dict(eps="small")),
        (RuntimeError, "cuda:99", dict(device="cuda:99")),
        (RuntimeError, "nccl_ub", dict(nccl_ub=True)),
        (RuntimeError, "store_params=False", dict(remainders, store_params=True)),
        (RuntimeError, "16-bit", dict(with_scaled_states=True)),
        (RuntimeError, "capturable", dict(remainders, capturable=True)),
    ]:
        with pytest.raises(error, match=message):
            build(params, **options)
    with pytest.raises(RuntimeError, match="int64"):
        build([*params, torch.ones(1, dtype=torch.int64)])
    if dist.get_world_size() > 1:
        with pytest.raises(RuntimeError, match="ranks differ"):
            build([*params, torch.ones(1 + dist.get_rank())])
        with pytest.raises(RuntimeError, match="not the product"):
            build(params, redundant_process_group=dist.group.WORLD)
    assert_same(params, make_params(device, seed=dist.get_rank()))


@on_ranks(*SOME_GROUPS)
def test_bad_calls_change_nothing(device):
    params = make_params(device)
    optimizer, foreign = build(params), torch.ones(1, dtype=torch.int64)
    for error, message, call in [
        (AssertionError, "2-norm", lambda: optimizer.grad_norm(norm_type=1)),
        (AssertionError, "positive", lambda: optimizer.clip_grad_norm(0)),
        (AssertionError, "contiguous_grad_buffer", lambda: optimizer.grad_buffer_view(params[0])),
        (RuntimeError, "not a parameter", lambda: optimizer.grad_norm([foreign])),
        (RuntimeError, "int64", lambda: optimizer.add_param_group(dict(params=[foreign]))),
        (ValueError, "inv_scale", optimizer.unscale_grads),
        (ValueError, "optimizer's dtype", lambda: optimizer.init_params(dtype=F16)),
        (TypeError, "ParameterFragment", lambda: optimizer.parameter("weight")),
        (TypeError, "state_dict", lambda: copy.deepcopy(optimizer)),
    ]:
        with pytest.raises(error, match=message):
            call()
    optimizer.param_groups[0]["params"].reverse()
    with pytest.raises(RuntimeError, match="have been changed"):
        optimizer.step()
    optimizer.param_groups[0]["params"].reverse()
    train(optimizer, [0])
