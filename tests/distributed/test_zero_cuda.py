"""What only a GPU can show."""

import pytest
import torch

from support import formulas
from support.compare import assert_same
from support.machine import grad_scaler
from support.ranks import NCCL, on_ranks
from support.zero import build, local_grads, make_params, step_and_compare, train


def iteration_in_a_graph(device, contiguous):
    params = make_params(device)
    optimizer = build(params, capturable=True, contiguous_param_buffer=contiguous, contiguous_grad_buffer=contiguous)
    scaler = grad_scaler(device, init_scale=8.0)
    inputs = [torch.ones_like(param) for param in params]

    def iteration():
        optimizer.zero_grad()
        scaler.scale(sum((param * x).sum() for param, x in zip(params, inputs))).backward()
        optimizer.unscale_grads(grad_scaler=scaler)
        optimizer.clip_grad_norm(0.5)
        scaler.step(optimizer)
        scaler.update()

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            iteration()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        iteration()
    for seed in range(2):
        grads = local_grads(params, seed)
        for x, grad in zip(inputs, grads):
            x.copy_(grad)
        optimizer.param_groups[0]["lr"].mul_(0.5)
        step_and_compare(optimizer, formulas.clipped(grads, 0.5), graph.replay)
    before = [param.detach().clone() for param in params]
    inputs[0].fill_(float("inf"))
    graph.replay()
    assert_same(params, before)
    assert (optimizer.state["step"].item(), scaler.get_scale()) == (5, 4)
    graph.reset()  # NCCL waits for its graphs when the group is destroyed


@on_ranks(NCCL)
def test_the_host_never_waits_for_the_gpu(device):
    params = make_params(device)
    optimizer = build(params)
    train(optimizer, [0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.zero_grad()
        sum(param.sum() for param in params).backward()
        norm = optimizer.clip_grad_norm(1.0)
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert norm.item() == pytest.approx(sum(param.numel() for param in params) ** 0.5)


@on_ranks(NCCL)
def test_gradients_from_several_streams(device):
    params = make_params(device)
    optimizer, streams = build(params, bucket_cap_mb=1.0), [torch.cuda.Stream() for _ in params]
    for seed in range(2):
        grads = local_grads(params, seed)
        optimizer.zero_grad()
        inputs, losses = [grad.to(param) for param, grad in zip(params, grads)], []
        torch.cuda.synchronize()
        for param, x, stream in zip(params, inputs, streams):
            with torch.cuda.stream(stream):
                product = param * x
                product.register_hook(lambda grad: torch.cuda._sleep(10**6))
                losses.append(product.sum())
        torch.cuda.synchronize()
        sum(losses).backward()
        step_and_compare(optimizer, grads)


@on_ranks(NCCL)
def test_an_iteration_in_a_cuda_graph(device):
    for contiguous in (False, True):
        iteration_in_a_graph(device, contiguous)
