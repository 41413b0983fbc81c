"""The `apogee` command."""

from __future__ import annotations

import argparse
import io
import sys
from typing import Sequence

import apogee
from apogee.cli import bench, check, doctor


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="apogee", description=apogee.__doc__, epilog="The default is doctor.")
    parser.add_argument("--version", action="version", version=f"apogee {apogee.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in (("doctor", doctor), ("check", check), ("bench", bench)):
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    words = list(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(["doctor", *words] if words in ([], ["--json"]) else words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path may hold what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    return args.run(args)
