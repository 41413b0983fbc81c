"""`apogee check`: whether a project's imports of Apex will work."""

from __future__ import annotations

import argparse
import json
import os
import sys
from typing import Any, Iterator

from apogee.cli import terminal
from apogee.cli.check import notebooks, project, requirements, sources, uses
from apogee.cli.doctor import installation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, or a folder to search")
    parser.add_argument("--json", action="store_true", help="print JSON, with the supported names too")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    faults = [f"there is no file or folder {path!r}" for path in args.paths if not os.path.exists(path)]
    # The verdicts import our modules, and must not run another's code.
    faults += [finding.message for finding in installation.wrong_modules()]
    if faults:
        terminal.show([f"apogee check: {faults[0]}"], sys.stderr)
        return 2
    report = _scan(args.paths)
    terminal.show(json.dumps(report, indent=1).splitlines() if args.json else _lines(report))
    return 1 if report["unread"] or any(_verdict(use) == "absent" for use in report["uses"]) else 0


def _scan(paths: list[str]) -> dict[str, Any]:
    search = project.Search()
    found: list[dict[str, Any]] = []
    unread: list[dict[str, Any]] = []
    read = 0
    for file in (file for path in paths for file in search.files(path)):
        try:
            in_file = _uses_in(file)
        except sources.Unreadable as error:
            unread.append(dict(file=file, cell=error.cell, line=error.line, reason=str(error)))
            continue
        read += 1
        for use in in_file:
            if use.instead is None or not project.has_own_module(file, use.name.partition(".")[0]):
                found.append(dict(file=file, **use._asdict(), status="absent" if use.instead else "supported"))
    unread += [dict(file=folder, cell=None, line=None, reason=reason) for folder, reason in search.unread]
    return dict(files_read=read, uses=found, unread=unread, copies=search.copies)


def _uses_in(file: str) -> list[uses.Use]:
    is_notebook = file.lower().endswith(".ipynb")
    content = sources.read_if_relevant(file, sources.MOST_NOTEBOOK_BYTES if is_notebook else sources.MOST_CODE_BYTES)
    if content is None:
        return []
    if requirements.is_list_of_them(file):
        return [uses.of_requirement(line, text) for line, text in requirements.in_list(content)]
    return uses.find(notebooks.cells(content) if is_notebook else {None: sources.parse(content)})


def _verdict(use: dict[str, Any]) -> str:
    return "absent but guarded" if use["status"] == "absent" and use["guarded"] else use["status"]


def _place(item: dict[str, Any]) -> str:
    return ":".join(map(str, filter(None, (item["file"], item["cell"] and f"cell {item['cell']}", item["line"]))))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    groups: dict[str, list[dict[str, Any]]] = {"absent": [], "absent but guarded": [], "supported": []}
    for use in report["uses"]:
        groups[_verdict(use)].append(use)
    yield from (f"{_place(use)}: absent: {use['name']}: use {use['instead']}" for use in groups["absent"])
    yield from (f"{_place(item)}: not read: {item['reason']}" for item in report["unread"])
    yield from (f"{_place(use)}: absent but guarded: {use['name']}" for use in groups["absent but guarded"])
    for copy in report["copies"]:
        yield f"{copy}: skipped: a copy of Apex, which hides Apogee wherever Python finds it first; delete it"
    counts = ", ".join(f"{len({use['name'] for use in group})} {verdict}" for verdict, group in groups.items())
    yield f"Names of Apex: {counts}. Files: {report['files_read']} read, {len(report['unread'])} not read."
