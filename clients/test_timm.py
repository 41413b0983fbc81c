"""timm's fast-norm switch sends its norms to Apex's functional forms, on any device."""

import pytest
import timm
import torch
from baseline import assert_close, gradients, with_and_without_apogee
from timm import layers
from timm.layers import fast_norm
from timm.utils import ApexScaler

layers.set_fast_norm()

NORMS = {
    "LayerNorm": lambda: layers.LayerNorm(8),
    "LayerNorm without affine": lambda: layers.LayerNorm(8, affine=False),
    "LayerNorm2d": lambda: layers.LayerNorm2d(8),
    "RmsNorm": lambda: layers.RmsNorm(8),
    "RmsNorm without affine": lambda: layers.RmsNorm(8, affine=False),
    "RmsNorm2d": lambda: layers.RmsNorm2d(8),
}


def filled(name):
    norm = NORMS[name]()
    for param in norm.parameters():
        torch.nn.init.uniform_(param, 0.5, 1.5)
    return norm


def run_convnext():
    model = timm.create_model("convnext_atto", num_classes=10, ls_init_value=1.0)
    logits = model(torch.randn(2, 3, 32, 32))
    torch.nn.functional.cross_entropy(logits, torch.tensor([1, 7])).backward()
    return fast_norm.has_apex, (logits.detach(), gradients(model))


def test_convnext_stays_the_same(calls_of):
    calls = calls_of(fast_norm, "fused_layer_norm_affine")
    (found, numbers), (own_found, own_numbers) = with_and_without_apogee(run_convnext)
    assert calls and (found, own_found) == (True, False)
    assert_close(numbers, own_numbers)


def run_norms():
    results, dtypes = {}, {}
    for name in NORMS:
        norm, x = filled(name), torch.randn(2, 8, 3, 8, requires_grad=True)
        y = norm(x)
        y.backward(torch.randn(y.shape))
        results[name] = y.detach(), x.grad, gradients(norm)
        with torch.autocast("cpu"):
            dtypes[name] = norm(x).dtype
    return fast_norm.has_apex_rmsnorm, results, dtypes


def test_each_norm_keeps_its_values_and_its_dtype_under_autocast():
    (found, results, dtypes), (own_found, own_results, own_dtypes) = with_and_without_apogee(run_norms)
    assert (found, own_found) == (True, False)
    assert_close(results, own_results)
    assert dtypes == own_dtypes == dict.fromkeys(NORMS, torch.bfloat16)


@pytest.mark.parametrize("name", ["LayerNorm", "RmsNorm"])
def test_a_norm_scripts(name):
    norm, x = filled(name), torch.randn(3, 8)
    assert_close(torch.jit.script(norm)(x), norm(x))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_scaler_clips_steps_and_saves(level):
    from apex import amp

    model, scaler = torch.nn.Sequential(torch.nn.Linear(8, 8), filled("LayerNorm")), ApexScaler()
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, max_loss_scale=256.0)
    scaler((model(torch.randn(4, 8)).float() - 5).square().mean(), optimizer, clip_grad=0.5)
    after = torch.nn.utils.parameters_to_vector(amp.master_params(optimizer))
    assert (after - before).norm().item() == pytest.approx(0.5, rel=1e-5)
    assert scaler.state_dict() == {"loss_scaler0": {"loss_scale": 256.0, "unskipped": 1}}
    scaler.load_state_dict({"loss_scaler0": {"loss_scale": 32.0, "unskipped": 7}})
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 32
