"""The two ways in which the kernels' toolchain fails."""

from __future__ import annotations


class Unavailable(RuntimeError):
    """This machine cannot run the kernels. The message gives the cause and the cure."""


class DriverError(RuntimeError):
    """A call of the CUDA driver failed with `code`."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code
