"""A weight and its master are two views of one thing, and an overflow costs only the steps that it spoiled."""

import copy
import importlib
import math
import threading

import pytest
import torch
from torch import nn

from apex import amp
from apex.fp16_utils import FP16_Optimizer
from apex.optimizers import FusedAdam, FusedSGD
from apogee._multi_tensor import masters
from apogee.amp._scaler import Check
from support.amp_runs import Weights, backward, master_grads, scales, start, values
from support.compare import BF16, F32
from support.machine import TORCH, needs_torch

TINY = 2.0**-30  # no float16 holds it
kinds = pytest.mark.parametrize("kind", [torch.optim.SGD, FusedSGD])


def test_both_hold_the_same_float32_gradient(device):
    model, optimizer = start(device, "O2", max_loss_scale=2.0**24)
    backward(model(TINY), optimizer)
    assert model.first.grad is next(amp.master_params(optimizer)).grad and values([model.first.grad]) == [TINY]
    model.first.grad.detach_().zero_()  # as older programs clear it
    assert master_grads(optimizer) == [0, None]


def test_the_models_gradients_can_be_read_after_the_step_and_count_no_more(device):
    model, optimizer = start(device, "O2")
    for _ in range(2):
        backward(model(1.0), optimizer)
        optimizer.step()
        assert (master_grads(optimizer), values([model.first.grad])) == ([None, None], [1])
    optimizer.step()
    assert values(model.parameters()) == [0.75, 1]


@pytest.mark.parametrize("view", ["model", "master"])
def test_an_assigned_gradient_counts(device, view):
    model, optimizer = start(device, "O2")
    backward(model(1.0, 1.0), optimizer)
    first, second = model.parameters() if view == "model" else amp.master_params(optimizer)
    first.grad, second.grad = torch.full_like(first, 4.0), None
    optimizer.step()
    assert values(model.parameters()) == [0.5, 1]


@kinds
@pytest.mark.parametrize("through", ["master", "data", "state_dict"])
def test_a_forward_sees_a_write_to_a_master(device, kind, through):
    model, optimizer = start(device, "O2", lambda params: kind(params, 0.125))
    optimizer.zero_grad()
    master = optimizer.param_groups[0]["params"][0]
    with torch.no_grad():
        {"master": master, "data": master.data, "state_dict": model.state_dict()["first"]}[through].fill_(3)
    assert model(1.0).item() == 6


def under_amp(model):
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 0.125), opt_level="O2", verbosity=0)
    optimizer.zero_grad()
    return optimizer


def under_fp16_optimizer(model):
    return FP16_Optimizer(torch.optim.SGD(model.half().parameters(), 0.125), verbose=False)


@pytest.mark.parametrize("prepare", [under_amp, under_fp16_optimizer])
@pytest.mark.parametrize("modes", [(True, False), (False, False), (False, True)])
@pytest.mark.parametrize("switched", [lambda model: model, lambda model: model[0], nn.Sequential])
def test_a_submodule_sees_it_after_a_switch_of_mode(device, prepare, modes, switched):
    model = nn.Sequential(Weights()).to(device)
    optimizer = prepare(model)
    module = switched(model).train(modes[0])
    optimizer.param_groups[0]["params"][0].data.fill_(3)
    assert (module.train() if modes[1] else module.eval()) is module and model[0].training == modes[1]
    assert model[0](1.0).item() == 6


def test_a_switch_of_mode_reads_the_masters_once(monkeypatch):
    model, _optimizer = start("cpu", "O2", model=nn.Sequential(Weights(), nn.Sequential(Weights())))
    counts = []
    monkeypatch.setattr(masters, "run", lambda job, held, *_: counts.append(len(held)))
    model.train()
    with pytest.raises(ValueError, match="boolean"):
        model.train("yes")
    model.eval().train()
    assert counts == [4, 4]


def test_deinitialize_gives_torch_its_train_back():
    stock = nn.Module.train
    model, _optimizer = start("cpu", "O2")
    assert nn.Module.train is not stock and not copy.deepcopy(model).train(mode=False).training
    amp.deinitialize()
    assert nn.Module.train is stock


@needs_torch(2, 5)
def test_a_switch_of_mode_compiles():
    torch._dynamo.reset()
    model, _optimizer = start("cpu", "O2")
    assert torch.compile(lambda x: model.eval()(x), backend="eager", fullgraph=True)(torch.ones(())).item() == 2
    assert not model.training


@needs_torch(2, 0)
@pytest.mark.parametrize("how", ["no_grad", "inference_mode", "eval"])
@pytest.mark.parametrize(
    "inside", [lambda model: model, pytest.param(lambda model: lambda x: model(x) + 0, marks=needs_torch(2, 1))]
)
def test_a_compiled_evaluation_sees_it(how, inside):
    importlib.import_module("torch._dynamo").reset()
    model, _optimizer = start("cpu", "O2")
    graphs, master = [], model.train(how != "eval").state_dict()["first"]
    compiled = torch.compile(inside(model), backend=lambda graph, _: graphs.append(graph) or graph)
    with getattr(torch, how, torch.enable_grad)():
        for value in (3, 5):
            master.data.fill_(value)
            assert compiled(torch.ones(())).item() == 2 * value
    assert any("sum" in graph.code for graph in graphs)


@needs_torch(2, 5)
def test_compiled_training_and_fullgraph_keep_their_one_graph():
    torch._dynamo.reset()
    model, _optimizer = start("cpu", "O2")
    graphs, x = [], torch.ones(())
    torch.compile(lambda: model(x + 1) + 1, backend=lambda graph, _: graphs.append(graph) or graph)()
    assert len(graphs) == 1
    whole = torch.compile(model, backend="eager", fullgraph=True)
    model.state_dict()["first"].data.fill_(3)
    assert whole.eval()(x).item() == 6


def test_a_cuda_graph_sees_it_after_a_switch_of_mode(gpu):
    model, _optimizer = start(gpu, "O2", model=nn.Sequential(Weights()))
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        total = model[0](1.0)
    model.state_dict()["0.first"].fill_(3)
    model.eval()
    graph.replay()
    assert total.item() == 6


def test_replicas_of_stale_weights_are_refused_for_an_evaluation(device):
    models = [nn.Linear(1, 1).to(device) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.125) for model in models]
    amp.initialize(models, optimizers, opt_level="O2", verbosity=0)
    model, other = (each.eval() for each in models)

    def replicate(each):
        return nn.parallel.replicate(each, [0, 0]) if each.weight.is_cuda else each._replicate_for_data_parallel()

    model.state_dict()["weight"].data.fill_(3)
    replicate(other)
    with pytest.raises(RuntimeError, match="_master_params_to_model_params"):
        replicate(model)
    replicate(model)
    assert model.weight.item() == 3


def test_a_forward_in_inference_mode_sees_it_too(device):
    model, optimizer = start(device, "O2")
    with torch.inference_mode():
        model.state_dict()["first"].fill_(3)
        assert model(1.0).item() == 6
    backward(model(1.0), optimizer)
    optimizer.step()
    assert values(model.parameters()) == [2.875, 1]


@needs_torch(2, 0)
def test_torch_func_takes_a_model_with_masters():
    model, _optimizer = start("cpu", "O2")
    slope = torch.func.grad(lambda first: torch.func.functional_call(model, {"first": first}, (2.0,)))
    assert slope(torch.ones(2, dtype=torch.half)).tolist() == [2, 2]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_that_is_never_cleared_reaches_no_weight(level):
    model, optimizer = start("cpu", level)
    for factor in (math.inf, 1.0):
        backward(model(factor), optimizer)
        optimizer.step()
    assert values([model.first]) == [1 if level == "O1" else 0.875]  # a step takes the masters' gradients


@pytest.mark.parametrize("loss_scale", ["dynamic", 8.0])
@pytest.mark.parametrize("through", ["master", "data"])
def test_a_loss_from_stale_weights_is_refused(device, through, loss_scale):
    model, optimizer = start(device, "O2", loss_scale=loss_scale)
    backward(model(1.0), optimizer)
    master = optimizer.param_groups[0]["params"][0]
    with torch.no_grad():
        {"master": master, "data": master.data}[through].fill_(3)
    with pytest.raises(RuntimeError, match="_master_params_to_model_params"):
        backward(model.first.float().square().sum(), optimizer)
    assert master_grads(optimizer) == [1, None]
    backward(model.first.float().square().sum(), optimizer)
    assert master_grads(optimizer) == [7, None]


@needs_torch(2, 4)
def test_a_compiled_models_loss_from_stale_weights_is_refused():
    model, optimizer = start("cpu", "O2")
    compiled = torch.compile(model, backend="eager")
    backward(compiled(1.0), optimizer)
    optimizer.zero_grad()
    optimizer.param_groups[0]["params"][0].data.fill_(3)
    with pytest.raises(RuntimeError, match="_master_params_to_model_params"):
        backward(compiled(1.0), optimizer)


def test_fp16_optimizer_refuses_a_loss_from_stale_weights(device):
    model = Weights().to(device).half()
    optimizer = FP16_Optimizer(torch.optim.SGD(model.parameters(), 0.125), verbose=False)
    optimizer.param_groups[0]["params"][0].data.fill_(3)
    with pytest.raises(RuntimeError, match="_master_params_to_model_params"):
        optimizer.backward(model.first.float().square().sum())
    optimizer.backward(model.first.float().square().sum())
    assert master_grads(optimizer) == [6, None]


def test_weights_are_not_stale_for_their_own_writes_or_for_what_they_cannot_show(device):
    model, optimizer = start(device, "O2")
    optimizer.zero_grad()
    first, second = optimizer.param_groups[0]["params"]
    for write in (lambda: model.first.data.fill_(3), lambda: first.data.add_(2.0**-20)):
        write()
        model.second.data.fill_(math.nan)
        backward(model.first.float().square().sum(), optimizer)
    assert master_grads(optimizer) == [12, None] and values([first]) == [3 + 2.0**-20] and second.isnan().all()


def test_optimizers_that_share_a_weight_share_its_bits(device):
    model = Weights().to(device)
    optimizers = [kind(model.parameters(), 2.0**-14) for kind in (torch.optim.SGD, FusedSGD)]
    amp.initialize(model, optimizers, opt_level="O2", loss_scale=8, verbosity=0)
    backward(model(1.0), optimizers)
    for optimizer in optimizers:
        optimizer.step()
    assert model.state_dict()["first"][0].item() == 1 - 2.0**-13


def test_the_masters_follow_a_model_to_the_cpu_and_back(gpu):
    model, optimizer = start(gpu, "O2", lambda params: FusedSGD(params, 2.0**-14))
    for steps in (1, 2):
        backward(model.to(gpu)(1.0), optimizer)
        optimizer.step()
        optimizer.zero_grad()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("APOGEE_BACKEND", "auto")
            assert model.cpu().state_dict()["first"][0].item() == 1 - steps * 2.0**-14


@needs_torch(2, 4)
def test_a_model_compiles_while_it_holds_gradients():
    torch._dynamo.reset()
    model, optimizer = start("cpu", "O2", model=nn.Linear(1, 1))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=TORCH >= (2, 5))
    for rows in (1, 2):
        backward(compiled(torch.ones(rows, 1)).sum(), optimizer)
    assert master_grads(optimizer) == [3, 3]


@needs_torch(2, 4)
def test_a_whole_step_compiles():
    torch._dynamo.reset()
    model, optimizer = start("cpu", "O2")

    @torch.compile(backend="aot_eager")
    def step():
        optimizer.zero_grad()
        backward(model(4.0), optimizer)
        nn.utils.clip_grad_value_(amp.master_params(optimizer), 1.0)
        optimizer.step()

    for _ in range(2):
        step()
    assert values(model.parameters()) == [0.75, 1]


def test_deinitialize_goes_on_in_float32_with_all_bits():
    model, optimizer = start("cpu", "O2", lambda params: FusedAdam(params, 2.0**-14))
    backward(model(1.0), optimizer)
    optimizer.step()
    optimizer.zero_grad()
    amp.deinitialize()
    assert optimizer.param_groups[0]["params"][0] is model.first and "step" not in vars(optimizer)
    model.float()(1.0).backward()
    optimizer.step()
    assert (model.first.dtype, model.first[0].item()) == (F32, pytest.approx(1 - 2.0**-13, abs=1e-7))
    model.zero_grad()
    model.to(BF16)(1.0).backward()
    assert model.first.grad.dtype is BF16


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_optimizer_that_the_overflow_never_reached_steps(device, level):
    models = [Weights().to(device) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.125) for model in models]
    amp.initialize(models, optimizers, opt_level=level, max_loss_scale=8, verbosity=0)
    backward(models[0](math.inf), optimizers)
    backward(models[0](1.0) + models[1](1.0), optimizers)
    for optimizer in optimizers:
        optimizer.step()
    assert (values(model.first for model in models), scales()) == ([1, 0.875], [4])


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_that_was_clamped_still_skips(level):
    model, optimizer = start("cpu", level)
    backward(model(math.inf), optimizer)
    nn.utils.clip_grad_value_(model.parameters(), 1.0)
    optimizer.step()
    assert values(model.parameters()) == [1, 1]


def test_another_threads_block_hides_no_overflow(monkeypatch):
    models = [Weights(), Weights()]
    optimizers = [torch.optim.SGD(model.parameters(), 0.125) for model in models]
    amp.initialize(models, optimizers, opt_level="O0", loss_scale="dynamic", verbosity=0)
    other, found = threading.Thread(target=lambda: backward(models[1](1.0), optimizers[1])), Check.found

    def after_the_other(check):
        if other.ident is None:
            other.start()
            other.join()
        return found(check)

    monkeypatch.setattr(Check, "found", after_the_other)
    backward(models[0](math.inf), optimizers[0])
    for optimizer in optimizers:
        optimizer.step()
    assert values(model.first for model in models) == [1, 0.875]


def test_a_step_inside_the_block_is_refused():
    model, optimizer = start("cpu", "O1")
    with pytest.raises(RuntimeError, match="Step after it"), amp.scale_loss(model(1.0), optimizer) as loss:
        loss.backward()
        optimizer.step()
    assert values(model.parameters()) == [1, 1]
