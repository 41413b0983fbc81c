from __future__ import annotations

from typing import Any, Callable


class MultiTensorApply:
    """Calls a multi-tensor function with a chunk size. Ours ignore the size; other libraries' kernels use it."""

    available = True
    warned = False

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def check_avail(self) -> None:
        if not self.available:
            raise RuntimeError("MultiTensorApply.available was set to False.")

    def __call__(self, op: Callable[..., Any], noop_flag_buffer: Any, tensor_lists: Any, *args: Any) -> Any:
        self.check_avail()
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)
