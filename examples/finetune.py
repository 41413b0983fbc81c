#!/usr/bin/env python3
"""Fine-tune a small pretrained model on a text file with Trainer, without and with Apogee's two lines.

It needs `pip install transformers accelerate`.
"""

import argparse
import gc
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import apogee

ON_GPU, RATE = torch.cuda.is_available(), 1e-4


def finetune(args, rows, with_apogee):
    model, optimizer = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), None
    if with_apogee:
        print(apogee.patch(model))
        optimizer = apogee.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0.0)
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder, max_steps=args.steps, per_device_train_batch_size=args.batch, learning_rate=RATE,
            bf16=ON_GPU and torch.cuda.is_bf16_supported(), save_strategy="no", report_to=[],
        )  # fmt: skip
        return Trainer(model, settings, train_dataset=rows, optimizers=(optimizer, None)).train().metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="in UTF-8; default: Python's own manual")
    parser.add_argument("--steps", type=int, default=100 if ON_GPU else 4)
    parser.add_argument("--batch", type=int, default=16 if ON_GPU else 2)
    parser.add_argument("--length", type=int, default=1024 if ON_GPU else 64)
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length - 1) < 1:
        sys.exit("error: --steps and --batch must be at least 1, and --length at least 2")
    try:
        text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        sys.exit(f"error: cannot read {args.text} as UTF-8: {error}")
    if "\0" in text:
        sys.exit(f"error: {args.text} has null bytes, as UTF-16 and binary files do; save it as UTF-8")
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    starts = range(0, len(tokens) - args.length + 1, args.length)
    rows = [dict.fromkeys(("input_ids", "labels"), tokens[start : start + args.length]) for start in starts]
    if not rows:
        sys.exit(f"error: the text has {len(tokens)} tokens, and --length is {args.length}")

    lines = []
    for name in ("stock", "apogee"):
        gc.collect()
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        metrics = finetune(args, rows, name == "apogee")
        memory = f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB, " if ON_GPU else ""
        lines.append(f"{name}: {metrics['train_runtime']:.1f} s, {memory}mean loss {metrics['train_loss']:.3f}")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
