"""The step under amp: its arguments and closures, delayed blocks, and whole models against float64."""

import copy

import pytest
import torch
from torch import nn

from apex import amp
from apex.optimizers import FusedAdam, FusedSGD
from apex.parallel.LARC import LARC
from support.amp_runs import Weights, backward, master_grads, scales, start, values

scaled_levels = pytest.mark.parametrize("level", ["O1", "O2"])


class LooksAhead(torch.optim.SGD):
    """As in SAM, the closure is first called at weights that have moved."""

    @torch.no_grad()
    def step(self, closure):
        first = self.param_groups[0]["params"][0]
        shift = first.grad.clone()
        first.add_(shift)
        self.zero_grad()
        with torch.enable_grad():
            closure()
        first.sub_(shift + 0.125 * first.grad)


@scaled_levels
@pytest.mark.parametrize("overflows", [0, 1])
def test_a_closure_runs_when_the_optimizer_calls_it(device, level, overflows):
    model, optimizer = start(device, level, lambda params: LooksAhead(params, 1.0))
    seen = []

    def closure():
        seen.append(model.first[0].item())
        backward(model(seen[-1]), optimizer, model.first if len(seen) <= overflows else None)

    backward(model(2.0), optimizer)
    optimizer.step(closure)
    assert (seen, values([model.first])) == ([3] * (1 + overflows), [0.625])


@scaled_levels
@pytest.mark.parametrize("kind", [torch.optim.SGD, FusedSGD])
@pytest.mark.parametrize("spoiled", ["closure", "earlier block", None])
def test_a_closure_runs_once_and_an_overflow_skips_its_step(device, level, kind, spoiled):
    model, optimizer = start(device, level, lambda params: kind(params, 0.125))
    calls = []

    def closure():
        calls.append(torch.mm(*torch.ones(2, 1, 1, device=device)).dtype)
        backward(model(2.0), optimizer, model.first if spoiled == "closure" else None)
        return 7

    backward(model(1.0), optimizer, model.first if spoiled == "earlier block" else None)
    assert optimizer.step(closure=closure) == 7
    assert calls == [torch.half if level == "O1" else torch.float]
    assert (values([model.first]), optimizer._amp_stash.already_patched) == ([1 if spoiled else 0.625], False)


@scaled_levels
def test_the_step_gets_its_arguments_as_given(level):
    class Echo(torch.optim.SGD):
        def step(self, *args, **kwargs):
            return args, kwargs

    _model, optimizer = start("cpu", level, lambda params: Echo(params, 1.0))
    for args, kwargs in [((3,), {}), ((None, 2), {}), ((), {"closure": None, "epoch": 1})]:
        assert optimizer.step(*args, **kwargs) == (args, kwargs)


@scaled_levels
@pytest.mark.parametrize("spoiled", [False, True])
def test_a_step_ends_a_delayed_block_for_all_its_optimizers(device, level, spoiled):
    model = Weights().to(device)
    optimizers = [torch.optim.SGD(params, 0.125) for params in ([model.first], model.parameters())]
    amp.initialize(model, optimizers, opt_level=level, max_loss_scale=8, verbosity=0)
    backward(model(1.0, 2.0), optimizers, model.second if spoiled else None, delay_unscale=True)
    for optimizer in optimizers:
        optimizer.step()
    assert (values(model.parameters()), scales()) == (([1, 1], [4]) if spoiled else ([0.75, 0.75], [8]))


@scaled_levels
def test_nested_blocks_are_refused_and_lose_nothing(level):
    model, optimizer = start("cpu", level)
    backward(model(1.0), optimizer)
    with pytest.raises(RuntimeError, match="cannot nest"), amp.scale_loss(model(8.0), optimizer):
        backward(model(8.0), optimizer)
    backward(model(2.0), optimizer)
    assert master_grads(optimizer) == [3, None]


@scaled_levels
def test_an_immutable_zero_gradient_accumulates(device, mixed_paths, level):
    model, optimizer = start(device, level)
    backward(model.first.sgn().sum(), optimizer)
    backward(model(2.0), optimizer)
    assert master_grads(optimizer) == [2, None]


def test_loaded_state_of_a_frozen_parameter_stays_float32():
    model = Weights()
    optimizer = torch.optim.Adam(model.parameters())
    model(1e-4, 1e-4).backward()
    optimizer.step()
    saved = optimizer.state_dict()
    model, optimizer = start("cpu", "O2", torch.optim.Adam, Weights().requires_grad_(False))
    optimizer.load_state_dict(saved)
    model.requires_grad_()
    optimizer.zero_grad()
    moments = [optimizer.state[master]["exp_avg_sq"] for master in amp.master_params(optimizer)]
    assert values(moments) == pytest.approx([1e-11, 1e-11], rel=1e-5, abs=0)


def test_writes_to_new_masters_count(device):
    model, optimizer = start(device, "O2")
    backward(model(1.0), optimizer)
    optimizer.param_groups[0]["params"][0].data.mul_(0.5)  # weight decay by hand
    optimizer.step()
    assert values(model.parameters()) == [0.375, 1]


def test_zero_grad_clears_sparse_gradients_beside_masters(device, mixed_paths):
    model, optimizer = start(device, "O0", model=nn.Embedding(1, 2, sparse=True), master_weights=True)
    for _ in range(2):
        optimizer.zero_grad()
        backward(model(torch.tensor([0], device=device)).sum(), optimizer)
    assert model.weight.grad.to_dense().tolist() == [[1, 1]]


@scaled_levels
def test_the_one_pass_step_clips_unscaled_gradients(device, level):
    model, optimizer = start(device, level, lambda params: FusedAdam(params, 0.125, eps=1.0, max_grad_norm=50**0.5 / 2))
    for _ in range(2):
        backward(model(1.5, 2.0), optimizer)
    assert master_grads(optimizer) == [3, 4]
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(50**0.5)
    expected = [1 - 0.125 * grad / (grad + 1) for grad in (1.5, 2.0)]
    assert values(amp.master_params(optimizer)) == pytest.approx(expected, rel=1e-5)
    assert (
        values(model.parameters()) == torch.tensor(values(amp.master_params(optimizer))).to(model.first.dtype).tolist()
    )


@scaled_levels
@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("delay", [False, True])
def test_accumulating_under_distributed_data_parallel(tmp_path, level, views, delay):
    model, optimizer = start("cpu", level)
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=views)
        for _ in range(3):
            optimizer.zero_grad()
            backward(parallel(0.25, 0.5), optimizer, delay_unscale=delay)
            backward(parallel(0.75, 1.5), optimizer)
            optimizer.step()
        del parallel  # as the group's last owner, torch's reducer can deadlock with gloo's thread over the GIL
    finally:
        torch.distributed.destroy_process_group()
    assert values(model.parameters()) == [0.625, 0.25]


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(8, 8)
        # Looked up at each call: a reference from before `initialize` is not cast.
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, 0.0, lambda hidden: nn.functional.gelu(hidden))

    def forward(self, inputs):
        return self.encoder(self.recurrent(inputs)[0])


@scaled_levels
@pytest.mark.parametrize("wrap", [lambda inner: inner, LARC], ids=["plain", "LARC"])
def test_a_whole_model_follows_float64(device, level, wrap, monkeypatch):
    if level == "O2" and torch.device(device).type == "cpu" and not hasattr(torch.backends, "mha"):
        pytest.skip("this torch lacks float16 CPU operators")
    torch.manual_seed(0)
    model, (inputs, targets) = Sequences(), torch.randn(2, 5, 3, 8)
    exact, before = copy.deepcopy(model).double(), nn.utils.parameters_to_vector(model.parameters()).detach()
    reference = wrap(torch.optim.SGD(exact.parameters(), 0.1))
    (exact(inputs.double()) - targets).square().mean().backward()
    with monkeypatch.context() as patch:
        patch.setenv("APOGEE_BACKEND", "portable")  # the reference is on the CPU
        reference.step()

    model, optimizer = start(device, level, lambda params: wrap(torch.optim.SGD(params, 0.1)), model)
    backward((model(inputs.to(device)) - targets.to(device)).square().mean(), optimizer)
    first = torch.cat([param.detach().flatten().cpu() for param in amp.master_params(optimizer)])
    optimizer.step()
    moved = torch.cat([param.detach().flatten().cpu() for param in amp.master_params(optimizer)]) - first
    expected = nn.utils.parameters_to_vector(exact.parameters()).detach() - before
    assert 1e-5 < (moved - expected).norm() / expected.norm() < 2e-2  # float32 would come closer than the first
