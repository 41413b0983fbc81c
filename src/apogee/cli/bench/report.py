"""The benchmark's figures as a table, which is also valid Markdown."""

from __future__ import annotations

from typing import Any

# heading: format
_COLUMNS = {
    **{"job": "", "size": "", "contender": "", "floor us": ".0f", "kernel us": ".0f", "x floor": ".2f"},
    **{"wall us": ".0f", "x apogee": ".2f", "extra MiB": ".1f", "peak GiB": ".1f", "error": ""},
}


def table(results: dict[str, Any]) -> str:
    from tabulate import tabulate

    ours = {(row["job"], row["size"]): row.get("wall_us") for row in reversed(results["rows"])}  # each job's first
    rows = [_cells(row, ours[row["job"], row["size"]]) for row in results["rows"]]
    filled = {heading: cells for heading, cells in zip(_COLUMNS, zip(*rows)) if set(cells) != {None}}
    machine = ", ".join(f"{key}: {value}" for key, value in results["machine"].items())
    return f"{machine}\n\n" + tabulate(filled, "keys", "pipe", floatfmt=list(map(_COLUMNS.get, filled)))


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return None if top is None or not bottom else top / bottom


def _cells(row: dict[str, Any], our_wall: float | None) -> tuple[Any, ...]:
    floor, kernel, wall = (row.get(key) for key in ("floor_us", "kernel_us", "wall_us"))
    memory = _ratio(row.get("extra_bytes"), 2**20), _ratio(row.get("peak_bytes"), 2**30)
    times = floor, kernel, _ratio(kernel, floor), wall, _ratio(wall, our_wall)
    return (row["job"], row["size"], row["contender"], *times, *memory, row.get("error"))
