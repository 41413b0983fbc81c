"""`apogee doctor`: the state of one machine, or of the ranks of a job."""

from __future__ import annotations

import argparse
import math


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=60.0,
        metavar="SECONDS",
        help="under torchrun, how long one test may take before it counts as hung (default: 60)",
    )
    parser.set_defaults(run=_run)


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return float(text)


def _run(args: argparse.Namespace) -> int:
    # These import torch, which `apogee check` does without as it looks at the installation.
    from apogee.cli.doctor import alone, ranks

    return ranks.run(args.json, args.timeout) if ranks.was_launched() else alone.run(args.json)
