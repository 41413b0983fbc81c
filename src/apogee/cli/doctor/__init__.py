"""Report versions and backends, look for faults of the installation, and test each family of ops."""

from __future__ import annotations

import argparse
import json
from typing import Any, Iterator

from apogee.cli.doctor import installation, machine, self_test
from apogee.cli.doctor.finding import BROKEN, Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    backends: dict[str, str] = {}
    findings = installation.findings()
    try:
        findings += _examine_devices(backends)
    except (ValueError, RuntimeError) as error:  # a bad APOGEE_BACKEND, or a GPU that cannot start
        findings.append(Finding("backend", BROKEN, str(error)))
    report = dict(
        ok=all(finding.status != BROKEN for finding in findings),
        versions=machine.versions(),
        backends=backends,
        findings=[finding._asdict() for finding in findings],
    )
    print(json.dumps(report, indent=1) if args.json else "\n".join(_lines(report)))
    return 0 if report["ok"] else 1


def _examine_devices(backends: dict[str, str]) -> Iterator[Finding]:
    devices = machine.devices()
    yield from machine.toolchain_findings(devices)
    for device in devices:
        name, status, reason = machine.choice(device)
        backends[str(device)] = name
        yield Finding("backend", status, f"{name} on {machine.describe(device)}: {reason}")
        if name != "none":
            yield from self_test.findings(device, name)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield ", ".join(f"{name} {version or 'none'}" for name, version in report["versions"].items()) + "\n"
    for finding in report["findings"]:
        status = finding["status"].upper() if finding["status"] == BROKEN else finding["status"]
        yield f"{status:7} {finding['subject']:13} {finding['message']}"
    yield "\nNothing is broken." if report["ok"] else "\nSomething is broken: see above."
