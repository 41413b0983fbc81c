"""An op's sample calls, declared once in its `samples.py`. The tests, `apogee doctor` and `apogee bench` read them."""

from __future__ import annotations

import importlib
import importlib.util
import pkgutil
from typing import Any, Callable, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor

from apogee import _ops

Size = Tuple[int, ...]


class Maker(NamedTuple):
    """Makes random inputs."""

    device: torch.device
    dtype: torch.dtype

    def values(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device).to(self.dtype)

    def leaf(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (self.values(*shape) * scale).requires_grad_()

    def labels(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, shape, device=self.device)


class Timed(NamedTuple):
    """A row of the benchmark."""

    label: str
    size: Size
    dtype: torch.dtype = torch.bfloat16


class Sample(NamedTuple):
    name: str
    ours: Callable[..., Any]  # gives a tensor, or a tuple of them
    torchs: Callable[..., Any]  # the same as a user writes it with torch. In float64 it is the tests' reference.
    inputs: Callable[..., Sequence[Any]]  # from a Maker and a Size. The leaves among them get gradients.
    checked: Sequence[Size]  # a tiny one first, and then one for each way of launching
    moved_bytes: Callable[..., tuple[int | None, int]] | None = None  # for these inputs: forward, and with backward
    on_gpu: Sequence[Timed] = ()
    on_cpu: Sequence[Size] = ()  # in float32
    multiplies_matrices: bool = False  # so it rounds on the way, and in float32 it may use TF32
    is_registered: bool = True  # unless whatever watches torch's operators gets to see only torch's own
    times_torch: bool = True  # unless `torchs` is a loop that nobody would train with
    keeps_output: bool = False  # so its gradient starts from a rounded number, as that of torch's softmax does


def bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def all_samples() -> list[Sample]:
    folders = [f"{_ops.__name__}.{each.name}.samples" for each in pkgutil.iter_modules(_ops.__path__) if each.ispkg]
    modules = [importlib.import_module(name) for name in folders if importlib.util.find_spec(name)]
    return [sample for module in modules for sample in module.SAMPLES]
