"""Megatron Core without Transformer Engine takes its norms, softmax and optimizers from Apex."""

from pathlib import Path

import pytest
import torch
from baseline import assert_close, without_apogee
from megatron.core import optimizer, parallel_state
from megatron.core.fusions.fused_layer_norm import FusedLayerNorm
from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import clip_grads
from megatron.core.transformer import TransformerConfig, transformer_block
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import attention_mask_func


def configured(**options):
    return TransformerConfig(
        num_layers=1, hidden_size=32, num_attention_heads=4, use_cpu_initialization=True, **options
    )


def final_norm_of_a_gpt(normalization):
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel()
    spec = get_gpt_layer_local_spec(normalization=normalization)
    return type(GPTModel(configured(normalization=normalization), spec, 64, 16).decoder.final_layernorm)


def final_norm_in_a_new_process(rendezvous):
    torch.distributed.init_process_group("gloo", init_method=rendezvous.as_uri(), rank=0, world_size=1)
    return final_norm_of_a_gpt("RMSNorm")


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("lean", [False, True])
def test_its_layer_norm_matches_torchs(persistent, lean):
    norm = FusedLayerNorm(configured(persist_layer_norm=persistent, memory_efficient_layer_norm=lean), 1024)
    assert norm.persist_layer_norm is persistent
    for param in norm.parameters():
        torch.nn.init.uniform_(param, 0.5, 1.5)
    x, dy = torch.randn(3, 2, 1024, requires_grad=True), torch.randn(3, 2, 1024)
    leaves = x, norm.weight, norm.bias
    got, want = norm(x), torch.layer_norm(x.double(), [1024], norm.weight.double(), norm.bias.double()).float()
    assert got._base is None
    assert_close([got, *torch.autograd.grad(got, leaves, dy)], [want, *torch.autograd.grad(want, leaves, dy)])


def test_a_gpt_builds_and_gets_the_fused_optimizers(one_rank):
    from apogee.optim import FusedAdam, FusedSGD

    assert final_norm_of_a_gpt("LayerNorm") is FusedLayerNorm
    assert (optimizer.Adam, optimizer.SGD) == (FusedAdam, FusedSGD)


def test_an_rms_norm_gpt_trips_megatrons_own_assertion_as_it_does_with_apex(one_rank, tmp_path):
    assert without_apogee(final_norm_in_a_new_process, tmp_path / "rendezvous") is torch.nn.RMSNorm
    with pytest.raises(AssertionError, match=r"\(RMSNorm\) is not supported in FusedLayerNorm"):
        final_norm_of_a_gpt("RMSNorm")


def test_the_cure_for_an_rms_norm_gpt(one_rank, monkeypatch):
    monkeypatch.setattr(transformer_block, "LayerNormImpl", transformer_block.LayerNormImpl)  # to undo the cure
    page = (Path(__file__).parents[1] / "docs" / "compatibility.md").read_text("utf-8")
    exec(page.split("```py\n")[1].split("```")[0], {})
    assert final_norm_of_a_gpt("RMSNorm") is torch.nn.RMSNorm


@pytest.mark.parametrize("masking", ["causal", "padded", "none"])
def test_its_fused_softmax_matches_its_unfused_one(masking):
    x, dy = torch.randn(2, 2, 4, 32, 32, dtype=torch.bfloat16)
    mask = {
        "causal": torch.ones(1, 1, 32, 32, dtype=torch.bool).triu(1),
        "padded": (torch.arange(32) >= torch.tensor([20, 27]).view(2, 1, 1, 1)).repeat(1, 1, 32, 1),
        "none": None,
    }[masking]
    kind = AttnMaskType.causal if masking == "causal" else AttnMaskType.padding
    results = []
    for fused in (True, False):
        softmax = FusedScaleMaskSoftmax(False, True, kind, fused, attention_mask_func, True, 0.5)
        assert softmax.is_kernel_available(mask, *x.shape) is fused
        y = softmax(x.requires_grad_(), mask)
        results.append([y, *torch.autograd.grad(y, x, dy)])
    for got, want in zip(*results):
        assert got.dtype is want.dtype
        assert (got - want).abs().max() <= torch.finfo(torch.bfloat16).eps * want.abs().max()


def test_the_norm_and_the_scaling_of_its_clipping():
    import amp_C

    assert clip_grads.l2_norm_impl is amp_C.multi_tensor_l2norm
    grads, flag = [torch.tensor([3.0, 4.0]), torch.tensor([[12.0]])], torch.zeros(1, dtype=torch.int)
    norm, _ = clip_grads.multi_tensor_applier(clip_grads.l2_norm_impl, flag, [grads], False)
    clip_grads.multi_tensor_applier(clip_grads.multi_tensor_scale_impl, flag, [grads, grads], 0.5)
    assert (norm.tolist(), [grad.tolist() for grad in grads]) == ([13], [[1.5, 2], [[6]]])
