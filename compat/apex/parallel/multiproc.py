"""Apex's launcher: copies of a script on this machine, told apart by `--rank`."""

from __future__ import annotations

import contextlib
import signal
import subprocess
import sys
import time
from typing import Sequence

import torch

_USAGE = "usage: python -m apex.parallel.multiproc SCRIPT [ARGUMENT ...] [--world-size N]"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 10.0  # from asking a worker to stop until it is killed


def main(arguments: Sequence[str]) -> int:
    """Run the workers. Returns 0, or the status of the first to fail, after stopping the others."""
    try:
        commands = _commands(list(arguments))
    except ValueError as error:
        print(f"multiproc: {error}\n{_USAGE}", file=sys.stderr)
        return 2
    workers: list[subprocess.Popen[bytes]] = []
    with contextlib.ExitStack() as stack:
        previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, previous)
        logs = [stack.enter_context(open(f"GPU_{rank}.log", "w")) for rank in range(1, len(commands))]
        stack.callback(_stop, workers)
        for command, log in zip(commands, [None, *logs]):
            print(command, flush=True)
            workers.append(subprocess.Popen([sys.executable, *command], stdout=log))
        return _wait(workers)


def _commands(arguments: list[str]) -> list[list[str]]:
    if not arguments:
        raise ValueError("name the script to run")
    given = _value(arguments, "--world-size")
    if given is None:
        if not torch.cuda.device_count():
            raise ValueError("this machine has no GPU, so say how many workers to start with --world-size")
        given = str(torch.cuda.device_count())
        arguments = [*arguments, "--world-size", given]
    if not given.isdecimal() or int(given) < 1:
        raise ValueError(f"--world-size must be a positive integer, not {given!r}")
    return [_with_rank(arguments, rank) for rank in range(int(given))]


def _value(arguments: Sequence[str], option: str) -> str | None:
    """The last value of `option`, which is the one that argparse takes."""
    found = None
    for word, following in zip(arguments, [*arguments[1:], ""]):
        if word == option or word.startswith(option + "="):
            found = following if word == option else word.partition("=")[2]
    return found


def _with_rank(arguments: Sequence[str], rank: int) -> list[str]:
    result = [f"--rank={rank}" if word.startswith("--rank=") else word for word in arguments]
    for index, word in enumerate(arguments):
        if word == "--rank":
            result[index + 1 : index + 2] = [str(rank)]
    return result if _value(arguments, "--rank") is not None else [*result, "--rank", str(rank)]


def _wait(workers: Sequence[subprocess.Popen[bytes]]) -> int:
    while True:
        statuses = [worker.poll() for worker in workers]
        # A worker that a signal ended comes first: the others then fail only because they lost it.
        for rank, status in sorted(enumerate(statuses), key=lambda pair: (pair[1] or 0) >= 0):
            if status:
                print(f"multiproc: rank {rank} ended with status {status}; stopping the others", file=sys.stderr)
                return status if status > 0 else 128 - status
        if None not in statuses:
            return 0
        time.sleep(_POLL_SECONDS)


def _stop(workers: Sequence[subprocess.Popen[bytes]]) -> None:
    for worker in workers:
        worker.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for worker in workers:
        try:
            worker.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            worker.kill()
            worker.wait()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
