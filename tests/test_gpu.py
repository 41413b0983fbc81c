"""What only a GPU shows: graphs, streams, syncs, memory, and very large tensors."""

import contextlib
import re
import shutil
import subprocess
import sys

import pytest
import torch

import amp_C
from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam, FusedLAMB
from apex.parallel.LARC import LARC
from support.amp_c_cases import make_flag
from support.compare import BF16, F16, F32, assert_same, snapshot
from support.machine import ROOT, grad_scaler
from support.optimizers import LEAN_RECIPES, RECIPES, make_params, set_grads, train

ALL_RECIPES = {**RECIPES, **LEAN_RECIPES}
CAPTURABLE = ["adam_capturable", "adam_masters", "adam_one_pass", "sgd_one_pass", "mixed_lamb", "adagrad"]
CAPTURABLE += [name for name in LEAN_RECIPES if name != "lean_adam"]


@pytest.fixture(params=["kernels", "portable"])
def any_gpu_backend(request, gpu, monkeypatch):
    monkeypatch.setenv("APOGEE_BACKEND", request.param)
    return gpu


@contextlib.contextmanager
def no_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", ALL_RECIPES)
def test_no_step_waits_for_the_gpu(any_gpu_backend, name):
    params = make_params(any_gpu_backend)
    params[0].data = params[0].data.to(BF16)
    set_grads(params, 0)
    optimizer, before = ALL_RECIPES[name].build(params), snapshot(params[2])
    with no_syncs():
        for _ in range(2):
            clip_grad_norm_(params, 1.0)
            LARC(optimizer).step()
    assert not torch.equal(params[2], before)


@pytest.mark.parametrize("name", ["adam_capturable", "adam_one_pass", "sgd_one_pass", "mixed_lamb"])
def test_no_scaled_step_waits_for_the_gpu(any_gpu_backend, name):
    params, scaler = make_params(any_gpu_backend), grad_scaler(any_gpu_backend)
    optimizer, before = ALL_RECIPES[name].build(params), snapshot(params[2])
    scaler.scale(params[2].square().sum()).backward()
    with no_syncs():
        scaler.step(optimizer)
        scaler.update()
    assert not torch.equal(params[2], before)


@pytest.mark.parametrize("name", CAPTURABLE)
def test_a_replayed_graph_equals_eager_steps(any_gpu_backend, name):
    def run(graphed):
        params = make_params(any_gpu_backend, BF16, [(5000,), (33, 3), (7,)])
        optimizer, target = ALL_RECIPES[name].build(params), torch.zeros((), device=any_gpu_backend)

        def step():
            optimizer.zero_grad(set_to_none=True)  # so the captured gradients lie at addresses never seen before
            sum((param - target).square().sum() for param in params).backward()
            clip_grad_norm_(params, 30.0)
            optimizer.step()

        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.synchronize()
        if graphed:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step()
        for value in (1.0, float("inf") if "one_pass" in name else 2.0, -1.0):
            target.fill_(value)
            if torch.is_tensor(optimizer.param_groups[0]["lr"]):
                optimizer.param_groups[0]["lr"].mul_(0.5)
            churn(any_gpu_backend)
            graph.replay() if graphed else step()
        return snapshot([params, optimizer.state_dict()])

    assert_same(run(graphed=True), run(graphed=False))


def churn(device):
    """Push every table out of the cache, and overwrite the memory that it had."""
    from apogee._multi_tensor import table

    table._uploads.put("everything", [], cost=2**40)
    [torch.full((64,), -1, device=device) for _ in range(200)]


def test_a_function_whose_first_call_is_captured(gpu):
    x, out, flag = torch.ones(12345, device=gpu), torch.zeros(12345, dtype=F16, device=gpu), make_flag(gpu)
    graph, factor = torch.cuda.CUDAGraph(), torch.tensor(3.0, dtype=BF16, device=gpu)
    with torch.cuda.graph(graph):
        amp_C.multi_tensor_scale(333, flag, [[x], [out]], factor)
    assert not out.any()
    graph.replay()
    assert bool((out == 3).all())


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    "options, warm_ups, message",
    [
        ({}, 1, "counts steps on the host.*freeze its bias correction"),
        ({"state_dtype": BF16, "bias_correction": False}, 1, "freeze its random bits"),
        ({"capturable": True}, 0, "one step before"),
    ],
)
def test_a_capture_that_would_replay_wrongly_is_refused(gpu, options, warm_ups, message):
    params = make_params(gpu)
    optimizer = FusedAdam(params, **options)
    train(optimizer, params, range(warm_ups))
    set_grads(params, 0)
    with pytest.raises(RuntimeError, match=message), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()


def test_work_goes_to_the_current_stream(gpu):
    x, flag, stream = torch.zeros(1000, device=gpu), make_flag(gpu), torch.cuda.Stream()
    amp_C.multi_tensor_scale(333, flag, [[x], [x]], 2.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        x.fill_(1.0)
        amp_C.multi_tensor_scale(333, flag, [[x], [x]], 2.0)
    torch.cuda.synchronize()
    assert bool((x == 2).all())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", ALL_RECIPES)
def test_parameters_on_several_gpus(gpu, name):
    params, twins = make_params(gpu), make_params(gpu)
    params[0].data = params[0].data.to("cuda:1")
    for each in (params, twins):
        train(ALL_RECIPES[name].build(each), each, [0, 1])
    torch.testing.assert_close(params, twins, check_device=False)


def test_a_freed_storage_never_reaches_a_kernel(gpu):
    x = torch.ones(100, device=gpu)
    amp_C.multi_tensor_l2norm(333, make_flag(gpu), [[x]])
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="not an ordinary dense tensor"):
        amp_C.multi_tensor_l2norm(333, make_flag(gpu), [[x]])


@pytest.mark.parametrize("kind, options", [(FusedAdam, {"max_grad_norm": 1.0}), (FusedLAMB, {})])
def test_more_than_two_billion_elements(gpu, kind, options):
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    size = 2**31 + 8192 + 5
    param = torch.ones(size, dtype=F16, device=gpu)
    param.grad = torch.ones_like(param)
    assert clip_grad_norm_(param, size**0.5 / 2).item() == pytest.approx(size**0.5, rel=1e-6)
    assert [bound.item() for bound in torch.aminmax(param.grad)] == [0.5, 0.5]
    optimizer = kind([param], lr=0.25, eps=0.0, weight_decay=1.0, **options)
    optimizer.step()
    assert [bound.item() for bound in torch.aminmax(param)] == [0.5 if kind is FusedAdam else 0.75] * 2
    del optimizer, param
    torch.cuda.empty_cache()


def test_moving_gradients_are_followed(gpu):
    params, old = make_params(gpu, F32, [(3000,)] * 50), []
    twins = snapshot(params)
    optimizer, reference = FusedAdam(params, weight_decay=0.01), torch.optim.AdamW(twins)
    for seed in range(20):
        old.append([param.grad for param in params])
        train(optimizer, params, [seed])
        train(reference, twins, [seed])
    torch.testing.assert_close(params, twins)


@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(gpu, monkeypatch, tool):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # so that each tensor has bounds of its own
    program = "import torch; from support.workloads import launch_everything as run; run(torch.device('cuda', 0))"
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9", sys.executable, "-c", program]
    result = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    is_clean = result.returncode == 0 and re.search(r"\b0 errors", result.stdout)
    assert is_clean, result.stdout[-3000:] + result.stderr[-3000:]
