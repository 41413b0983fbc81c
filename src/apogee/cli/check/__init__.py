"""List the names of Apex that a project uses, as supported or absent, without running its code."""

from __future__ import annotations

import argparse
import json
import os
import sys
from typing import Any, Iterator

from apogee.cli.check import sources, uses, verdicts
from apogee.cli.doctor import installation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a Python file, or a folder to search")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    for path in args.paths:
        if not os.path.exists(path):
            return _fail(f"there is no file or folder {path!r}")
    faults = installation.wrong_modules()  # The verdicts import these, and must not run another's code.
    if faults:
        return _fail(faults[0].message)
    report = _scan(args.paths)
    print(json.dumps(report, indent=1) if args.json else "\n".join(_lines(report)))
    return 1 if report["unread"] or any(use["status"] == "absent" for use in report["uses"]) else 0


def _scan(paths: list[str]) -> dict[str, Any]:
    found: list[dict[str, Any]] = []
    unread: list[dict[str, Any]] = []

    def name_folder(error: OSError) -> None:
        unread.append(dict(file=error.filename, line=None, reason=error.strerror))

    read = 0
    for file in dict.fromkeys(os.path.normpath(file) for path in paths for file in sources.files(path, name_folder)):
        try:
            tree = sources.parse(file)
        except sources.Unreadable as error:
            unread.append(dict(file=file, line=error.line, reason=str(error)))
            continue
        read += 1
        judged = dict.fromkeys((use.line, *verdicts.judge(use.name), use.guarded) for use in uses.find(tree))
        for line, name, instead, guarded in judged:
            status = "supported" if instead is None else "absent"
            found.append(dict(file=file, line=line, name=name, status=status, instead=instead, guarded=guarded))
    return dict(files_read=read, uses=found, unread=unread)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    names: dict[str, set[str]] = {"supported": set(), "absent": set()}
    for status in names:  # what needs attention comes last, where it stays in sight
        for use in (use for use in report["uses"] if use["status"] == status):
            names[status].add(use["name"])
            guard = " (in a try block that catches this)" if use["guarded"] else ""
            advice = f"{guard}: use {use['instead']}" if status == "absent" else ""
            yield f"{use['file']}:{use['line']}: {status}: {use['name']}{advice}"
    for item in report["unread"]:
        place = item["file"] if item["line"] is None else f"{item['file']}:{item['line']}"
        yield f"{place}: not read: {item['reason']}"
    yield (
        f"Files: {report['files_read']} read, {len(report['unread'])} not read. "
        f"Names of Apex: {len(names['supported'])} supported, {len(names['absent'])} absent."
    )


def _fail(message: str) -> int:
    print(f"apogee check: {message}", file=sys.stderr)
    return 2
