"""Running `apogee check` in this process."""

import json

from apogee.cli import main

_MARKS = {("supported", False): "+", ("absent", False): "-", ("absent", True): "?"}


def check(capsys, *paths):
    status = main(["check", "--json", *map(str, paths)])
    return status, json.loads(capsys.readouterr().out)


def marks(report, *keys):
    """For each use, its values of `keys`, and its name after + if supported, - if absent, or ? if also guarded."""
    return [(*map(use.get, keys), _MARKS[use["status"], use["guarded"]] + use["name"]) for use in report["uses"]]


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
