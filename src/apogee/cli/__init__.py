"""The `apogee` command."""

from __future__ import annotations

import argparse
from typing import Sequence

import apogee
from apogee.cli import bench


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="apogee", description=apogee.__doc__)
    parser.add_argument("--version", action="version", version=f"apogee {apogee.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    bench.add_arguments(commands.add_parser("bench", help=bench.__doc__, description=bench.__doc__))
    args = parser.parse_args(argv)
    return args.run(args)
