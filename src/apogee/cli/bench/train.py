"""Whole training steps. The example's own code takes them, for its GPT and for the models of transformers."""

from __future__ import annotations

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor, nn

import apogee
from apogee._runtime.versions import TORCH
from apogee.cli.bench.job import Call, Job, installed
from apogee.nn import FusedRMSNorm

# The example's options for each contender. All but the lean one compute in the same precision.
_CONTENDERS = {
    "apogee": [],
    "apogee, float32 weights": ["--float32-weights"],
    "apogee, lean": ["--lean"],
    "torch": ["--baseline"],
    "apogee, torch.compile": [],
    "torch.compile": ["--baseline"],
    "apogee, graph": ["--graph"],
    "torch, graph": ["--baseline", "--graph"],
}
_T5 = dict(d_model=512, d_ff=2048, num_layers=6, num_heads=8, vocab_size=32128)  # t5-small: 60M parameters
_LLAMA = dict(  # 156M parameters
    hidden_size=1024, intermediate_size=2816, num_hidden_layers=8, num_attention_heads=16, num_key_value_heads=4,
    vocab_size=32000,
)  # fmt: skip


@functools.lru_cache(maxsize=None)
def _example() -> Any:
    package = Path(apogee.__file__).parent
    path = package / "examples" / "train_gpt.py"  # where setup.py puts it; an editable install has it in the clone
    path = path if path.exists() else package.parents[1] / "examples" / path.name
    spec: Any = importlib.util.spec_from_file_location("_apogee_train_gpt", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # torch.compile looks it up by name
    spec.loader.exec_module(module)
    return module


class _Transformer(nn.Module):
    """A model of transformers with the example's interface, and with our norms and loss or with torch's fused ones."""

    def __init__(self, kind: str, config: str, sizes: dict[str, Any], baseline: bool) -> None:
        super().__init__()
        library = importlib.import_module("transformers")
        self.inner = getattr(library, kind)(getattr(library, config)(use_cache=False, **sizes))
        self.baseline, self.mean_loss = baseline, _example().mean_loss
        norm: Any = nn.RMSNorm if baseline else FusedRMSNorm
        for parent in list(self.inner.modules()):
            for name, child in parent.named_children():
                if hasattr(child, "variance_epsilon"):
                    setattr(parent, name, norm(child.weight.shape, eps=child.variance_epsilon))

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        decoder = {"decoder_input_ids": tokens} if self.inner.config.is_encoder_decoder else {}
        return self.mean_loss(self.inner(tokens, **decoder).logits.flatten(0, 1), targets.flatten(), self.baseline)


def _gpt(size: str, baseline: bool) -> nn.Module:
    return _example().GPT(_example().SIZES[size], baseline)


class _Model(NamedTuple):
    name: str
    build: Callable[[bool], nn.Module]  # takes whether it is the baseline
    vocabulary: int
    length: int
    batches: tuple[int, ...]
    graphed_batch: int = 0  # a graph saves host time, which matters at a small batch


def _models(device: torch.device) -> Iterator[_Model]:
    if device.type != "cuda":
        yield _Model("gpt-tiny", functools.partial(_gpt, "tiny"), 256, 64, (16,))
        return
    yield _Model("gpt-124M", functools.partial(_gpt, "124M"), 50304, 1024, (2, 32), graphed_batch=2)
    if installed("transformers"):
        t5 = functools.partial(_Transformer, "T5ForConditionalGeneration", "T5Config", _T5)
        yield _Model("t5-60M", t5, _T5["vocab_size"], 256, (4, 128))
        llama = functools.partial(_Transformer, "LlamaForCausalLM", "LlamaConfig", _LLAMA)
        yield _Model("llama-156M", llama, _LLAMA["vocab_size"], 1024, (2, 32))


def _setup(model: _Model, batch: int, contender: str, device: torch.device) -> Call:
    args = _example().parse_arguments(_CONTENDERS[contender])
    with device:
        network: Any = model.build(args.baseline)
    if "compile" in contender:
        network = torch.compile(network, dynamic=False)
    _, step = _example().set_up(network, 1e-4, args, device)
    return functools.partial(step, torch.randint(model.vocabulary, (batch, model.length + 1), device=device))


def jobs(device: torch.device) -> Iterator[Job]:
    for model in _models(device) if TORCH >= (2, 4) else ():
        for batch in model.batches:
            names = list(_CONTENDERS) if device.type == "cuda" else ["apogee", "torch"]
            if batch != model.graphed_batch:
                names = [name for name in names if "graph" not in name]
            setups = {name: functools.partial(_setup, model, batch, name, device) for name in names}
            yield Job(f"train-{model.name}", f"{batch}x{model.length}", 0, setups, whole_step=True)
