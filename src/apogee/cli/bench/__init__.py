"""Time each op beside its peers and beside the memory floor."""

from __future__ import annotations

import argparse
import json
import sys
import warnings
from pathlib import Path

import torch

from apogee.cli.bench import (
    amp,
    ddp,
    finetune,
    fsdp,
    gradcheck,
    layers,
    linalg,
    norm_stacks,
    optimizers,
    plot,
    report,
    rest,
    runner,
    train,
    zero,
)
from apogee.cli.bench.job import installed

SUITES = [
    suite.jobs
    for suite in (
        finetune,
        train,
        optimizers,
        amp,
        layers,
        norm_stacks,
        linalg,
        gradcheck,
        ddp,
        zero,
        fsdp,
        rest,
    )
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("filters", nargs="*", metavar="WORD", help="run the jobs whose 'name/size' has any of these")
    parser.add_argument("--device", help="default: cuda if there is a GPU, else cpu")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the results too: a .png, .svg or .pdf file")
    parser.add_argument("--list", action="store_true", help="name the jobs, and run none")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    name = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    usable = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    usable += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in usable:
        return _fail(f"there is no device {name!r}; this machine has {', '.join(usable)}")
    device = torch.device("cuda:0" if name == "cuda" else name)
    jobs = [job for suite in SUITES for job in suite(device)]
    for word in args.filters:
        if not any(word in job.label for job in jobs):
            return _fail(f"no job matches {word!r}; --list names those that this device and this torch can run")
    jobs = [job for job in jobs if not args.filters or any(word in job.label for word in args.filters)]
    if args.list:
        print("\n".join(job.label for job in jobs))
        return 0
    if not (args.json or installed("tabulate")):
        return _fail('the table needs tabulate: pip install tabulate, or in a clone pip install ".[bench]"')
    fault = args.plot and plot.obstacle(args.plot)
    if fault:
        return _fail(fault)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "GradScaler is going to stop passing itself")
        results = runner.run(jobs, device)
    print(json.dumps(results, indent=1) if args.json else report.table(results))
    if args.plot:
        plot.draw(results, args.plot)
    return 0


def _fail(message: str) -> int:
    print(f"apogee bench: {message}", file=sys.stderr)
    return 2
