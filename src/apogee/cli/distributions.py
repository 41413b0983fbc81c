"""The installed distributions, as Python's own library sees them."""

from __future__ import annotations

import os
import sys

if sys.version_info >= (3, 8):
    from importlib.metadata import Distribution
else:
    from importlib_metadata import Distribution


def called(name: str, path: list[str]) -> list[Distribution]:
    """Those on `path`, each once, in the order in which a program finds them."""
    folders = dict.fromkeys(map(os.path.realpath, path))
    return list(Distribution.discover(name=name, path=list(folders)))


def is_our_metadata(distribution: Distribution) -> bool:
    """Whether a distribution called apex is the empty one in packaging/."""
    return "+apogee" in field(distribution, "Version")


def field(distribution: Distribution, name: str) -> str:
    return "".join(distribution.metadata.get_all(name) or ())
