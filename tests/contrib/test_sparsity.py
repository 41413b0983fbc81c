import copy
import inspect
import itertools
import json
import warnings

import pytest
import torch
from torch import nn

from apex import amp
from apex.contrib.sparsity import ASP, asp, create_mask
from apex.contrib.sparsity.permutation_lib import Permutation
from apex.contrib.sparsity.permutation_search_kernels import accelerated_search_for_good_permutation, sum_after_2_to_4
from apex.optimizers import FusedAdam
from support.compare import BF16, F32, F64, assert_rounded, assert_same, exact, snapshot
from support.machine import DEVICES, needs_half_on_this_device


@pytest.fixture(autouse=True)
def fresh_asp(monkeypatch):
    monkeypatch.setattr(ASP, "_state", asp._State())
    monkeypatch.setattr(Permutation, "_graph_path", None)


def kept(matrix):
    return float(exact(matrix).abs().reshape(-1, 4).topk(2).values.sum())


# Masks


@DEVICES
@pytest.mark.parametrize("shape", [(6,), (3, 7), (2, 8, 2, 1, 3)], ids=str)
def test_each_four_input_channels_keep_their_largest_two(place, shape):
    weight = torch.randn(shape).to(place, BF16)
    mask = create_mask(weight)
    assert (mask.dtype, mask.device) == (BF16, weight.device)
    rows = [
        exact(each).movedim(min(1, len(shape) - 1), -1).flatten(0, -2 if shape[1:] else 0) for each in (weight, mask)
    ]
    for values, chosen in zip(*(each.split(4, -1) for each in rows)):
        assert (chosen.sum(-1) == 2).all()
        assert_same((values.abs() * chosen).sum(-1), values.abs().topk(2).values.sum(-1))


def test_ties_and_nans_still_give_two_of_four():
    assert create_mask(torch.tensor([[0.0, 0, 0, 0], [1, float("nan"), 1, 1]])).tolist() == [[1, 1, 0, 0]] * 2


@DEVICES
def test_the_two_dimensional_patterns(place):
    weight = torch.randn(8, 6, 2)
    masks = [create_mask(weight.to(place), f"m4n2_2d_{name}").cpu() for name in ("best", "greedy")]
    every = torch.tensor(list(itertools.product(sorted(set(itertools.permutations((0.0, 0, 1, 1)))), repeat=4)))
    valid = every[(every.sum(1) == 2).all(1)]
    for row, column, tap in itertools.product((0, 4), (0, 4), (0, 1)):
        block, best, greedy = (each[row : row + 4, column : column + 4, tap] for each in (weight.abs(), *masks))
        assert_same(best, max(valid[:, :, : block.shape[1]], key=lambda mask: float((mask * block).sum())))
        wanted = torch.zeros_like(block)
        for i, j in sorted(itertools.product(*map(range, block.shape)), key=lambda entry: -block[entry]):
            wanted[i, j] = float(wanted[i].sum() < 2 and wanted[:, j].sum() < 2)
        assert_same(greedy, wanted)


# The search


@DEVICES
def test_the_search_spreads_large_columns_over_the_groups(place):
    matrix = torch.rand(8, 136) + 1
    matrix[:, 68:] *= 1e-3
    order = accelerated_search_for_good_permutation(matrix.to(place))
    assert sorted(order) == list(range(136)) and order == accelerated_search_for_good_permutation(matrix.numpy())
    assert sum_after_2_to_4(matrix[:, order]) == pytest.approx(float(exact(matrix[:, :68]).sum()))


def test_no_swap_improves_on_a_small_search():
    matrix = torch.randn(6, 12, dtype=F64)
    best = matrix[:, accelerated_search_for_good_permutation(matrix)]
    assert kept(best) > kept(matrix)
    for i, j in itertools.combinations(range(12), 2):
        swapped = best.clone()
        swapped[:, [i, j]] = best[:, [j, i]]
        assert kept(swapped) <= kept(best) + 1e-5


# Permutation


class Network(nn.Module):
    """Its `forward` is one of the functions below."""

    def __init__(self, **layers):
        super().__init__()
        for name, layer in layers.items():
            setattr(self, name, layer)


def network(forward, **layers):
    return type("Made", (Network,), {"forward": forward})(**layers)


def conv(inputs=16, **options):
    return nn.Conv2d(inputs, 16, 3, padding=1, **options)


def linear():
    return nn.Linear(16, 16)


def residual(self, x):
    x = self.norm(self.stem(x)).relu()
    x = x + self.mix(nn.functional.gelu(self.depthwise(self.inner(x))))
    x = self.pool(x)
    return self.head(x.view(x.shape[0], -1))


def two_heads(self, x):
    return self.c(self.a(x).flatten(1)) + self.b(self.a(x)).sum()


def stashing(self, x):
    self.features = self.a(x)
    return self.b(self.features)


def tied():
    model = nn.Sequential(linear(), linear(), nn.Tanh(), linear(), linear())
    model[3].weight = model[1].weight
    return model


def sharing_memory():
    model = tied()
    model[3].weight = nn.Parameter(model[1].weight.data)
    return model


def hooked():
    model = nn.Sequential(linear(), linear(), linear())
    model[0].register_forward_hook(lambda module, inputs, y: y * torch.arange(16, device=y.device))
    return model


def pair(forward):
    return lambda: network(forward, a=linear(), b=linear())


IMAGES, ROWS = (2, 16, 4, 4), (2, 16, 16)
# name: (the model, its input's shape, the weights whose input channels can be permuted)
MODELS = {
    "residual": (
        lambda: network(
            residual, stem=conv(), norm=nn.BatchNorm2d(16), inner=conv(), depthwise=conv(groups=16), mix=conv(),
            pool=nn.AdaptiveAvgPool2d(1), head=linear(),
        ),
        IMAGES,
        "head inner mix",
    ),
    "flattened": (
        lambda: network(two_heads, a=conv(), b=conv(), c=nn.Linear(256, 8)),
        IMAGES,
        "b c",
    ),
    "layer norm": (lambda: nn.Sequential(linear(), nn.LayerNorm(16), nn.ReLU(), linear()), ROWS, "3"),
    "norm of another axis": (lambda: nn.Sequential(linear(), nn.BatchNorm1d(16), linear()), ROWS, ""),
    "linear on a convolution": (lambda: nn.Sequential(nn.Conv1d(16, 16, 1), linear()), ROWS, ""),
    "pool over the channels": (lambda: nn.Sequential(linear(), nn.MaxPool1d(3, 1, 1), linear()), ROWS, ""),
    "groups": (lambda: nn.Sequential(conv(), conv(groups=2), conv(), nn.GroupNorm(4, 16), conv()), IMAGES, ""),
    "tied": (tied, ROWS, "3 4"),
    "sharing memory": (sharing_memory, ROWS, ""),
    "hooked": (hooked, ROWS, "2"),
    "added to the input": (pair(lambda s, x: s.b(s.a(x) + x)), ROWS, ""),
    "times a constant": (pair(lambda s, x: s.b(s.a(x) * torch.arange(16.0).to(x))), ROWS, ""),
    "weight read directly": (pair(lambda s, x: s.b(s.a(x)) + s.a.bias), ROWS, ""),
    "only in training": (pair(lambda s, x: s.b(s.a(x)) + (s.a(x) if s.training else 0)), ROWS, ""),
    "only by default": (pair(lambda s, x, y=None: s.b(s.a(x)) + (s.a(x) if y is None else y)), ROWS, ""),
    "stashed": (pair(stashing), ROWS, ""),
}  # fmt: skip


def keep_all(param):
    return torch.ones_like(param, dtype=torch.bool)


@DEVICES
@pytest.mark.parametrize("name", MODELS)
def test_permuting_leaves_the_function_alone(place, name):
    build, shape, permutable = MODELS[name]
    model, x = build(), torch.randn(shape, dtype=F64, device=place)
    if name == "sharing memory":
        x = x.float().cpu()  # moving the model would untie it
    for tensor in model.to(x).state_dict().values():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5)
    wanted, state = exact(model(x)), torch.get_rng_state()
    ASP.init_model_for_pruning(model, keep_all, 0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The channels keep their order")
        ASP.compute_sparse_masks()
    assert torch.equal(state, torch.get_rng_state())
    assert sorted(Permutation.get_permutation_stats()[0]) == [f"{each}.weight" for each in permutable.split()]
    assert_rounded(model(x), wanted, operations=64)


@pytest.mark.parametrize(
    "forward, reason",
    [(lambda s, x: s.b(s.a(x)) if x.sum() > 0 else x, "cannot trace"), (lambda s, x: s.a(x), "does not use b.weight")],
)
def test_a_model_that_cannot_be_followed_is_pruned_in_its_own_order(forward, reason):
    model = pair(forward)()
    before = snapshot(model.b.weight)
    ASP.init_model_for_pruning(model, verbosity=0)
    with pytest.warns(UserWarning, match=reason):
        ASP.compute_sparse_masks()
    assert_same(model.b.weight, before * create_mask(before))


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8)).double()


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().sum().backward()
    optimizer.step()


def test_the_optimizers_state_is_permuted_too():
    model, x = mlp(), torch.randn(4, 16, dtype=F64)
    twin = copy.deepcopy(model)
    runs = [(each, FusedAdam(each.parameters(), 0.01)) for each in (model, twin)]
    ASP.init_model_for_pruning(model, keep_all, 0)
    ASP.init_optimizer_for_pruning(runs[0][1])
    for _ in range(2):
        ASP.compute_sparse_masks()
        for run in runs:
            step(*run, x)
    assert not torch.allclose(model[2].weight, twin[2].weight)
    assert_rounded(model(x), exact(twin(x)), operations=64)


def test_state_that_cannot_be_permuted_stops_the_permutation():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.state[model[2].weight]["columns"] = torch.zeros(32)
    with pytest.warns(UserWarning, match="optimizer already has state"):
        ASP.prune_trained_model(model, optimizer)
    assert ASP.is_sparsity_enabled()


# ASP


@DEVICES
def test_pruning_keeps_more_for_permuting_and_training_keeps_the_zeros(place, tmp_path):
    model, x = mlp(), torch.randn(4, 16, dtype=F64, device=place)
    unpermuted, wanted = kept(model[2].weight), exact(model(x.cpu()))
    ASP.init_model_for_pruning(model, verbosity=0, allow_recompute_mask=True)
    ASP.set_permutation_saving_params(True, True, str(tmp_path))
    optimizer = torch.optim.SGD(model.to(place).parameters(), 0.01, momentum=0.9)
    ASP.init_optimizer_for_pruning(optimizer)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(2):
        ASP.compute_sparse_masks()
        assert float(model[2].weight.detach().abs().sum()) > unpermuted
    assert "output" in json.loads((tmp_path / "model_offline_permutation_graph.json").read_text())
    ASP.restore_pruned_weights()
    assert_rounded(model(x), wanted)
    step(model, optimizer, x)
    ASP.compute_sparse_masks()
    zeros = model[2].weight == 0
    step(model, optimizer, x)
    scheduler.step()
    assert torch.equal(model[2].weight == 0, zeros) and (zeros.view(-1, 4).sum(1) == 2).all()


def test_which_layers_are_pruned():
    class Wider(nn.Linear):
        pass

    layers = [Wider(16, 8), nn.Conv3d(16, 8, 1), nn.Linear(8, 8).bfloat16(), nn.Embedding(8, 16), nn.Bilinear(16, 1, 8)]
    model, whitelist = nn.Sequential(*layers), [nn.Linear, nn.Conv3d]
    with pytest.raises(AssertionError, match="Bilinear.*custom_layer_dict"):
        ASP.init_model_for_pruning(model, whitelist=[nn.Bilinear])
    with pytest.raises(ValueError, match="no pattern 'm4n1'"):
        ASP.init_model_for_pruning(model, "m4n1")
    assert ASP.already_init_asp_model() is False
    custom = {nn.Embedding: ["weight"]}
    ASP.init_model_for_pruning(model, "m4n2_2d_greedy", 0, whitelist, custom_layer_dict=custom, allow_permutation=False)
    ASP.compute_sparse_masks()
    assert [name for name, _ in model.named_buffers()] == [f"{index}.__weight_mma_mask" for index in (0, 1, 3)]
    assert ASP.is_sparsity_enabled() and ASP.already_init_asp_model() and len(whitelist) == 2


@needs_half_on_this_device
def test_masters_do_not_bring_pruned_weights_back():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x = mlp().to(device, F32), torch.randn(4, 16, device=device)
    optimizer = FusedAdam(model.parameters(), 0.01)
    ASP.prune_trained_model(model, optimizer)
    assert "grad_scaler" in inspect.signature(optimizer.step).parameters
    model, optimizer = amp.initialize(model, optimizer, opt_level="O2", loss_scale=8.0, verbosity=0)
    before = model[2].weight.detach().clone()
    for _ in range(2):
        optimizer.zero_grad()
        with amp.scale_loss(model(x).square().sum(), optimizer) as loss:
            loss.backward()
        optimizer.step()
    assert torch.equal(model[2].weight == 0, before == 0) and not torch.equal(model[2].weight, before)
