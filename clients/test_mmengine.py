"""mmengine's ApexOptimWrapper, which starts amp inside its first training step and discards the returned model."""

import copy

import mmengine.model  # noqa: F401 (the wrapper reaches it as an attribute)
import pytest
import torch
from baseline import assert_close
from mmengine.optim import ApexOptimWrapper, OptimWrapper
from torch import nn

from apex import amp

every_level = pytest.mark.parametrize("level", ["O1", "O2"])


def start(kind, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    return model, kind(optimizer=optimizer, clip_grad=dict(max_norm=0.5), accumulative_counts=2, **options)


def train(model, wrapper, batches):
    losses = []
    for seed in batches:
        x = torch.randn(32, 4, generator=torch.Generator().manual_seed(seed))
        with wrapper.optim_context(model):
            loss = (model(x).float() - x).square().mean()
        wrapper.update_params(loss)
        losses.append(loss.item())
    return losses


@every_level
def test_it_follows_the_float32_run(level, calls_of):
    wanted, started = train(*start(OptimWrapper), range(30)), calls_of(amp, "initialize")
    (model, wrapper), dtypes = start(ApexOptimWrapper, opt_level=level, max_loss_scale=1024.0), set()
    model[0].register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
    losses = train(model, wrapper, range(30))
    assert len(started) == 1 and dtypes == {torch.float16}
    assert losses[-1] < losses[0] / 2 and losses == pytest.approx(wanted, abs=0.01)
    assert model[0].weight.dtype is (torch.float16 if level == "O2" else torch.float32)
    assert model[1].weight.dtype is torch.float32


@every_level
def test_a_fresh_wrapper_goes_on_with_the_saved_scale(level):
    model, wrapper = start(ApexOptimWrapper, opt_level=level)
    train(model, wrapper, range(4))
    for _ in range(2):
        wrapper.update_params(model[1].weight.sum() * float("inf"))
    weights, saved = copy.deepcopy((model.state_dict(), wrapper.state_dict()))
    assert saved["apex_amp"]["loss_scaler0"]["loss_scale"] <= 2.0**14
    train(model, wrapper, range(4, 8))
    wanted_scaler, wanted_weights = amp.state_dict(), model.state_dict()
    amp.deinitialize()

    model, wrapper = start(ApexOptimWrapper, opt_level=level)
    model.load_state_dict(weights)
    wrapper.load_state_dict(saved)
    train(model, wrapper, range(4, 8))
    assert amp.state_dict() == wanted_scaler
    # A checkpoint of O2 holds the masters rounded to float16.
    assert_close(model.state_dict(), wanted_weights, torch.finfo(torch.float16).eps if level == "O2" else 0.0)
