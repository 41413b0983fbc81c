"""fairseq, on the oldest torch. It subclasses Apex's norm and its Adam, and calls `fused_adam_cuda`."""

import contextlib

import pytest
import torch
from baseline import assert_close, gradients, with_and_without_apogee
from fairseq import utils
from fairseq.modules import layer_norm
from fairseq.optim import adam, fused_adam


def network(norm=torch.nn.LayerNorm):
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), norm(8)), torch.randn(5, 8)
    torch.nn.init.uniform_(model[1].weight, 0.5, 1.5)
    y = model(x)
    (y - x).square().sum().backward()
    return model, y


def test_its_norm_matches_torchs():
    assert layer_norm.has_fused_layernorm
    (model, y), (twin, wanted) = network(layer_norm.FusedLayerNorm), network()
    assert_close([y, gradients(model)], [wanted, gradients(twin)])


def test_a_model_that_holds_its_norm_scripts():
    """fairseq marks the norm's `forward` as unused, so the scripted model can hold it but not call it."""
    model, _ = network(layer_norm.FusedLayerNorm)
    assert_close(torch.jit.script(model).state_dict(), model.state_dict(), 0.0)


def clip():
    model, _ = network()
    return utils.multi_tensor_l2norm_available, (utils.clip_grad_norm_(model.parameters(), 0.5), gradients(model))


def test_its_clipping_stays_the_same():
    (found, numbers), (own_found, own_numbers) = with_and_without_apogee(clip)
    assert (found, own_found) == (True, False) and numbers[0] > 0.5
    assert_close(numbers, own_numbers)


def test_the_norm_as_it_calls_it_on_a_gpu():
    grads, has_inf = [torch.tensor([3.0, 4.0]), torch.tensor([12.0])], torch.zeros(1, 1, dtype=torch.int)
    assert utils.multi_tensor_l2norm(2048 * 32, has_inf, [grads], False)[0].tolist() == [13]


def test_its_newer_adam_tracks_torchs_adamw(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)  # its step enters this even on a CPU
    (model, _), (twin, _) = network(), network()
    for each, build in ((model, fused_adam.FusedAdamV2), (twin, torch.optim.AdamW)):
        optimizer = build(each.parameters(), lr=0.1, weight_decay=0.1)
        for _ in range(3):
            optimizer.step()
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.float16, 1e-3)], ids=str)
def test_the_legacy_adam_that_it_prefers_tracks_its_own_adam(monkeypatch, dtype, tolerance):
    assert fused_adam.get_fused_adam_class() is fused_adam.FusedAdamV1
    if not torch.cuda.is_available():  # it steps a CPU's parameters on the GPU
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, non_blocking: tensor.clone())
    model, twin = network()[0].to(dtype), network()[0].to(dtype)
    options = dict(lr=0.1, eps=0.01)
    fused, plain = fused_adam.FusedAdamV1(model.parameters(), **options), adam.Adam(twin.parameters(), **options)
    for _ in range(3):
        fused.step(grads=[4 * param.grad for param in model.parameters()], scale=torch.tensor(4.0))
        plain.step()
    assert_close(model.state_dict(), twin.state_dict(), tolerance)
