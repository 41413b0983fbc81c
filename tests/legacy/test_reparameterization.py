import copy
import io

import pytest
import torch
from torch import nn

from apex.reparameterization import apply_weight_norm, remove_weight_norm
from support.compare import F16, F64, assert_rounded, assert_same, exact
from support.machine import DEVICES, TORCH


def names(module):
    return [name for name, _ in module.named_parameters()]


@DEVICES
@pytest.mark.parametrize("dim, torchs_dim", [(0, 0), (1, 1), (-1, 2), (None, None)])
def test_it_is_torchs_weight_norm_also_after_a_load_and_an_evaluation(place, dim, torchs_dim):
    ours = apply_weight_norm(nn.Conv1d(3, 2, 4), dim=dim).to(place, F64)
    theirs = nn.utils.weight_norm(nn.Conv1d(3, 2, 4).double(), dim=torchs_dim)
    theirs.weight_g.data.uniform_(1, 2)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 6, dtype=F64)
    with torch.no_grad():
        assert_rounded(ours(x.to(place)), theirs(x))
    ours(x.to(place)).square().sum().backward()
    theirs(x).square().sum().backward()
    for got, want in zip(ours.parameters(), theirs.parameters()):
        assert_rounded(got.grad, want.grad)


def test_a_float16_norm_is_taken_in_float32():
    layer = apply_weight_norm(nn.Linear(4, 2))
    layer.weight_v.data.fill_(6e4)
    layer.weight_g.data.fill_(3)
    assert_same(remove_weight_norm(layer.to(F16)).weight, torch.full((2, 4), 1.5, dtype=F16))


def test_weights_of_modules_that_are_never_called_train():
    model, x = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0).double(), torch.randn(3, 2, 4, dtype=F64)
    wanted = exact(model(x))
    optimizer = torch.optim.SGD(apply_weight_norm(model).parameters(), 0.1)
    assert_rounded(model(x), wanted)
    for _ in range(2):
        optimizer.zero_grad()
        model(x)[..., 0].sum().backward()
        optimizer.step()
    wanted = exact(model(x))
    assert_rounded(remove_weight_norm(model)(x), wanted)


def test_each_parameter_is_wrapped_once_and_stays_frozen_or_tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 5, bias=False))
    model[2].weight = model[0].weight
    model.register_buffer("table", torch.ones(2, 2))
    apply_weight_norm(apply_weight_norm(model))
    assert names(model) == ["0.weight", "1.bias", "1.weight_g", "1.weight_v", "2.weight_g"]
    assert not any(param.requires_grad for param in model[1].parameters())
    with pytest.raises(ValueError, match="reparameterized already"):
        apply_weight_norm(model, "1.weight")
    assert remove_weight_norm(model, remove_all=True) is remove_weight_norm(model, "1.weight") is model
    assert names(model[1]) == ["bias", "weight"] and not model[1].weight.requires_grad
    assert not model[1]._forward_pre_hooks and model[2]._forward_pre_hooks


def test_copies_compute_their_own_weights():
    model, x, file = apply_weight_norm(nn.Linear(3, 2, bias=False)), torch.randn(1, 3), io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), **({"weights_only": False} if TORCH >= (1, 13) else {}))
    for twin in (copy.deepcopy(model), loaded):
        twin.weight_g.data *= 2
        assert_same(twin(x), 2 * model(x))
