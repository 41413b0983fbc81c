"""What `patch` did."""

from __future__ import annotations

import re


class Report:
    """`applied` lists the qualified names of the modules changed, and `skipped` maps a name to the reason."""

    def __init__(self) -> None:
        self.applied: list[str] = []
        self.skipped: dict[str, str] = {}
        self.notes: list[str] = []
        self._rows: dict[tuple[str, str, str], int] = {}

    def add(self, name: str, kind: str, reason: str | None) -> None:
        if reason is None:
            self.applied.append(name)
        else:
            self.skipped[name] = reason
        pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "(the model)"
        row = (pattern, kind, "patched" if reason is None else "skipped: " + reason)
        self._rows[row] = self._rows.get(row, 0) + 1

    def __repr__(self) -> str:
        if not self._rows:
            return "Nothing to patch: the model has no norm, gated MLP, rotary embedding or head that we know of."
        name_width, kind_width = (max(len(row[column]) for row in self._rows) for column in (0, 1))
        lines = [
            f"{count:>4} x {pattern:<{name_width}}  {kind:<{kind_width}}  {outcome}"
            for (pattern, kind, outcome), count in self._rows.items()
        ]
        lines = [f"Patched {len(self.applied)} modules, and skipped {len(self.skipped)}.", *lines, *self.notes]
        return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)
