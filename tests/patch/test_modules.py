"""What `patch` changes, and what it leaves alone, on plain torch models. clients/test_patch.py has transformers'."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize, prune

import apogee
from support.compare import BF16, F32, F64, assert_rounded, assert_same, exact
from support.machine import needs_torch, needs_torchscript
from support.norms import filled, results


class Norm(nn.Module):
    def __init__(self, formula, eps=1e-3):
        super().__init__()
        self.weight, self.variance_epsilon, self.formula = nn.Parameter(torch.ones(16)), eps, formula

    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, F32))
        normal = wide * (wide.square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()
        return self.formula(normal, self.weight, x)


def like_llama(normal, weight, x):
    return weight * normal.to(x.dtype)


def like_gemma(normal, weight, x):
    return (normal * (1 + weight)).to(x.dtype)


class Gated(nn.Module):
    def __init__(self, activation, fused=False, between=None):
        super().__init__()
        self.w3, self.w2 = nn.Linear(16, 24 * (1 + fused)), nn.Linear(24, 16)
        self.w1, self.act, self.between = None if fused else nn.Linear(16, 24), activation, between or nn.Identity()

    def forward(self, x):
        gate, up = self.w3(x).chunk(2, -1) if self.w1 is None else (self.w1(x), self.w3(x))
        return self.w2(self.between(self.act(gate) * up))


def apply_rotary(query, key, cos, sin):
    return tuple(
        x * cos[:, None] + torch.cat([-x[..., x.shape[3] // 2 :], x[..., : x.shape[3] // 2]], -1) * sin[:, None]
        for x in (query, key)
    )


def decorated(function):
    @functools.wraps(function)
    def wrapper(self, x):
        return 2 * function(self, x)

    return wrapper


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 24)

    @decorated
    def forward(self, x):
        heads, angles = self.project(x).view(2, 3, 3, 8).transpose(1, 2), x[:, :, :8].detach()
        query, key = apply_rotary(heads[:, :2], heads[:, 2:], angles.cos(), angles.sin())
        return (query * key).transpose(1, 2).flatten(2)


SERVED = {
    "layer_norm": lambda: nn.LayerNorm(16),
    "bare_layer_norm": lambda: nn.LayerNorm((3, 16), elementwise_affine=False),
    "llama": lambda: Norm(like_llama),
    "gemma": lambda: Norm(like_gemma),
    "swiglu": lambda: Gated(nn.SiLU()),
    "geglu_from_halves": lambda: Gated(functional.gelu, fused=True),
    "rotary": Attention,
}
OTHERS = {
    "another_offset": lambda: Norm(lambda normal, weight, x: normal * (0.5 + weight)),
    "a_clamp": lambda: Norm(lambda normal, weight, x: (normal * weight).clamp(-6e3, 6e3)),
    "a_detached_part": lambda: Norm(lambda normal, weight, x: normal.detach() * weight + 0 * x),
    "relu": lambda: Gated(nn.ReLU()),
    "dropout": lambda: Gated(nn.SiLU(), between=nn.Dropout(0.1)).eval(),
    "a_rare_dropout": lambda: Gated(lambda x: functional.dropout(functional.silu(x), 1e-5)),
    "a_far_clamp": lambda: Gated(lambda x: functional.silu(x.clamp(max=100))),
}


@pytest.mark.parametrize("name", SERVED)
def test_a_patched_module_gives_what_its_own_code_gives(device, name):
    stock, (x, dy) = filled(SERVED[name](), "cpu", F64), torch.randn(2, 2, 3, 16, dtype=F64)
    patched = copy.deepcopy(stock).to(device)
    assert apogee.patch(patched).applied == [""]
    for got, want in zip(results(patched, x.to(device), dy.to(device)), results(stock, x, dy)):
        assert_rounded(got, want.detach(), operations=64)


@pytest.mark.parametrize("rows, node", [(3, "NativeLayerNormBackward0"), (2**19, "LayerNormBackward")])
def test_torchs_layer_norm_keeps_only_small_inputs(gpu, monkeypatch, rows, node):
    monkeypatch.delenv("APOGEE_BACKEND")
    module, x = nn.LayerNorm(32).to(gpu), torch.randn(rows, 32, device=gpu)
    apogee.patch(module)
    assert type(module(x).grad_fn).__name__ == node
    assert_rounded(module(x), functional.layer_norm(exact(x), [32]))


def test_rotary_runs_our_op_through_a_decorator_and_leaves_the_class_alone(kernels):
    def operators(module):
        waiting, names = [module.to(kernels)(torch.randn(2, 3, 16, device=kernels)).grad_fn], set()
        for node in waiting:
            names.add(type(node).__name__)
            waiting += [each for each, _ in node.next_functions if each is not None]
        return names

    patched = Attention()
    apogee.patch(patched)
    assert "RotaryBackward" in operators(patched) - operators(Attention())


@pytest.mark.parametrize("name", OTHERS)
def test_a_look_alike_is_skipped_with_the_reason(name):
    report = apogee.patch(nn.Sequential(OTHERS[name]()))
    assert (report.applied, report.skipped) == ([], {"0": "it computes something else"})
    assert "1 x *" in str(report) and "skipped: it computes something else" in str(report)


@pytest.mark.parametrize("formula, dtype", [(like_llama, F32), (like_gemma, BF16)])
def test_a_norm_keeps_its_dtype_and_follows_later_changes(device, formula, dtype):
    norm, x = Norm(formula).to(device), torch.randn(3, 16, device=device)
    apogee.patch(norm)
    assert norm(x.to(BF16)).dtype is dtype
    norm.variance_epsilon, norm.weight = 2.0, nn.Parameter(torch.randn(16, device=device))
    assert_rounded(norm(x), exact(Norm.forward(norm, x)))


CHANGES = {
    "pruned_bias": lambda model: prune.l1_unstructured(model[0], "bias", 0.5),
    "parametrized_bias": lambda model: parametrize.register_parametrization(model[0], "bias", nn.Tanh()),
    "another_class": lambda model: setattr(model[0], "__class__", nn.Identity),
    "another_formula": lambda model: setattr(model[2], "formula", like_gemma),
    "another_activation": lambda model: setattr(model[1], "act", torch.relu),
    "another_slope": lambda model: setattr(model[3].between, "negative_slope", 0.5),
    "a_childs_forward": lambda model: setattr(model[3].act, "forward", torch.relu),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_patching_counts(name):
    layers = nn.LayerNorm(16), Gated(functional.silu), Norm(like_llama), Gated(nn.SiLU(), between=nn.LeakyReLU(1.0))
    stock, x = filled(nn.Sequential(*layers), "cpu", F64), torch.randn(3, 16, dtype=F64)
    patched = copy.deepcopy(stock)
    assert apogee.patch(patched).applied == ["0", "1", "2", "3"]
    for model in (stock, patched):
        CHANGES[name](model)
    assert_rounded(patched(x), exact(stock(x)), operations=64)


def test_an_mlp_that_casts_for_its_last_weight():
    class LikeT5(Gated):
        def forward(self, x):
            return self.w2((self.act(self.w1(x)) * self.w3(x)).to(self.w2.weight.dtype))

    mlp, x = LikeT5(nn.SiLU()), torch.randn(3, 16)
    assert apogee.patch(mlp).applied == [""]
    mlp.w2.double()
    assert_same(mlp(x), LikeT5.forward(mlp, x))


def test_norms_that_a_probe_would_mistake_are_skipped():
    loose, planes = Norm(like_llama), Norm(like_llama)
    del loose.weight
    loose.weight, planes.weight = torch.ones(24), nn.Parameter(torch.ones(1, 1, 16))
    assert apogee.patch(nn.Sequential(loose, planes)).skipped == {
        "0": "its tensor 'weight' is no parameter",
        "1": "its weight has the shape [1, 1, 16]",
    }


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_torchscript_is_skipped():
    model, x = nn.Sequential(nn.LayerNorm(16), torch.jit.script(nn.LayerNorm(16))), torch.randn(3, 16)
    wanted, report = model(x), apogee.patch(model)
    assert (report.applied, report.skipped) == (["0"], {"1": "it is TorchScript"})
    assert_rounded(model(x), exact(wanted))


def test_the_check_leaves_no_trace_and_hooks_still_fire():
    model, calls = nn.Sequential(Norm(like_llama), Gated(nn.SiLU(), between=nn.Dropout(0.0))), []
    for module in (model[0], model[1].act, model[1].w2):
        module.register_forward_hook(lambda module, *_: calls.append(module))
    before = [torch.get_rng_state(), copy.deepcopy(model.state_dict())]
    with torch.no_grad():
        assert apogee.patch(model).applied == ["0", "1"]
    assert_same([torch.get_rng_state(), model.state_dict()], before)
    assert not calls and all(each.grad is None for each in model.parameters())
    model(torch.randn(3, 16))
    assert calls == [model[0], model[1].act, model[1].w2]


def test_a_second_call_changes_nothing_and_unpatch_undoes_it():
    model = nn.Sequential(nn.LayerNorm(16), Gated(nn.SiLU()), nn.LayerNorm(16), nn.LayerNorm(16))
    model[3].forward = torch.relu
    before = [dict(vars(each)) for each in model.modules()]
    report = apogee.patch(model, skip=["2"])
    assert report.skipped == {"2": "you asked for that", "3": "something else has replaced its forward"}
    assert apogee.patch(model, skip=["2"]).applied == []
    assert apogee.unpatch(model) == report.applied == ["0", "1"]
    assert [vars(each) for each in model.modules()] == before


def test_copies_and_replicas_use_their_own_weights():
    norm, x = Norm(like_llama), torch.randn(3, 16)
    apogee.patch(norm)
    replica = norm._replicate_for_data_parallel()
    replica.weight = norm.weight.detach().clone()
    wanted, copies = norm(x), [copy.deepcopy(norm), pickle.loads(pickle.dumps(norm)), replica]
    nn.init.zeros_(norm.weight)
    for each in copies:
        assert_rounded(each(x), exact(wanted))
        assert apogee.unpatch(each) == [""]


@needs_torch(2, 0)
def test_meta_weights_and_transforms():
    with torch.device("meta"):
        model = nn.Sequential(Norm(like_gemma), Gated(nn.SiLU()))
        assert apogee.patch(model).applied == ["0", "1"]
    model, x = filled(model.to_empty(device="cpu"), "cpu"), torch.randn(3, 16)
    assert_rounded(torch.func.vmap(model)(x), exact(model(x)), operations=64)


def test_nothing_to_patch_and_bad_arguments():
    model = nn.Linear(2, 2)
    assert str(apogee.patch(model)).startswith("Nothing to patch")
    for error, message, call in [
        (TypeError, "must be a torch.nn.Module", lambda: apogee.patch(print)),
        (ValueError, "'absent', which is not a module", lambda: apogee.patch(model, skip=["absent"])),
        (ValueError, "one of the model's modules", lambda: apogee.patch(model, head=nn.Linear(2, 2))),
    ]:
        with pytest.raises(error, match=message):
            call()
