"""The `apogee` command."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from typing import Sequence

import apogee

_COMMANDS = {
    "doctor": "Report versions and backends, look for faults of the installation, and test the ops or the ranks.",
    "check": "Say whether a project's imports of Apex will work, without running its code.",
    "bench": "Time each op beside its peers and beside the memory floor.",
}
_BROKEN_PIPE = 141  # what a shell reports for any program whose reader has left


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    words = ["doctor", *words] if words in ([], ["--json"]) else words
    parser = argparse.ArgumentParser(prog="apogee", description=apogee.__doc__, epilog="The default is doctor.")
    parser.add_argument("--version", action="version", version=f"apogee {apogee.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == words[0]:  # the others would import torch for nothing
            importlib.import_module(f"apogee.cli.{name}").add_arguments(command)
    args = parser.parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path may hold what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        return _BROKEN_PIPE
    return status
