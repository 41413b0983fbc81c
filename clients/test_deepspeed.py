"""DeepSpeed on one CPU process. It compiles its communication library at first use, with ninja and a C++ compiler."""

import deepspeed
import pytest
import torch
from baseline import assert_close

from apex import amp
from apex.optimizers import FusedAdam

OPTIONS = dict(lr=0.01, weight_decay=0.1)
CLIP = 0.25


@pytest.fixture(autouse=True)
def launched(one_rank, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")


def start():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4)), torch.randn(12, 16, 4)


def loss_of(model, x):
    return (model(x).float() - x).square().mean()


def trained_by_torch():
    model, batches = start()
    optimizer = torch.optim.AdamW(model.parameters(), **OPTIONS)
    for pair in batches.split(2):
        optimizer.zero_grad()
        loss_of(model, pair).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
        optimizer.step()
    return model.state_dict()


def trained_by_deepspeed(**sections):
    """The weights, and the dtypes that the first layer returned."""
    (model, batches), dtypes = start(), set()
    model[0].register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
    config = dict(train_micro_batch_size_per_gpu=16, gradient_accumulation_steps=2, gradient_clipping=CLIP, **sections)
    engine, *_ = deepspeed.initialize(model=model, optimizer=FusedAdam(model.parameters(), **OPTIONS), config=config)
    for x in batches:
        engine.backward(loss_of(engine, x))
        engine.step()
    return model.state_dict(), dtypes


@pytest.mark.parametrize("stage", [0, 1])
def test_fused_adam_tracks_torchs_adamw(stage):
    assert_close(trained_by_deepspeed(zero_optimization={"stage": stage})[0], trained_by_torch())


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_goes_on_from_its_checkpoint(stage, tmp_path):
    def started():
        model, batches = start()
        optimizer = FusedAdam([{"params": layer.parameters()} for layer in model[::2]], **OPTIONS)
        config = dict(train_micro_batch_size_per_gpu=32, gradient_clipping=CLIP, zero_optimization={"stage": stage})
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], batches.split(2)

    for first, beyond in ((0, 3), (3, 6)):
        engine, pairs = started()
        if first:
            engine.load_checkpoint(tmp_path)
        for pair in pairs[first:beyond]:
            engine.backward(loss_of(engine, pair))
            engine.step()
        engine.save_checkpoint(tmp_path)
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        assert_close(engine.module.state_dict(), trained_by_torch())


def test_amp_with_accumulation_stays_close_to_float32(calls_of):
    wanted, blocks = trained_by_torch(), calls_of(amp, "scale_loss")
    weights, dtypes = trained_by_deepspeed(amp={"enabled": True, "opt_level": "O1"})
    assert [keywords["delay_unscale"] for _, keywords, _ in blocks] == [True, False] * 6
    assert dtypes == {torch.float16}
    assert_close(weights, wanted, torch.finfo(torch.float16).eps)
