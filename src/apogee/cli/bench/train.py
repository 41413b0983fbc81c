"""Whole training steps of a GPT that is made of torch's own layers."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

import apogee
from apogee import amp, optim
from apogee._runtime.versions import TORCH
from apogee.cli.bench.job import Call, Job

SIZES = {"124M": (12, 768, 50304), "tiny": (2, 128, 256)}  # layers, width, vocabulary
_RATE = 1e-4


class _Gpt(nn.Module):
    def __init__(self, layers: int, width: int, vocabulary: int) -> None:
        super().__init__()
        options: Any = dict(dropout=0.0, activation=nn.GELU(), batch_first=True, norm_first=True)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, **options) for _ in range(layers)
        )
        self.tokens, self.norm = nn.Embedding(vocabulary, width), nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, batch: Tensor, future: Tensor) -> Tensor:
        x = self.tokens(batch[:, :-1])
        for layer in self.layers:
            x = layer(x, future, is_causal=True)
        return nn.functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), batch[:, 1:].flatten())


def training_step(model: nn.Module, loss_of: Callable[[], Tensor], is_ours: bool, capturable: bool = False) -> Call:
    """Clip to 1 and AdamW, under bfloat16 autocast on a GPU. Ours is the one-pass step, and torch's is fused."""
    params = [param for param in model.parameters() if param.requires_grad]
    kind: Any = functools.partial(optim.AdamW, max_grad_norm=1.0) if is_ours else torch.optim.AdamW
    optimizer, on_gpu = kind(params, lr=_RATE, fused=True, capturable=capturable), params[0].is_cuda

    def step() -> Tensor:
        with torch.autocast(params[0].device.type, torch.bfloat16, on_gpu, cache_enabled=not capturable):
            loss = loss_of()
        loss.backward()
        if not is_ours:
            nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _float16_step(model: nn.Module, loss_of: Callable[[], Tensor], level: str | None) -> Call:
    """amp's, or with no level that of autocast and GradScaler."""
    params = list(model.parameters())
    if level is None:
        optimizer: Any = torch.optim.AdamW(params, lr=_RATE, fused=True)
        scaler = torch.amp.GradScaler()
    else:
        amp.register_half_function(nn.functional, "gelu")  # as autocast leaves it
        optimizer = amp.initialize(model, optim.FusedAdam(params, lr=_RATE), opt_level=level, verbosity=0)[1]

    def step() -> None:
        if level is None:
            with torch.autocast("cuda", torch.float16):
                loss = loss_of()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            with amp.scale_loss(loss_of(), optimizer) as scaled:
                scaled.backward()
            optimizer.step()
        optimizer.zero_grad()

    return step


def _as_graph(step: Call) -> Call:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()

    def replay(keeping_the_model_alive: Call = step) -> None:
        graph.replay()

    return replay


def setup(contender: str, size: str, batch: int, length: int, device: torch.device) -> Call:
    with device:
        model: Any = _Gpt(*SIZES[size])
        inputs = torch.randint(SIZES[size][2], (batch, length + 1)), torch.full((length, length), -torch.inf).triu(1)
    if contender.endswith(("O1", "O2", "float16")):
        return _float16_step(model, lambda: model(*inputs), contender[-2:] if "apogee" in contender else None)
    if "lean" in contender:
        model.bfloat16()
    if "apogee" in contender:
        apogee.patch(model, head=model.head)
    if "compile" in contender:
        model.compile(dynamic=False)
    step = training_step(model, lambda: model(*inputs), "apogee" in contender, "graph" in contender)
    return _as_graph(step) if "graph" in contender else step


def jobs(device: torch.device) -> Iterator[Job]:
    def job(name: str, size: str, batch: int, length: int, *contenders: str, **options: Any) -> Job:
        setups = {who: functools.partial(setup, who, size, batch, length, device) for who in contenders}
        return Job(f"{name}-gpt-{size}", f"{batch}x{length}", 0, setups, whole_step=True, **options)

    if TORCH < (2, 4):
        return
    if device.type != "cuda":
        yield job("train", "tiny", 16, 64, "apogee", "torch")
        return
    yield job("train", "124M", 2, 1024, "apogee", "apogee, lean", "torch", "apogee, graph", "torch, graph", calls=5)
    compiled = ("apogee, torch.compile", "torch.compile")
    yield job("train", "124M", 32, 1024, "apogee", "apogee, lean", "torch", *compiled, calls=2, alone=True)
    yield job("train-amp", "124M", 8, 1024, "apogee, O1", "apogee, O2", "torch, float16", calls=5, alone=True)
