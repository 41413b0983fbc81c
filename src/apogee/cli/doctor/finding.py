from __future__ import annotations

from typing import NamedTuple

OK, NOTE, BROKEN = "ok", "note", "broken"


class Finding(NamedTuple):
    subject: str
    status: str
    message: str  # a fault's ends with its cure
