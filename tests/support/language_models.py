"""Tiny models of transformers' families, and the comparison of one with its patched twin."""

import contextlib
import copy

import torch

import apogee

SIZES = dict(
    vocab_size=101, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, head_dim=8, max_position_embeddings=64, pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
EXPERTS = dict(num_experts_per_tok=2, output_router_logits=True)
NORM, MLP, ROTARY, HEAD = "norm", "gated MLP", "rotary", "head and loss"
ALL = {NORM, MLP, ROTARY, HEAD}
# family: (what must be patched, its own options)
FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text", "phi3", "olmo2"], (ALL, {})),
    "gemma2": (ALL, dict(final_logit_softcapping=2.0)),
    "granite": (ALL, dict(logits_scaling=4.0, residual_multiplier=0.5)),
    "cohere": (ALL - {ROTARY}, {}),
    "mixtral": (ALL - {MLP}, dict(EXPERTS, num_local_experts=4)),
    "qwen3_moe": (ALL - {MLP}, dict(EXPERTS, num_experts=4, moe_intermediate_size=16)),
    "gpt2": ({NORM, HEAD}, dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)),
    "bert": ({NORM, HEAD}, dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)),
    "t5": ({NORM, HEAD}, dict(d_ff=48, d_kv=8, dropout_rate=0.0, decoder_start_token_id=0)),
}


def tiny_model(family="llama", device="cpu", **options):
    import transformers

    config = transformers.AutoConfig.for_model(family, **{**SIZES, **FAMILIES[family][1], **options})
    auto = {"bert": "MaskedLM", "t5": "Seq2SeqLM"}.get(family, "CausalLM")
    model = getattr(transformers, "AutoModelFor" + auto).from_config(config)
    for parameter in model.parameters():  # fresh norms are all 1 or 0, which hides their variants
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.to(device).train()


def twins(*args, **options):
    """A model, and a patched copy."""
    stock = tiny_model(*args, **options)
    patched = copy.deepcopy(stock)
    return stock, patched, apogee.patch(patched)


def batch(device="cpu", seed=0):
    tokens = torch.randint(3, 101, (2, 9), generator=torch.Generator().manual_seed(seed)).to(device)
    return dict(input_ids=tokens, labels=tokens.index_fill(1, torch.tensor([0, 3], device=device), -100))


def gradients(model, inputs, dtype=None):
    """The loss, and the gradients by name."""
    model.zero_grad()
    with torch.autocast(inputs["input_ids"].device.type, dtype) if dtype else contextlib.nullcontext():
        loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach(), **{name: p.grad for name, p in model.named_parameters() if p.grad is not None}}


def distance(got, want):
    assert got.keys() == want.keys()
    floor = 1e-3 * max(float(each.norm()) for name, each in want.items() if name != "loss")  # some are only noise
    return {name: float((got[name] - want[name]).norm()) / max(float(want[name].norm()), floor) for name in want}


def assert_alike(got, want, tolerance=2e-5):
    worst = max(distance(got, want).items(), key=lambda pair: pair[1])
    assert worst[1] <= tolerance, worst
