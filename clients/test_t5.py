"""T5 in transformers replaces its own norm with FusedRMSNorm as soon as that imports."""

import copy
import pickle

import pytest
import torch
from baseline import assert_close, gradients, with_and_without_apogee
from transformers import T5Config, T5ForConditionalGeneration

TOKENS = torch.arange(2, 26).view(2, 12)


def small_t5():
    config = T5Config(64, 32, 8, 64, num_layers=2, num_heads=4, dropout_rate=0.0, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config)
    for norm in norms(model):
        torch.nn.init.uniform_(norm.weight, 0.5, 1.5)
    return model


def norms(model):
    return [module for name, module in model.named_modules() if name.endswith("layer_norm")]


def run(model):
    return model(TOKENS, labels=TOKENS.flip(1))


def one_backward():
    model = small_t5()
    loss = run(model).loss
    loss.backward()
    return {type(norm).__name__ for norm in norms(model)}, list(model.state_dict()), (loss.detach(), gradients(model))


def test_the_loss_the_gradients_and_the_keys_stay_the_same():
    (kinds, keys, numbers), (own_kinds, own_keys, own_numbers) = with_and_without_apogee(one_backward)
    assert (kinds, own_kinds) == ({"FusedRMSNorm"}, {"T5LayerNorm"})
    assert keys == own_keys
    assert_close(numbers, own_numbers)


def reloaded_in_float16(folder):
    small_t5().save_pretrained(folder)
    model, dtypes = T5ForConditionalGeneration.from_pretrained(folder, dtype=torch.float16), []
    for norm in norms(model):
        norm.register_forward_hook(lambda module, args, output: dtypes.append((args[0].dtype, output.dtype)))
    return run(model).loss.item(), dtypes


def test_float16_norms_narrow_their_float32_input(tmp_path):
    (loss, dtypes), (own_loss, own_dtypes) = with_and_without_apogee(reloaded_in_float16, tmp_path)
    assert set(dtypes) == {(torch.float16, torch.float16), (torch.float32, torch.float16)}
    assert dtypes == own_dtypes
    assert loss == pytest.approx(own_loss, rel=torch.finfo(torch.float16).eps)


def test_a_norm_scripts_and_has_its_epsilon():
    model, x = small_t5(), torch.randn(3, 32)
    norm = model.encoder.final_layer_norm
    assert norm.variance_epsilon == model.config.layer_norm_epsilon
    assert_close(torch.jit.script(norm)(x), norm.weight * x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_duplicate_gives_the_same_logits(duplicate):
    model = small_t5()
    assert torch.equal(run(duplicate(model)).logits, run(model).logits)
