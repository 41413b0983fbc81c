"""A weight and its master are two views of one value, and shared memory gets every update."""

import pytest
import torch

from apex.optimizers import FusedAdam, FusedSGD
from apogee import optim
from support.compare import BF16, F16, assert_rounded, exact, name_of

SMALL = 2**-14  # which a weight near 1 cannot hold


def weight_of(device, dtype=BF16, size=300):
    return torch.nn.Parameter(torch.ones(size, dtype=dtype, device=device))


def step(optimizer, params):
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()


def through_data(param):
    param.data[5] = 3.0


def through_a_new_tensor(param):
    param.data = param.detach().index_fill(0, torch.tensor([5], device=param.device), 3.0)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=name_of)
@pytest.mark.parametrize("write", [through_data, through_a_new_tensor])
def test_writes_to_either_side_are_kept_and_the_other_bits_too(device, dtype, write):
    param = weight_of(device, dtype)
    optimizer = optim.SGD([param], lr=SMALL, master_weights=True)
    step(optimizer, [param])
    write(param)
    optimizer.state[param]["master_param"].data[200] = -2.0
    step(optimizer, [param])
    want = torch.full((300,), 1 - 2 * SMALL)
    want[5], want[200] = 3 - SMALL, -2 - SMALL
    assert torch.equal(optimizer.state[param]["master_param"].cpu(), want)
    assert torch.equal(param.cpu(), want.to(dtype))


def test_weights_that_swap_places_are_noticed(device):
    param = torch.nn.Parameter(torch.arange(256, device=device).to(BF16))
    optimizer = optim.SGD([param], lr=0.0, master_weights=True)
    step(optimizer, [param])
    param.data.copy_(param.detach().flip(0))
    step(optimizer, [param])
    assert param.tolist() == list(range(255, -1, -1))


def test_frozen_weights_get_no_master(device):
    params = [weight_of(device), weight_of(device).requires_grad_(False)]
    optimizer = FusedAdam(params, master_weights=True)
    step(optimizer, params[:1])
    assert [master is None for master in optimizer.state_dict()["master_params"][0]] == [False, True]


def test_a_master_that_cannot_be_copied_changes_nothing(device):
    saved = FusedAdam([weight_of(device)], lr=0.5, master_weights=True).state_dict()
    saved["master_params"][0][0] = saved["master_params"][0][0].to("meta")
    optimizer = FusedAdam([weight_of(device)], lr=0.25, master_weights=True)
    with pytest.raises(ValueError, match="meta device"):
        optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize(
    "parts", [[(0, 300), (0, 300)], [(0, 200), (100, 300)], [(0, 300), (8, 16), (12, 140)]], ids=str
)
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("masters", [False, True])
def test_shared_memory_gets_the_updates_of_a_plain_loop(device, parts, late, masters):
    def run(kind, dtype, where, **options):
        memory = torch.ones(300, dtype=dtype, device=where)
        params = [torch.nn.Parameter(memory[first:beyond].clone()) for first, beyond in parts]
        optimizer = kind(params, lr=0.0, momentum=0.5, **options)
        for count in range(3):
            if count == late:
                for param, (first, beyond) in zip(params, parts):
                    param.data = memory[first:beyond]
            optimizer.param_groups[0]["lr"] = 0.0 if count == 0 else 0.0625
            step(optimizer, params)
        return memory

    got = run(FusedSGD, F16 if masters else torch.float32, device, master_weights=masters)
    assert_rounded(got, exact(run(torch.optim.SGD, torch.float64, "cpu")))
