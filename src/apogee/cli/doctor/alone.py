"""Doctor in one process: the installation, and each model of device with its self-test."""

from __future__ import annotations

from typing import Iterator

import torch

from apogee.cli.doctor import installation, machine, report, self_test
from apogee.cli.doctor.finding import BROKEN, Finding


def run(as_json: bool) -> int:
    backends: dict[str, str] = {}
    findings = installation.findings()
    try:
        findings += _examine_devices(backends)
    except (ValueError, RuntimeError) as error:  # a bad APOGEE_BACKEND, or a GPU that cannot start
        findings.append(Finding("backend", BROKEN, str(error)))
    return report.show(findings, backends, as_json)


def choose_backend(device: torch.device, backends: dict[str, str]) -> Finding:
    """Notes the device's backend in `backends`."""
    name, status, reason = machine.choice(device)
    backends[str(device)] = name
    return Finding("backend", status, f"{name} on {machine.describe(device)}: {reason}")


def _examine_devices(backends: dict[str, str]) -> Iterator[Finding]:
    devices = machine.devices()
    yield from machine.toolchain_findings(devices)
    for device in devices:
        yield choose_backend(device, backends)
        if backends[str(device)] != "none":
            yield from self_test.findings(device, backends[str(device)])
