#!/usr/bin/env python3
"""Train a byte-level GPT on a text file, the way a script written for NVIDIA's Apex would.

On several GPUs or CPU processes: torchrun --nproc-per-node 2 examples/train_gpt.py --parallel ddp
"""

import argparse
import contextlib
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import apogee  # only to name the backend
from apex import amp
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam
from apex.parallel import DistributedDataParallel

SIZES = {  # Bytes use 256 tokens. The largest has GPT-2's 50304, so that its step costs what GPT-2's does.
    "tiny": dict(layers=2, heads=4, width=128, context=64, vocabulary=256, batch=16, lr=3e-3, warm_up=10),
    "10M": dict(layers=6, heads=6, width=384, context=256, vocabulary=256, batch=32, lr=1e-3, warm_up=100),
    "124M": dict(layers=12, heads=12, width=768, context=1024, vocabulary=50304, batch=8, lr=3e-4, warm_up=10),
}
TORCH, ON_GPU = tuple(map(int, torch.__version__.split(".")[:2])), torch.cuda.is_available()
UNTIMED_STEPS = 3  # they compile kernels, fill caches and capture the graph


class Block(nn.Module):
    def __init__(self, width, heads, norm):
        super().__init__()
        self.attention_norm, self.mlp_norm, self.heads = norm(width), norm(width), heads
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
        if TORCH >= (2, 0):
            attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            scores = query @ key.transpose(2, 3) * query.shape[3] ** -0.5
            attended = (scores + torch.full_like(scores, -float("inf")).triu(1)).softmax(3) @ value
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.baseline, norm = args.baseline, nn.LayerNorm if args.baseline else FusedLayerNorm
        self.tokens = nn.Embedding(args.vocabulary, args.width)
        self.positions = nn.Parameter(torch.empty(args.context, args.width))
        self.blocks = nn.Sequential(*(Block(args.width, args.heads, norm) for _ in range(args.layers)))
        self.norm = norm(args.width)
        for matrix in (parameter for parameter in self.parameters() if parameter.dim() > 1):
            nn.init.normal_(matrix, std=0.02)

    def forward(self, batch):
        x = self.blocks(self.tokens(batch[:, :-1]) + self.positions)
        logits, targets = F.linear(self.norm(x), self.tokens.weight).flatten(0, 1), batch[:, 1:].flatten()
        if self.baseline:
            return F.cross_entropy(logits, targets)
        return SoftmaxCrossEntropyLoss.apply(logits, targets, 0.0, -100).mean()  # no smoothing, and no padding


def make_optimizer(model, args, in_bfloat16):
    groups = [{"params": [p for p in model.parameters() if (p.dim() > 1) == decays]} for decays in (True, False)]
    groups[1]["weight_decay"], adam = 0.0, dict(lr=args.lr, betas=(0.9, 0.95), weight_decay=0.1)
    if args.parallel == "zero":
        return DistributedFusedAdam(groups, **adam)
    if args.baseline:
        adam.update(dict(lr=torch.tensor(args.lr).cuda(), capturable=True) if args.graph else {})
        return torch.optim.AdamW(groups, **adam, **({"fused": True} if TORCH >= (2, 4) else {}))
    # Autocast rounds each Linear's weights anew in every step. With masters, the update writes them ready for use.
    masters = in_bfloat16 and not (args.lean or args.parallel or args.float32_weights)
    adam.update(master_weights=masters, state_dtype=torch.bfloat16 if args.lean else None)
    optimizer = FusedAdam(groups, **adam, capturable=args.graph, max_grad_norm=1.0)  # it clips in the same pass
    for module in model.modules():
        if masters and isinstance(module, nn.Linear):
            module.bfloat16()
    return optimizer


def make_step(args, device):
    """The optimizer, and a function that trains on a batch and returns the loss."""
    model = GPT(args).to(device, torch.bfloat16 if args.lean else None)
    if args.parallel == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for module in (*model.blocks, model):
            fully_shard(module)
    in_bfloat16 = ON_GPU and not args.amp and torch.cuda.get_device_capability() >= (8, 0)
    optimizer = make_optimizer(model, args, in_bfloat16)
    scaler = torch.amp.GradScaler(device.type) if args.amp and args.baseline else None
    if args.amp and not args.baseline:
        amp.register_half_function(F, "gelu")  # O1's table would widen the largest activations, for no gain
        model, optimizer = amp.initialize(model, optimizer, opt_level=args.amp, verbosity=0)
    model = DistributedDataParallel(model) if args.parallel == "ddp" else model
    dtype = torch.bfloat16 if in_bfloat16 else torch.float16 if scaler else None

    def step(batch):
        with torch.autocast(device.type, dtype=dtype) if dtype else contextlib.nullcontext():
            loss = model(batch)
        if scaler:
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
        else:
            with amp.scale_loss(loss, optimizer) if args.amp else contextlib.nullcontext(loss) as scaled_loss:
                scaled_loss.backward()
        if args.baseline:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if args.parallel == "zero":
            optimizer.clip_grad_norm(1.0)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        return loss.detach()

    return optimizer, step


def as_graph(step, batch):
    """Record the step as one CUDA graph, which runs nothing yet."""
    graph = torch.cuda.CUDAGraph()
    graph.keeps_alive = step  # and so the model, which the graph goes on writing
    with torch.cuda.graph(graph):
        loss = step(batch)

    def replay(new_batch):
        batch.copy_(new_batch)
        graph.replay()
        return loss.clone()

    return replay


def train(args, text, device, rank, ranks):
    """Each step's loss, and the seconds that a step takes."""
    torch.manual_seed(args.seed)
    optimizer, step = make_step(args, device)
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device).unfold(0, args.context + 1, 1)
    starts = torch.randint(len(windows), (args.steps, args.batch)).to(device).chunk(ranks, dim=1)[rank]
    losses, first_timed = [], min(UNTIMED_STEPS, args.steps - 1)
    for index in trange(args.steps, unit="step", disable=rank > 0):
        # The rate rises, holds until the 100th step, and then falls as one over the step's root.
        lr = args.lr * min((index + 1) / args.warm_up, 1.0, (max(args.warm_up, 100) / (index + 1)) ** 0.5)
        for group in optimizer.param_groups:
            group["lr"] = group["lr"].fill_(lr) if args.graph else lr  # a graph reads it in place
        batch = windows[starts[index]].long()
        step = as_graph(step, batch.clone()) if args.graph and index == UNTIMED_STEPS - 1 else step
        if index == first_timed:
            batch.cpu()  # waits for the GPU
            started = time.perf_counter()
        losses.append(step(batch))
    history = torch.stack(losses).float() / ranks
    if args.parallel:
        dist.all_reduce(history)
    return history.tolist(), (time.perf_counter() - started) / (args.steps - first_timed)


def parse_arguments(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own manual")
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--steps", type=int, default=40, metavar="N")
    parser.add_argument("--batch", type=int, metavar="N", help="sequences in a step; default: 16, 32 or 8, by size")
    parser.add_argument("--warm-up", type=int, metavar="N", help="steps of rising rate; default: 10, or 100 at 10M")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the initial weights and the batches")
    parser.add_argument("--lean", action="store_true", help="keep weights, gradients and moments in bfloat16")
    parser.add_argument("--float32-weights", action="store_true", help="leave the Linear layers' casts to autocast")
    parser.add_argument("--graph", action="store_true", help="capture the whole step in one CUDA graph")
    parser.add_argument("--amp", choices=["O1", "O2"], help="train in float16 with apex.amp at this level")
    parser.add_argument("--baseline", action="store_true", help="train with plain PyTorch instead")
    parser.add_argument("--parallel", choices=["ddp", "zero", "fsdp"], help="how the ranks of torchrun share the work")
    parser.set_defaults(**SIZES[parser.parse_args(words).size])
    args, ranks = parser.parse_args(words), int(os.environ.get("WORLD_SIZE", 0))
    needs = {(2, 2): args.lean, (2, 3): args.amp and args.baseline, (2, 4): args.graph, (2, 6): args.parallel == "fsdp"}
    oldest, gpus = max(filter(needs.get, needs), default=TORCH), torch.cuda.device_count()
    faults = {
        "--steps, --batch and --warm-up must be at least 1": min(args.steps, args.batch, args.warm_up) < 1,
        "--seed must be from 0 to 2^64 - 1": not 0 <= args.seed < 2**64,
        "--lean does not go with --amp or --parallel zero": args.lean and (args.amp or args.parallel == "zero"),
        "--graph does not go with --amp or --parallel": args.graph and (args.amp or args.parallel),
        "--graph needs a GPU": args.graph and not ON_GPU,
        "--parallel does not go with --baseline": args.parallel and args.baseline,
        "--amp does not go with --parallel zero or fsdp": args.amp and args.parallel in ("zero", "fsdp"),
        "--parallel needs a launcher: torchrun --nproc-per-node 2 examples/train_gpt.py": args.parallel and not ranks,
        f"{ranks} ranks cannot divide a batch of {args.batch}": args.parallel and args.batch % max(ranks, 1),
        "there are more processes than GPUs": 0 < gpus < int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "these options need torch {}.{} or later".format(*oldest): oldest > TORCH,
    }
    for message in filter(faults.get, faults):
        sys.exit(f"error: {message}")
    return args


def read_text(path, least):
    """The model reads bytes, so those that are not UTF-8 stay as they are."""
    try:
        text = path.read_text("utf-8-sig", "surrogateescape") if path else "\n".join(topics.values())
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    data = text.encode("utf-8", "surrogateescape")
    if 0 in data:
        sys.exit(f"error: {path} has null bytes, as UTF-16 and binary files do; save it as UTF-8")
    if len(data) < least:
        sys.exit(f"error: {path} has only {len(data)} bytes of text, and this size needs {least}")
    return data


def main():
    args = parse_arguments()
    text, rank, ranks = read_text(args.text, args.context + 1), 0, 1
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if ON_GPU else torch.device("cpu")
    where = torch.cuda.get_device_name(device) if ON_GPU else "the CPU"
    if ON_GPU:
        torch.cuda.set_device(device)
    if args.parallel:
        dist.init_process_group("nccl" if ON_GPU else "gloo")
        rank, ranks = dist.get_rank(), dist.get_world_size()
        where += f", {args.parallel} over {ranks} rank(s)"
    report = print if rank == 0 else lambda line: None
    backend = "plain PyTorch" if args.baseline else apogee.backend(device)
    report(f"backend: {backend}, on {where}; {args.size} model; {len(text):,} bytes of text")
    losses, seconds = train(args, text, device, rank, ranks)
    if args.steps > 100:
        report(f"mean loss of the last 100 steps: {sum(losses[-100:]) / 100:.4f}")
    report(f"loss {losses[0]:.2f} -> {losses[-1]:.2f}, {seconds * 1e3:.1f} ms/step")
    if args.parallel:
        dist.barrier()
        sys.stdout.flush()
        if not ON_GPU:  # gloo's threads can hang while Python shuts down
            os._exit(0)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
