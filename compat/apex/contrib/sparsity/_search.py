"""The search for an order of a matrix's columns in which 2:4 pruning keeps more magnitude.

Each round deals the groups of four columns into small blocks, rates every swap of two columns within a block, and makes
the best swaps that share no group. So the time grows only as the matrix does. The arithmetic is exact, on magnitudes
that are rounded to integers, so every rank and device finds the same order.
"""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor

from apex.contrib.sparsity.sparse_masklib import m4n2_1d
from apogee._runtime.tensors import compute_dtype, widest

_BLOCK = 8  # groups. Twice the size and twice the rounds keep 0.1% more of a random matrix, in four times as long
_MOST_ROUNDS, _PATIENCE = 32, 8  # the latter counts rounds without a swap
_LEVELS = 2**22  # of magnitude
_ELEMENTS_AT_ONCE = 2**20  # bounds the scratch memory


def sum_after_2_to_4(matrix: Any) -> float:
    """The magnitude that a tensor or an array keeps if each four entries of a row lose their two smallest."""
    magnitudes = widest(torch.as_tensor(matrix).detach()).abs()
    return float((magnitudes * m4n2_1d(magnitudes)).sum())


def _swap_gains(columns: Tensor, blocks: Tensor) -> Tensor:
    """[block, i, j]: twice what is gained if the columns at places i and j of a block trade places.

    Beside three others, whose largest two are a >= b, a value x makes a group keep a + max(b, x). As 2 max(b, x) is
    b + x + |b - x|, and the terms a, b and x cancel in a swap, only the distances between columns b and x are needed.
    """
    count, size = blocks.shape
    distances = torch.zeros(count, size, size, dtype=torch.float64, device=columns.device)
    for part in columns.split(max(_ELEMENTS_AT_ONCE // blocks.numel(), 64), 1):
        groups = part[blocks].double().view(count, size // 4, 4, -1)
        one, two, three = (groups.roll(shift, 2) for shift in (1, 2, 3))
        middle = torch.maximum(torch.minimum(one, two), torch.minimum(torch.maximum(one, two), three))
        distances += torch.cdist(middle.flatten(1, 2), groups.flatten(1, 2), p=1)
    change = distances - distances.diagonal(0, 1, 2)[:, :, None]
    return change + change.transpose(1, 2)


def _best_swaps(gains: Tensor) -> list[tuple[int, int]]:
    """Pairs of places in a block. No group takes part twice, so their gains add up."""
    groups = len(gains) // 4
    best, which = gains.view(groups, 4, groups, 4).transpose(1, 2).reshape(groups, groups, 16).max(2)
    values, choices = best.tolist(), which.tolist()
    offers = [(values[a][b], a, b) for a in range(groups) for b in range(a) if values[a][b] > 0]
    swaps = []
    taken: set[int] = set()
    for _, first, second in sorted(offers, reverse=True):
        if taken.isdisjoint((first, second)):
            taken.update((first, second))
            swaps.append((4 * first + choices[first][second] // 4, 4 * second + choices[first][second] % 4))
    return swaps


def search(matrix: Tensor, seed: int) -> list[int]:
    """It keeps no less than the present order. Columns beyond the last whole group stay where they are."""
    if matrix.dim() != 2:
        raise ValueError(f"The search takes a matrix, not the shape {tuple(matrix.shape)}.")
    order, groups = list(range(matrix.shape[1])), matrix.shape[1] // 4
    magnitudes = matrix.detach().to(matrix.device if matrix.is_cuda else "cpu", compute_dtype([matrix.dtype])).abs()
    largest = float(magnitudes.max()) if magnitudes.numel() else 0.0
    if not largest < float("inf"):
        raise ValueError("The weights hold inf or NaN.")
    if groups < 2 or largest == 0:
        return order
    columns = magnitudes.div_(magnitudes.new_full((1,), largest)).mul_(_LEVELS).round_().t().contiguous()
    generator, count, idle = torch.Generator().manual_seed(seed), -(-groups // _BLOCK), 0
    for _ in range(_MOST_ROUNDS):
        dealt = torch.randperm(groups, generator=generator, device="cpu")[: groups - groups % count]
        places = (4 * dealt[:, None] + torch.arange(4, device="cpu")).view(count, -1)
        gains = _swap_gains(columns, torch.tensor(order, device="cpu")[places].to(columns.device)).cpu()
        swaps = [(row[i], row[j]) for row, block in zip(places.tolist(), gains) for i, j in _best_swaps(block)]
        for first, second in swaps:
            order[first], order[second] = order[second], order[first]
        idle = 0 if swaps else idle + 1
        if idle == (_PATIENCE if count > 1 else 1):
            break
    return order


def accelerated_search_for_good_permutation(
    matrix_group: Any, options: Mapping[str, Any] | None = None, verbosity: int = 0
) -> list[int]:
    """An order for the columns of a tensor or an array. There is one strategy, so `options` has no effect."""
    matrix = torch.as_tensor(matrix_group)
    order = search(matrix, seed=1)
    if verbosity:
        print(f"[permutation] 2:4 keeps {sum_after_2_to_4(matrix[:, order]):g}, up from {sum_after_2_to_4(matrix):g}")
    return order
