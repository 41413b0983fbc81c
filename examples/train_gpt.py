#!/usr/bin/env python3
"""Train a byte-level GPT on a text file, the way a script written for NVIDIA's Apex would.

With --lean, all in bfloat16 with stochastic rounding. With --graph, each step is one CUDA graph.
On several GPUs or CPU processes: torchrun --nproc-per-node 2 examples/train_gpt.py --parallel ddp
"""

from __future__ import annotations

import argparse
import codecs
import contextlib
import os
import sys
import time
from pathlib import Path
from typing import Callable, ContextManager, NamedTuple, Sequence, Tuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from apex import amp
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam
from apex.parallel import DistributedDataParallel

TORCH = tuple(map(int, torch.__version__.split(".")[:2]))  # torch 1.11 needs pkg_resources to compare its version


class Size(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int
    batch: int
    lr: float
    warm_up: int = 10


SIZES = {
    "tiny": Size(layers=2, heads=4, width=128, context=64, vocabulary=256, batch=16, lr=3e-3),
    "10M": Size(layers=6, heads=6, width=384, context=256, vocabulary=256, batch=32, lr=1e-3, warm_up=100),
    # GPT-2's shape. Bytes use the first 256 tokens; the rest are there so that a step costs what GPT-2's does.
    "124M": Size(layers=12, heads=12, width=768, context=1024, vocabulary=50304, batch=8, lr=3e-4),
}
MAX_GRAD_NORM = 1.0
UNTIMED_STEPS = 3  # they compile kernels, fill caches and capture the graph
AVERAGED_STEPS = 100  # a long run also reports its mean loss over this many


class Block(nn.Module):
    def __init__(self, size: Size, norm: type[nn.Module]) -> None:
        super().__init__()
        width, self.heads = size.width, size.heads
        self.attention_norm, self.mlp_norm = norm(width), norm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
        x = x + self.projection(causal_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if hasattr(F, "scaled_dot_product_attention"):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)
    scores = query @ key.transpose(-1, -2) * query.shape[-1] ** -0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    return scores.masked_fill(future, float("-inf")).softmax(-1) @ value


class GPT(nn.Module):
    def __init__(self, size: Size, baseline: bool) -> None:
        super().__init__()
        self.baseline = baseline
        norm = nn.LayerNorm if baseline else FusedLayerNorm
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Parameter(torch.empty(size.context, size.width))
        self.blocks = nn.Sequential(*(Block(size, norm) for _ in range(size.layers)))
        self.norm = norm(size.width)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The mean loss in predicting `targets`."""
        x = self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]])
        logits = F.linear(self.norm(x), self.tokens.weight).flatten(0, 1)
        return mean_loss(logits, targets.flatten(), self.baseline)


def mean_loss(logits: Tensor, targets: Tensor, baseline: bool) -> Tensor:
    if baseline:
        return F.cross_entropy(logits, targets)
    # No smoothing, and no padding: the default padding index of 0 would leave the zero byte out.
    return SoftmaxCrossEntropyLoss.apply(logits, targets, 0.0, -100).mean()


def read_text(path: Path | None) -> bytes:
    """The text's bytes. Unicode files with a byte-order mark become UTF-8; any other encoding is learnt as it is."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()).encode()
    data = path.read_bytes()
    marks = [(codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32"), (codecs.BOM_UTF8, "utf-8-sig")]
    for mark, encoding in [*marks, (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")]:
        if data.startswith(mark):
            data = data.decode(encoding, errors="replace").encode()
            break
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def parameter_groups(model: nn.Module) -> list[dict]:
    return [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]


Trainer = Tuple[torch.optim.Optimizer, Callable[[Tensor], None]]  # and what turns a loss into an update
Step = Callable[[Tensor], Tensor]  # trains on a batch of tokens, and returns the loss


def apex_trainer(model: nn.Module, lr: float, args: argparse.Namespace, device: torch.device) -> Trainer:
    # Autocast rounds each Linear's weights anew in every step. With masters, the update writes them ready for use.
    masters = uses_bfloat16(args, device) and not (args.lean or args.parallel or args.float32_weights)
    optimizer = FusedAdam(
        parameter_groups(model),
        lr=lr,
        betas=(0.9, 0.95),
        capturable=args.graph,
        master_weights=masters,
        max_grad_norm=MAX_GRAD_NORM,
        state_dtype=torch.bfloat16 if args.lean else None,
    )
    if masters:
        narrow_linear_layers(model)  # after the masters have taken the float32 values
    if args.amp:
        amp.register_half_function(F, "gelu")  # O1's table would widen the model's largest activations, for no gain
        model, optimizer = amp.initialize(model, optimizer, opt_level=args.amp, verbosity=0)

    def learn(loss: Tensor) -> None:
        with amp.scale_loss(loss, optimizer) if args.amp else contextlib.nullcontext(loss) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()

    return optimizer, learn


def narrow_linear_layers(model: nn.Module) -> None:
    """Hold in bfloat16 what autocast would only ever use so. A weight that an embedding shares is not among that."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for module in model.modules():
        if isinstance(module, nn.Linear) and module.weight not in embeddings:
            module.bfloat16()


def baseline_trainer(model: nn.Module, lr: float, args: argparse.Namespace, device: torch.device) -> Trainer:
    options = {"fused": True, "capturable": args.graph} if TORCH >= (2, 4) else {}
    rate = torch.tensor(lr, device=device) if args.graph else lr
    optimizer = torch.optim.AdamW(parameter_groups(model), lr=rate, betas=(0.9, 0.95), **options)
    scaler = torch.amp.GradScaler(device.type) if args.amp else None
    parameters = list(model.parameters())

    def learn(loss: Tensor) -> None:
        if scaler is None:
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
            optimizer.step()
        else:
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM)
            scaler.step(optimizer)
            scaler.update()

    return optimizer, learn


def zero_trainer(model: nn.Module, lr: float) -> Trainer:
    """The optimizer averages the gradients itself, and each rank keeps only its share of the state."""
    megabytes = sum(parameter.numel() for parameter in model.parameters()) * 4 / 2**20
    optimizer = DistributedFusedAdam(parameter_groups(model), lr=lr, betas=(0.9, 0.95), bucket_cap_mb=megabytes / 8)

    def learn(loss: Tensor) -> None:
        loss.backward()
        optimizer.clip_grad_norm(MAX_GRAD_NORM)
        optimizer.step()

    return optimizer, learn


def shard(model: nn.Module, device: torch.device) -> None:
    """FSDP2: each rank keeps only its share of the weights, and gathers one block at a time."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)


def uses_bfloat16(args: argparse.Namespace, device: torch.device) -> bool:
    return not args.amp and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def precision(args: argparse.Namespace, device: torch.device) -> Callable[[], ContextManager]:
    """Without --amp, bfloat16 on GPUs that have it. With it, the baseline is torch's own float16 recipe."""
    if args.amp and args.baseline:
        return lambda: torch.autocast(device.type, dtype=torch.float16)
    if uses_bfloat16(args, device):
        return lambda: torch.autocast("cuda", dtype=torch.bfloat16)
    return contextlib.nullcontext


def set_up(
    model: nn.Module, lr: float, args: argparse.Namespace, device: torch.device
) -> tuple[torch.optim.Optimizer, Step]:
    """Prepare any model that takes tokens and targets, and returns its loss."""
    model.to(device, torch.bfloat16 if args.lean else None)
    if args.parallel == "fsdp":
        shard(model, device)  # before the optimizer, since it replaces the parameters
    if args.parallel == "zero":
        optimizer, learn = zero_trainer(model, lr)
    else:
        optimizer, learn = (baseline_trainer if args.baseline else apex_trainer)(model, lr, args, device)
    if args.parallel == "ddp":
        model = DistributedDataParallel(model)
    casts = precision(args, device)

    def step(batch: Tensor) -> Tensor:
        with casts():
            loss = model(batch[:, :-1], batch[:, 1:])
        learn(loss)
        optimizer.zero_grad(set_to_none=True)
        return loss.detach()

    return optimizer, GraphedStep(step) if args.graph else step


class GraphedStep:
    """Runs a step as it is until its state exists and its kernels are chosen, and from then on as one CUDA graph."""

    def __init__(self, step: Step) -> None:
        self.step, self.calls = step, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self, batch: Tensor) -> Tensor:
        self.calls += 1
        if self.calls < UNTIMED_STEPS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):  # the default stream cannot be captured
                loss = self.step(batch)
            torch.cuda.current_stream().wait_stream(self.stream)
            return loss
        if self.calls == UNTIMED_STEPS:
            self.batch = torch.empty_like(batch)
            with torch.cuda.graph(self.graph, stream=self.stream):  # this records the step, and runs nothing
                self.loss = self.step(self.batch)
        self.batch.copy_(batch)
        self.graph.replay()
        return self.loss.clone()


def schedule(optimizer: torch.optim.Optimizer, peak: float, warm_up: int, step: int) -> None:
    """Rise for `warm_up` steps, hold until the 100th, and then fall as one over the step's root."""
    lr = peak * min((step + 1) / warm_up, 1.0, (max(warm_up, 100) / (step + 1)) ** 0.5)
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(lr)  # in place, where a graph reads it
        else:
            group["lr"] = lr


def train(args: argparse.Namespace, text: bytes, device: torch.device) -> tuple[list[float], float]:
    """Each step's loss, and the seconds that a step takes."""
    size, on_gpu = SIZES[args.size], device.type == "cuda"
    torch.manual_seed(args.seed)
    optimizer, train_on = set_up(GPT(size, args.baseline), size.lr, args, device)
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device).unfold(0, size.context + 1, 1)
    starts = torch.randint(len(windows), (args.steps, args.batch)).to(device)
    if args.parallel:  # the ranks divide the batch that one process would have
        starts = starts.chunk(dist.get_world_size(), dim=1)[dist.get_rank()]

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    losses, first_timed, started = [], min(UNTIMED_STEPS, args.steps - 1), 0.0
    progress = trange(args.steps, unit="step", disable=not is_first_rank())
    for step in progress:
        if step == first_timed:
            started = now()
        schedule(optimizer, size.lr, args.warm_up, step)
        losses.append(train_on(windows[starts[step]].long()))
        if step % 20 == 0:  # reading the loss waits for the GPU
            progress.set_postfix(loss=f"{losses[-1].item():.2f}")
    seconds, history = now() - started, torch.stack(losses).float()
    if args.parallel:
        dist.all_reduce(history.div_(dist.get_world_size()))
    return history.tolist(), seconds / (args.steps - first_timed)


def is_first_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def join_ranks(args: argparse.Namespace) -> torch.device:
    """Join the processes that torchrun started, and return this one's device."""
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"error: --parallel needs a launcher: torchrun --nproc-per-node 2 {' '.join(sys.argv)}")
    if args.baseline or (args.amp and args.parallel != "ddp"):
        sys.exit(f"error: --parallel {args.parallel} does not go with {'--baseline' if args.baseline else '--amp'}")
    if args.parallel == "fsdp" and TORCH < (2, 6):
        sys.exit("error: --parallel fsdp needs torch 2.6 or later")
    batch, ranks, gpus = args.batch, int(os.environ["WORLD_SIZE"]), torch.cuda.device_count()
    if batch % ranks:
        sys.exit(f"error: {ranks} ranks cannot divide a batch of {batch} evenly")
    if 0 < gpus < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        sys.exit(f"error: more processes than the {gpus} GPU(s) here; set CUDA_VISIBLE_DEVICES= to train on the CPU")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus else "gloo")
    return device


def leave_ranks(device: torch.device) -> None:
    dist.barrier()
    if device.type == "cpu":  # a thread of gloo's that frees its last tensor while Python shuts down aborts or hangs
        sys.stdout.flush()
        os._exit(0)
    dist.destroy_process_group()


def describe_backend(args: argparse.Namespace, device: torch.device) -> str:
    import apogee  # only to report: the training itself knows nothing but apex

    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    if args.parallel:
        where += f", {args.parallel} over {dist.get_world_size()} rank(s)"
    return f"backend: {'plain PyTorch' if args.baseline else apogee.backend(device)}, on {where}"


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="in any encoding; default: Python's own manual")
    parser.add_argument("--steps", type=int, default=40, metavar="N")
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--batch", type=int, metavar="N", help="sequences in a step; default: 16, 32 or 8, by size")
    parser.add_argument("--warm-up", type=int, metavar="N", help="steps of rising rate; default: 10, or 100 at 10M")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the initial weights and the batches")
    parser.add_argument("--lean", action="store_true", help="keep weights, gradients and moments in bfloat16")
    parser.add_argument("--float32-weights", action="store_true", help="leave the Linear layers' casts to autocast")
    parser.add_argument("--graph", action="store_true", help="capture the whole step in one CUDA graph")
    parser.add_argument("--amp", choices=["O1", "O2"], help="train in float16 with apex.amp at this level")
    parser.add_argument("--baseline", action="store_true", help="train with plain PyTorch instead")
    parser.add_argument("--parallel", choices=["ddp", "zero", "fsdp"], help="how the ranks of torchrun share the work")
    args = parser.parse_args(words)
    for name in ("steps", "batch", "warm_up"):
        if getattr(args, name) is None:
            setattr(args, name, getattr(SIZES[args.size], name))
        if getattr(args, name) < 1:
            sys.exit(f"error: --{name.replace('_', '-')} must be at least 1, not {getattr(args, name)}")
    clashes = {
        "--seed must be from 0 to 2^64 - 1": not 0 <= args.seed < 2**64,
        "--lean does not go with --amp or --float32-weights": args.lean and (args.amp or args.float32_weights),
        "--lean does not go with --parallel zero": args.lean and args.parallel == "zero",
        "--lean needs torch 2.2 or later": args.lean and TORCH < (2, 2),
        "--graph does not go with --amp or --parallel": args.graph and (args.amp or args.parallel),
        "--graph needs a GPU, and torch 2.4 or later": args.graph
        and not (torch.cuda.is_available() and TORCH >= (2, 4)),
        "--baseline with --amp needs torch 2.3 or later": args.amp and args.baseline and TORCH < (2, 3),
    }
    for message, applies in clashes.items():
        if applies:
            sys.exit(f"error: {message}")
    return args


def main() -> None:
    args = parse_arguments()
    try:
        text = read_text(args.text)
    except OSError as error:
        sys.exit(f"error: cannot read {args.text}: {error.strerror}")
    needed = SIZES[args.size].context + 1
    if len(text) < needed:
        found = f"has only {len(text)} bytes of text" if text else "is empty"
        sys.exit(f"error: {args.text} {found}; --size {args.size} needs at least {needed} bytes")

    device = join_ranks(args) if args.parallel else torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if is_first_rank():
        print(f"{describe_backend(args, device)}; {args.size} model; {len(text):,} bytes of text", flush=True)
    losses, seconds = train(args, text, device)
    if is_first_rank():
        if args.steps > AVERAGED_STEPS:
            print(f"mean loss of the last {AVERAGED_STEPS} steps: {sum(losses[-AVERAGED_STEPS:]) / AVERAGED_STEPS:.4f}")
        print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f}, {seconds * 1e3:.1f} ms/step")
    if args.parallel:
        leave_ranks(device)


if __name__ == "__main__":
    main()
