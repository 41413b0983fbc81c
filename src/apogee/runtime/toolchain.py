"""What Triton needs of the machine whenever it meets a new kernel: a C compiler, Python.h and a writable cache.

Each function gives the fault with its cure, or None. None of them imports Triton or needs a GPU.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile


def compiler_fault() -> str | None:
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if compiler is None:
        return "there is no C compiler; install gcc or clang (apt install gcc), or set CC to one"
    if shutil.which(compiler) is None:
        return f"CC is {compiler!r}, which is not a program; set it to the path of a C compiler alone, or unset it"
    complaint = _preprocess(compiler, "stdlib.h")
    if complaint is not None:
        return f"the C compiler {compiler} does not work ({complaint}); install gcc and libc6-dev, or set CC to another"
    if _preprocess(compiler, "Python.h") is not None:
        package = f"python{sys.version_info[0]}.{sys.version_info[1]}-dev"
        return f"Python.h is not in {_include_folder()}; install Python's headers (apt install {package})"
    return None


def cache_fault() -> str | None:
    if os.environ.get("TRITON_CACHE_MANAGER"):  # then the cache need not be a folder
        return None
    home = os.environ.get("TRITON_HOME", os.path.expanduser("~"))
    cache = os.environ.get("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache")
    nearest = os.path.abspath(cache)
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    try:
        os.rmdir(tempfile.mkdtemp(dir=nearest))
    except OSError as error:
        return f"Triton's cache {cache} cannot be written ({error.strerror}); set TRITON_CACHE_DIR to a writable folder"
    return None


def _include_folder() -> str:
    # Debian's default scheme points at /usr/local, where the headers are not. Triton makes the same exception.
    scheme = "posix_prefix" if os.name == "posix" else "nt"
    return sysconfig.get_paths(scheme)["include"]


def _preprocess(compiler: str, header: str) -> str | None:
    """The compiler's complaint about a header. Asking it, not the disk, respects CPATH and wrappers."""
    try:
        result = subprocess.run(
            [compiler, "-E", f"-I{_include_folder()}", "-x", "c", "-"],
            input=f"#include <{header}>\n",
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
        )
    except OSError as error:
        return str(error)
    if result.returncode == 0:
        return None
    return result.stderr.strip().partition("\n")[0] or f"exit status {result.returncode}"
