"""Compiled kernels on disk. It only saves time: whatever is wrong with it, the kernel is compiled again.

A file holds the SHA-256 of its key and its code, and then the code. The driver takes no length, and may abort the
process on code that was cut short.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32


def _user() -> int | None:
    return os.getuid() if hasattr(os, "getuid") else None


def folder() -> Path:
    """Each user has a folder of their own, since whoever can write a kernel can run code."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.join("~", ".cache")
    root = os.environ.get("APOGEE_CACHE_DIR") or os.path.join(home, "apogee")
    return Path(os.path.expanduser(root), "kernels" if _user() is None else f"kernels-{_user()}")


def _is_private(status: os.stat_result) -> bool:
    return _user() is None or (status.st_uid == _user() and not status.st_mode & 0o022)


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        with open(folder() / key, "rb") as file:
            stored = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    seal, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if seal == _seal(key, code) else None


def _new_file() -> tuple[int, str]:
    place = folder()
    if place.parts[0].startswith("~"):
        raise FileNotFoundError("this user has no home folder")
    place.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(place.stat()):
        raise PermissionError("other users own it or can write to it")
    return tempfile.mkstemp(dir=place, suffix=".partial")


def write(key: str, code: bytes) -> None:
    """By renaming, so that ranks which start together never see half a file."""
    with contextlib.suppress(OSError):
        descriptor, partial = _new_file()
        try:
            with open(descriptor, "wb") as file:
                file.write(_seal(key, code) + code)
            os.replace(partial, folder() / key)
        except OSError:
            os.unlink(partial)


def fault() -> str | None:
    """Why nothing can be stored, or None."""
    try:
        descriptor, partial = _new_file()
    except OSError as error:
        return f"{folder()} cannot be used ({error.strerror or error}); set APOGEE_CACHE_DIR to a folder of your own"
    os.close(descriptor)
    os.unlink(partial)
    return None
