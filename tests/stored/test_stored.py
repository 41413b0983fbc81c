"""What each release stored still loads, and goes on as it did there. `record.py` wrote the files."""

import io
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from record import NOT_PICKLED, OPTIMIZERS, pattern, train, train_under_amp, under_o2

from apex import amp
from support.compare import BF16, F16, assert_rounded, assert_same, exact
from support.machine import TORCH

pytestmark = pytest.mark.filterwarnings("ignore:.*Consider decreasing")


def load(data, device="cpu"):
    return torch.load(io.BytesIO(data), map_location=device, **({"weights_only": False} if TORCH >= (1, 13) else {}))


@pytest.fixture(params=sorted(Path(__file__).parent.glob("version_*.pt")), ids=lambda path: path.stem)
def stored(request):
    return load(request.param.read_bytes())


@pytest.fixture
def one_rank(device):
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def assert_as_recorded(weights, recorded):
    for got, want in zip(weights, recorded):
        if got.element_size() == 2:  # other random bits would change half of a lean run's weights
            assert_same(got.cpu(), want)
        else:
            assert_rounded(got, exact(want))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_state_dict_goes_on(stored, device, request, name):
    if name == "zero":
        request.getfixturevalue("one_rank")
    data, _, recorded = stored["optimizers"][name]
    params, state = load(data, device)
    optimizer = OPTIMIZERS[name][1](params)
    optimizer.load_state_dict(state)
    assert_as_recorded(train(name, params, optimizer, range(3, 6)), recorded)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name not in NOT_PICKLED])
def test_a_pickled_optimizer_goes_on(stored, device, name):
    _, data, recorded = stored["optimizers"][name]
    assert_as_recorded(train(name, *load(data, device), range(3, 6)), recorded)


def test_a_checkpoint_of_o2_goes_on(stored):
    data, recorded = stored["o2"]
    model, optimizer = under_o2()
    for part, state in zip((model, optimizer, amp), load(data)):
        part.load_state_dict(state)
    for got, want in zip(train_under_amp(model, optimizer, range(3, 6)), recorded):
        assert_rounded(got, exact(want), F16, operations=1)  # it held the weights, and not their masters
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 64.0, "unskipped": 6}}


def test_pickled_models_compute(stored):
    models, x = {name: load(data) for name, data in stored["models"].items()}, pattern(torch.empty(2, 8), 0)
    wide = exact(x)
    assert_rounded(models["layer_norm"](x), torch.layer_norm(wide, [8]))
    assert_rounded(models["rms_norm"](x), wide / (wide.square().mean(1, keepdim=True) + 1e-5).sqrt())
    assert_same(models["o2"](x), models["o2"][0](x.to(BF16)).float())
    assert_same(models["network_to_half"](x), x.to(F16))
