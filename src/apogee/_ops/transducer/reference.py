"""The transducer loss: the scores of the lattice's edges, the sums over its paths, and the gradient.

Cell (t, u) has a blank edge to (t + 1, u) and a label edge to (t, u + 1). `offsets` is None unless `x` is packed.
A sample with a length, an offset or a label out of range gets NaN. All three functions are differentiable.
"""

from __future__ import annotations

from math import inf, nan

import torch
from torch import Tensor
from torch.nn.functional import pad

from apogee._ops.transducer.cells import coordinates, fitting_offsets, inside, packed_rows
from apogee._runtime.tensors import compute_dtype


def _cells(f_len: Tensor, y_len: Tensor, offsets: Tensor | None, rows: int, frames: int, positions: int) -> tuple:
    """Which samples are in range, which cells belong to those, and which of the cells ends its sample."""
    heights, widths = f_len.long(), y_len.long() + 1
    sound = (heights >= 1) & (heights <= frames) & (widths >= 1) & (widths <= positions)
    if offsets is not None:
        sound = sound & fitting_offsets(heights * widths, offsets, rows)
    valid = inside(heights * sound, widths, frames, positions)
    t, u = coordinates(frames, positions, valid.device)
    return sound, valid, valid & (t == heights[:, None, None] - 1) & (u == widths[:, None, None] - 1)


def _rows(f_len: Tensor, y_len: Tensor, offsets: Tensor | None, valid: Tensor) -> Tensor:
    if offsets is None:
        return torch.arange(valid.numel(), device=valid.device).view(valid.shape)
    return packed_rows(f_len, y_len.long() + 1, offsets, valid)


def _by_row(values: Tensor, rows: Tensor, count: int) -> Tensor:
    """Move each cell's value to its row, as a column. Cells outside the lattice must hold 0."""
    return values.new_zeros(count).index_add(0, rows.flatten(), values.reshape(-1))[:, None]


def _matrix(x: Tensor, rows: Tensor, valid: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`x` as a matrix with zeros for its padding, which may hold anything, and the rows of padding."""
    matrix = x.flatten(0, -2)
    unused = _by_row(valid.to(dtype), rows, matrix.shape[0]) == 0
    return matrix.masked_fill(unused, 0).to(dtype), unused


def _targets(label: Tensor, y_len: Tensor, valid: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each cell: a class that is safe to look up, whether it has a label edge, and whether that is out of range."""
    given = pad(label.long(), (0, 1))[:, None]
    safe = given.clamp(0, classes - 1)
    emits = valid & (torch.arange(valid.shape[2], device=valid.device) < y_len[:, None, None])
    return safe, emits, emits & (safe != given)


def edge_scores(
    x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, offsets: Tensor | None, frames: int, blank: int, raw: bool
) -> tuple[Tensor]:
    """Four values for each cell: its two edges' log-probabilities, and the shift and log-sum of its softmax.

    `x` holds logits if `raw`, else log-probabilities. Values outside the lattice mean nothing.
    """
    _, valid, _ = _cells(f_len, y_len, offsets, x.shape[0], frames, label.shape[1] + 1)
    rows, dtype = _rows(f_len, y_len, offsets, valid), compute_dtype([x.dtype])
    matrix, _ = _matrix(x, rows, valid, dtype)
    if raw:
        peak = matrix.detach().amax(1, keepdim=True)
        shift, log_sum = peak[rows, 0], (matrix - peak).exp().sum(1).log()[rows]
    else:
        shift = log_sum = matrix.new_zeros(valid.shape)
    targets, _, unknown = _targets(label, y_len, valid, x.shape[-1])
    scores = torch.stack([matrix[rows, blank], matrix[rows, targets].masked_fill(unknown, nan)])
    return (torch.cat([scores - shift - log_sum, shift[None], log_sum[None]]),)


def _log_add(first: Tensor, second: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return torch.logaddexp(first, second)
    # The derivatives of torch's function are NaN where an argument is -inf.
    peak = torch.maximum(first, second).detach()
    empty = peak == -inf
    shift = peak.masked_fill(empty, 0)
    total = ((first - shift).exp() + (second - shift).exp()).masked_fill(empty, 1)
    return (total.log() + shift).masked_fill(empty, -inf)


def _diagonals(values: Tensor, fill: float) -> tuple[Tensor, ...]:
    """For each d, the cells (d - u, u), which do not depend on one another."""
    batch, frames, positions = values.shape
    d, u = coordinates(frames + positions - 1, positions, values.device)
    t = (d - u).masked_fill(d < u, frames).clamp(max=frames)
    return pad(values, (0, 0, 0, 1), value=fill).gather(1, t.expand(batch, -1, -1)).unbind(1)


def path_sums(edges: Tensor, f_len: Tensor, y_len: Tensor, offsets: Tensor | None, rows: int) -> tuple[Tensor]:
    """alpha and beta: the log-probability of reaching each cell, and of finishing from it. 0 outside the lattice."""
    _, batch, frames, positions = edges.shape
    sound, valid, final = _cells(f_len, y_len, offsets, rows, frames, positions)
    t, u = coordinates(frames, positions, edges.device)
    blanks = _diagonals(edges[0].masked_fill(~valid, -inf), -inf)
    labels = _diagonals(edges[1].masked_fill(~valid | (u >= y_len[:, None, None]), -inf), -inf)
    nowhere = edges.new_full((batch, positions), -inf)

    alphas = [nowhere.masked_fill(u[0] == 0, 0)]
    for blank, label in zip(blanks[:-1], labels):
        alphas.append(_log_add(alphas[-1] + blank, pad(alphas[-1] + label, (1, 0), value=-inf)[:, :-1]))
    betas = [nowhere]
    for blank, label, ends in zip(blanks[::-1], labels[::-1], _diagonals(final, False)[::-1]):
        after_label = pad(betas[-1], (0, 1), value=-inf)[:, 1:]
        betas.append(_log_add(betas[-1].masked_fill(ends, 0) + blank, after_label + label))

    sums = torch.stack([torch.stack(alphas, 1), torch.stack(betas[:0:-1], 1)])
    sums = sums.gather(2, (t + u).expand(2, batch, -1, -1)).masked_fill(~valid, 0)
    return (sums.masked_fill(~sound[:, None, None] & (t + u == 0), nan),)


def gradient(
    x: Tensor, grad: Tensor, edges: Tensor, sums: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor,
    offsets: Tensor | None, blank: int, through_softmax: bool,
) -> tuple[Tensor]:  # fmt: skip
    """The gradient of the logits, or else of the log-probabilities."""
    sound, valid, final = _cells(f_len, y_len, offsets, x.shape[0], edges.shape[2], edges.shape[3])
    rows = _rows(f_len, y_len, offsets, valid)
    targets, emits, _ = _targets(label, y_len, valid, x.shape[-1])
    alpha, beta = sums[0], sums[1].masked_fill(~valid, -inf)
    after_blank = pad(beta, (0, 0, 0, 1), value=-inf)[:, 1:].masked_fill(final, 0)
    after_label = pad(beta, (0, 1), value=-inf)[:, :, 1:]
    matrix, unused = _matrix(x, rows, valid, edges.dtype)
    count = matrix.shape[0]

    def flow(score: Tensor, after: Tensor, exists: Tensor) -> Tensor:
        """The share of all paths that take an edge, times the gradient of their loss."""
        share = (alpha + after - sums[1, :, :1, :1] + score).masked_fill(~exists, -inf).exp()
        return _by_row((share * grad.to(share.dtype)[:, None, None]).masked_fill(~exists, 0), rows, count)

    by_blank, by_label = flow(edges[0], after_blank, valid), flow(edges[1], after_label, emits)
    result = matrix.softmax(1) * (by_blank + by_label) if through_softmax else torch.zeros_like(matrix)
    columns = _by_row(targets * emits, rows, count).clamp(max=x.shape[-1] - 1)
    result.scatter_add_(1, torch.full_like(columns, blank), -by_blank).scatter_add_(1, columns, -by_label)
    unsound = ~sound[:, None, None].expand_as(valid).reshape(-1, 1) if offsets is None else unused & ~sound.all()
    return (result.masked_fill_(unsound, nan).to(x.dtype).reshape(x.shape).contiguous(),)
