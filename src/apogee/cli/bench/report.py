"""The benchmark's figures as a table, which is also valid Markdown."""

from __future__ import annotations

from typing import Any

_HEADINGS = (
    "job",
    "size",
    "contender",
    "floor us",
    "kernel us",
    "x floor",
    "wall us",
    "x apogee",
    "extra MiB",
    "peak GiB",
)
_TEXT_COLUMNS = 3


def table(results: dict[str, Any]) -> str:
    ours = {(row["job"], row["size"]): row.get("wall_us") for row in results["rows"] if row["contender"] == "apogee"}
    cells = [_HEADINGS, *(_cells(row, ours.get((row["job"], row["size"]))) for row in results["rows"])]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = [
        [
            cell.ljust(width) if i < _TEXT_COLUMNS else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths))
        ]
        for row in cells
    ]
    lines.insert(1, ["-" * (width - 1) + ("-" if i < _TEXT_COLUMNS else ":") for i, width in enumerate(widths)])
    machine = ", ".join(f"{key}: {value}" for key, value in results["machine"].items() if value is not None)
    return "\n".join([machine, "", *("| " + " | ".join(line) + " |" for line in lines)])


def _cells(row: dict[str, Any], our_wall: float | None) -> tuple[str, ...]:
    floor, kernel, wall, extra = (row.get(key) for key in ("floor_us", "kernel_us", "wall_us", "extra_bytes"))
    return (
        row["job"],
        row["size"],
        row["contender"],
        _number(floor, 0),
        _number(kernel, 0),
        _number(kernel / floor if kernel and floor else None, 2),
        row.get("error") or _number(wall, 0),
        _number(wall / our_wall if wall and our_wall else None, 2),
        _number(None if extra is None else extra / 2**20, 1),
        _number(row["peak_bytes"] / 2**30 if "peak_bytes" in row else None, 1),
    )


def _number(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}"
