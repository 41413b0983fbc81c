"""The benchmark's figures as a picture: a panel for each job, and a bar for each contender."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from typing import Any

from apogee.cli.bench.job import installed

_FORMATS = (".png", ".svg", ".pdf")
_OURS, _THEIRS = "#1f6fb5", "#a9a9a9"
_PANEL_WIDTH, _BAR_HEIGHT, _TITLE_HEIGHT = 5.6, 0.24, 0.75  # inches


def obstacle(path: Path) -> str | None:
    """Why `draw` would fail, which is better known before the benchmark has run."""
    if path.suffix.lower() not in _FORMATS:
        return f"--plot takes a file that ends in one of {', '.join(_FORMATS)}, not {str(path)!r}"
    if path.is_dir() or not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
        return f"cannot write {path}"
    if not installed("matplotlib"):
        return '--plot needs matplotlib: pip install matplotlib, or in a clone pip install ".[bench]"'
    return None


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = [list(rows) for _, rows in itertools.groupby(results["rows"], lambda row: (row["job"], row["size"]))]
    columns = min(len(panels), 2 if len(panels) <= 12 else 4)
    heights = [
        _TITLE_HEIGHT + _BAR_HEIGHT * max(map(len, panels[start : start + columns]))
        for start in range(0, len(panels), columns)
    ]
    figure = Figure(figsize=(_PANEL_WIDTH * columns, sum(heights) + 0.3), constrained_layout=True)
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    for index, rows in enumerate(panels):
        _draw_job(figure.add_subplot(grid[divmod(index, columns)]), rows)
    figure.suptitle("{device}, torch {torch}. Shorter is faster.".format(**results["machine"]), fontsize=11)
    figure.savefig(path, dpi=100)


def _draw_job(axes: Any, rows: list[dict[str, Any]]) -> None:
    kernels = any(row.get("kernel_us") for row in rows)
    times = [row.get("kernel_us" if kernels else "wall_us") or 0.0 for row in rows]
    unit, size = ("ms", 1e3) if max(times) >= 5e3 else ("µs", 1.0)
    names = [row["contender"] for row in rows]
    axes.barh(names, [time / size for time in times], color=[_OURS if "apogee" in name else _THEIRS for name in names])
    for position, (row, time) in enumerate(zip(rows, times)):
        label = row.get("error") or f"{time / size:.{1 if unit == 'ms' else 0}f} {unit}"
        memory = f", {row['peak_bytes'] / 2**30:.1f} GiB" if "peak_bytes" in row else ""
        axes.text(time / size, position, f" {label}{memory}", va="center", fontsize=9)
    title = f"{rows[0]['job']}, {rows[0]['size']}: {'kernel' if kernels else 'wall'} time"
    if kernels and rows[0]["floor_us"]:
        axes.axvline(rows[0]["floor_us"] / size, color="black", linestyle=":", linewidth=1)
        title += ", and its floor"
    axes.set_title(title, fontsize=10, loc="left")
    axes.set(xlim=(0, 1.45 * max(*times, 1.0) / size), xticks=[])
    axes.invert_yaxis()
    for side in ("top", "right", "bottom"):
        axes.spines[side].set_visible(False)
