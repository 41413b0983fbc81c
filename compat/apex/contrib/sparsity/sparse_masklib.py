"""Masks that keep two of each four weights. The patterns take matrices, or batches of them, and ignore `density`."""

from __future__ import annotations

import itertools
from typing import Callable

import torch
from torch import Tensor
from torch.nn import functional

from apogee._runtime.tensors import compute_dtype, widest

_GROUPS_AT_ONCE = 2**16  # bounds the scratch memory


def _magnitudes(mat: Tensor) -> Tensor:
    return mat.detach().to(compute_dtype([mat.dtype])).abs()


def _falling(values: Tensor) -> Tensor:
    return values.sort(dim=1, descending=True, stable=True).indices


def _largest_two(groups: Tensor) -> Tensor:
    """By counting the rivals that beat each entry, which is far quicker than sorting rows of four."""
    earlier = torch.ones(4, 4, dtype=torch.bool, device=groups.device).tril(-1)
    own, rival = groups[:, :, None], groups[:, None, :]
    return ((rival > own) | ((rival == own) & earlier)).sum(2) < 2


def m4n2_1d(mat: Tensor, density: float = 0.5) -> Tensor:
    """The two largest magnitudes of each four in a row."""
    padded = functional.pad(_magnitudes(mat), (0, -mat.shape[-1] % 4))
    groups = padded.masked_fill_(padded.isnan(), float("inf")).reshape(-1, 4)
    kept = torch.cat([_largest_two(part) for part in groups.split(16 * _GROUPS_AT_ONCE)])
    return kept.view(padded.shape)[..., : mat.shape[-1]].to(mat.dtype)


def _by_blocks(mat: Tensor, choose: Callable[[Tensor], Tensor]) -> Tensor:
    """`choose` maps the magnitudes of 4x4 blocks, one in each row, to their masks."""
    *batch, height, width = mat.shape
    padded = functional.pad(_magnitudes(mat), (0, -width % 4, 0, -height % 4))
    blocks = padded.reshape(*batch, padded.shape[-2] // 4, 4, padded.shape[-1] // 4, 4).transpose(-2, -3)
    kept = torch.cat([choose(part) for part in blocks.reshape(-1, 16).split(_GROUPS_AT_ONCE)])
    return kept.view(blocks.shape).transpose(-2, -3).reshape(padded.shape)[..., :height, :width].to(mat.dtype)


def _best(blocks: Tensor) -> Tensor:
    rows = [row for row in itertools.product((0, 1), repeat=4) if sum(row) == 2]
    valid = [block for block in itertools.product(rows, repeat=4) if set(map(sum, zip(*block))) == {2}]
    patterns = torch.tensor(valid, device=blocks.device).flatten(1)
    return patterns.bool()[(widest(blocks) @ widest(patterns).t()).argmax(1)]


def _greedy(blocks: Tensor) -> Tensor:
    kept = torch.zeros_like(blocks, dtype=torch.bool)
    counts = blocks.new_zeros(len(blocks), 8)  # of the four rows, and of the four columns
    for entry in _falling(blocks).split(1, 1):
        lines = torch.cat([entry >> 2, 4 + (entry & 3)], 1)
        fits = (counts.gather(1, lines) < 2).all(1, keepdim=True)
        kept.scatter_(1, entry, fits)
        counts.scatter_(1, lines, counts.gather(1, lines) + fits)
    return kept


def m4n2_2d_best(mat: Tensor, density: float = 0.5) -> Tensor:
    """In each 4x4 block, the most magnitude with two entries in each row and column."""
    return _by_blocks(mat, _best)


def m4n2_2d_greedy(mat: Tensor, density: float = 0.5) -> Tensor:
    """In each 4x4 block, entries by falling magnitude, while their row and column have fewer than two."""
    return _by_blocks(mat, _greedy)


PATTERNS = {each.__name__: each for each in (m4n2_1d, m4n2_2d_best, m4n2_2d_greedy)}


def check_pattern(pattern: str) -> None:
    if pattern not in PATTERNS:
        raise ValueError(f"There is no pattern {pattern!r}. The patterns are {', '.join(PATTERNS)}.")


def create_mask(tensor: Tensor, pattern: str = "m4n2_1d", density: float = 0.5) -> Tensor:
    """Ones and zeros of the tensor's shape and dtype. Groups run along dimension 1, or along the only one."""
    check_pattern(pattern)
    if tensor.dim() == 0:
        raise ValueError("A mask needs a tensor of at least one dimension.")
    if tensor.dim() == 1:
        return PATTERNS[pattern](tensor[None], density)[0]
    return PATTERNS[pattern](tensor.movedim((0, 1), (-2, -1)), density).movedim((-2, -1), (0, 1)).contiguous()
