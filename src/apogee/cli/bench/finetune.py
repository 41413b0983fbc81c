"""Whole training steps of transformers' models: as they come, patched, with Liger, and compiled."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any, Iterator

import torch

import apogee
from apogee.cli.bench.job import Call, Job, installed
from apogee.cli.bench.train import training_step

_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", *_HEADS, "vocab_size")
MODELS = {  # name: transformers' model type, and the sizes
    "llama-1B": ("llama", (2048, 8192, 16, 32, 8, 64, 128256)),
    "qwen3-1.7B": ("qwen3", (2048, 6144, 28, 16, 8, 128, 151936)),
    "gemma3-1B": ("gemma3_text", (1152, 6912, 26, 4, 1, 256, 262144)),
}


def build(name: str, device: torch.device, with_lora: bool = False) -> Any:
    """With random weights."""
    transformers, (kind, sizes) = importlib.import_module("transformers"), MODELS[name]
    config = transformers.AutoConfig.for_model(
        kind, **dict(zip(_SIZES, sizes)), tie_word_embeddings=True, use_cache=False
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config).train()
        if with_lora:
            peft = importlib.import_module("peft")
            model = peft.get_peft_model(model.bfloat16(), peft.LoraConfig(r=16, target_modules="all-linear"))
    return model


def _with_liger(model: Any, step: Call) -> Call:
    """Liger also replaces globals of transformers, which the other contenders must not get."""
    inner = getattr(model, "get_base_model", lambda: model)()
    names = vars(sys.modules[type(inner).__module__])
    stock = dict(names)
    importlib.import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(inner)
    ligers = dict(names)
    names.update(stock)

    def call() -> Any:
        names.update(ligers)
        try:
            return step()
        finally:
            names.update(stock)

    return call


def setup(contender: str, name: str, with_lora: bool, batch: int, length: int, device: torch.device) -> Call:
    model = build(name, device, with_lora)
    tokens = torch.randint(model.config.vocab_size, (batch, length), device=device)
    if contender == "apogee":
        apogee.patch(model)
    if contender == "torch.compile":
        model.compile(dynamic=False)
    step = training_step(model, lambda: model(tokens, labels=tokens).loss, contender == "apogee")
    return _with_liger(model, step) if contender == "Liger" else step


def jobs(device: torch.device) -> Iterator[Job]:
    def job(name: str, with_lora: bool, batch: int, length: int, *others: str, **options: Any) -> Job:
        contenders = ["apogee", "torch", *(["Liger"] if installed("liger_kernel") else []), *others]
        setups = {who: functools.partial(setup, who, name, with_lora, batch, length, device) for who in contenders}
        return Job(f"finetune-{name}{'-lora' * with_lora}", f"{batch}x{length}", 0, setups, whole_step=True, **options)

    if device.type == "cuda" and installed("transformers"):
        yield job("llama-1B", False, 8, 2048, "torch.compile", calls=1, alone=True)
        yield job("llama-1B", False, 1, 512, calls=3)
        yield job("qwen3-1.7B", False, 4, 2048, calls=1, alone=True)
        yield job("gemma3-1B", False, 4, 2048, calls=1, alone=True)
        if installed("peft"):
            yield job("llama-1B", True, 8, 2048, calls=1, alone=True)
