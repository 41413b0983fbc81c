"""What doctor prints."""

from __future__ import annotations

import json
from typing import Iterator

from apogee.cli import terminal
from apogee.cli.doctor import machine
from apogee.cli.doctor.finding import BROKEN, Finding


def show(findings: list[Finding], backends: dict[str, str], as_json: bool) -> int:
    """Gives the exit status."""
    ok, versions = all(finding.status != BROKEN for finding in findings), machine.versions()
    report = dict(ok=ok, versions=versions, backends=backends, findings=[each._asdict() for each in findings])
    terminal.show(json.dumps(report, indent=1).splitlines() if as_json else _lines(findings, versions, ok))
    return 0 if ok else 1


def _lines(findings: list[Finding], versions: dict[str, str | None], ok: bool) -> Iterator[str]:
    yield ", ".join(f"{name} {version or 'none'}" for name, version in versions.items())
    yield ""
    for subject, status, message in findings:
        yield f"{status.upper() if status == BROKEN else status:7} {subject:13} {message}"
    yield ""
    yield "Nothing is broken." if ok else "Something is broken: see above."
