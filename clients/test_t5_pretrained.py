"""T5 with its published weights writes the same text. This downloads 240 MB from Hugging Face."""

import pytest
import torch
from baseline import with_and_without_apogee
from transformers import AutoTokenizer, T5ForConditionalGeneration

MODEL = "google-t5/t5-small"
PROMPTS = [
    "translate English to German: The house is wonderful.",
    "translate English to French: The train to Lyon leaves at seven, so we have time for a coffee.",
    "summarize: The river rose for three days after the storm. The town closed both bridges and moved the school to "
    "the hall on the hill. Nobody was hurt, and the water had gone from the streets by Sunday.",
]


def generate(dtype):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        T5ForConditionalGeneration.from_pretrained(MODEL, dtype=dtype),
    )
    batch, texts = tokenizer(PROMPTS, return_tensors="pt", padding=True), []
    for beams in (1, 3):
        tokens = model.generate(**batch, max_new_tokens=32, num_beams=beams)
        texts += tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return type(model.encoder.final_layer_norm).__name__, texts


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_text_stays_the_same(dtype):
    (kind, texts), (own_kind, own_texts) = with_and_without_apogee(generate, dtype)
    assert (kind, own_kind) == ("FusedRMSNorm", "T5LayerNorm")
    assert texts[0] == "Das Haus ist wunderbar."
    assert texts == own_texts
