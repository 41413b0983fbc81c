"""Doctor under torchrun. The ranks report through the launcher's store, which works when collectives do not."""

from __future__ import annotations

import collections
import datetime
import itertools
import json
import os
import sys
import time
from typing import Any, Callable

import torch.distributed as dist

from apogee.cli.doctor import machine, report
from apogee.cli.doctor.finding import BROKEN, NOTE, Finding
from apogee.cli.doctor.rank_trial import Trial

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 2.0  # for the ranks that another has left behind by raising


def was_launched() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def run(as_json: bool, patience: float) -> int:
    if not dist.is_available():
        return report.show([Finding("ranks", BROKEN, "this torch was built without torch.distributed")], {}, as_json)
    address, port, timeout = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], datetime.timedelta(seconds=patience)
    prefix = f"apogee/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"

    def connect() -> Any:  # anew, since a connection serves one thread at a time
        return dist.PrefixStore(f"{prefix}/group", dist.TCPStore(address, int(port), is_master=False, timeout=timeout))

    trial = None
    try:
        shared, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        trial = Trial(connect, rank, size)
        status = _confer(dist.PrefixStore(prefix, shared), trial, as_json, patience)
    except (RuntimeError, ValueError, TimeoutError) as error:
        problem = f"rank {os.environ['RANK']} is out of touch with the others at {address}:{port} ({error})"
        cure = "see that all ranks start, and can reach that address"
        findings = [*(trial.findings if trial else ()), Finding("ranks", BROKEN, f"{problem}; {cure}")]
        status = report.show(findings, {}, as_json)
    if trial is not None and (trial.is_alive() or trial.has_raised):
        sys.stdout.flush()
        os._exit(status)  # an orderly exit would wait for the collective
    return status


def _wait(is_done: Callable[[], bool], seconds: float) -> bool:
    end = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > end:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _supervise(store: Any, trial: Trial, patience: float) -> list[Finding]:
    trial.start()
    while trial.is_alive():
        waited = time.monotonic() - trial.since
        if waited > _GRACE_SECONDS and store.add("raised", 0):
            return [*trial.findings, Finding(trial.stage, NOTE, "not finished, since another rank raised")]
        if waited > patience:
            return [*trial.findings, trial.hang(patience)]
        trial.join(_POLL_SECONDS)
    store.add("raised", int(trial.has_raised))
    return trial.findings


def _confer(store: Any, trial: Trial, as_json: bool, patience: float) -> int:
    """All ranks end with rank 0's status, and only once it has printed: the launcher stops the rest when one fails.

    `add(key, 0)` asks for a key without waiting for it.
    """
    findings = _supervise(store, trial, patience)
    store.set(f"report/{trial.rank}", json.dumps([findings, trial.backends, machine.versions()]))
    store.add(f"reported/{trial.rank}", 1)
    store.add("reported", 1)
    if trial.rank != 0:
        if not _wait(lambda: store.add("ended", 0) > 0, 4 * patience):
            raise TimeoutError("rank 0 has not reported")
        status = store.add("status", 0)
        store.add("ended", 1)
        return status
    _wait(lambda: store.add("reported", 0) == trial.size, 2 * patience)
    heard = [rank for rank in range(trial.size) if store.add(f"reported/{rank}", 0)]
    status = report.show(
        *_merged({rank: json.loads(store.get(f"report/{rank}")) for rank in heard}, trial.size), as_json
    )
    sys.stdout.flush()
    store.add("status", status)
    store.add("ended", 1)
    _wait(lambda: store.add("ended", 0) >= len(heard), patience)  # the store may live in this process
    return status


def _merged(reports: dict[int, Any], size: int) -> tuple[list[Finding], dict[str, str]]:
    """Each finding once, with the ranks that made it."""
    finders: dict[Finding, list[int]] = collections.defaultdict(list)
    backends: dict[str, str] = {}
    for rank in range(size):
        silence = ("ranks", BROKEN, "no report came: frozen, dead or never started; look at the launcher's log there")
        findings, own_backends, versions = reports.get(rank, ([silence], {}, {}))
        backends = {**own_backends, **backends}
        for name, version in versions.items():
            if name != "system" and version != reports[0][2].get(name):
                findings.append(("versions", NOTE, f"{name} is {version}, unlike on rank 0; install the same on all"))
        for finding in findings:
            finders[Finding(*finding)].append(rank)
    subjects = list(dict.fromkeys(finding.subject for finding in finders))
    ordered = sorted(finders, key=lambda finding: subjects.index(finding.subject))
    return [each._replace(message=f"{_named(finders[each])}: {each.message}") for each in ordered], backends


def _named(ranks: list[int]) -> str:
    """Such as "ranks 0-5, 7"."""
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {spans}"
