"""Sample calls of the transducer loss, at the size of a speech model with a vocabulary of word pieces."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from apogee._ops.sample import Maker, Sample, Timed, bytes_of
from apogee._ops.transducer import arguments, transducer_loss


def _inputs(make: Maker, batch: int, frames: int, positions: int, classes: int) -> list[Any]:
    label = (make.labels(classes - 1, batch, positions - 1) + 1).int()
    lengths = [torch.full((batch,), size, dtype=torch.int32, device=make.device) for size in (frames, positions - 1)]
    return [make.leaf(batch, frames, positions, classes), label, *lengths, 0]


def _cell_by_cell(x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, blank: int) -> Tensor:
    losses = []
    for scores, labels, frames, last in zip(x.log_softmax(-1), label.tolist(), f_len.tolist(), y_len.tolist()):
        alpha: dict[tuple[int, int], Tensor] = {}
        for t in range(frames):
            for u in range(last + 1):
                paths = [alpha[t - 1, u] + scores[t - 1, u, blank]] if t else []
                paths += [alpha[t, u - 1] + scores[t, u - 1, labels[u - 1]]] if u else []
                alpha[t, u] = torch.stack(paths).logsumexp(0) if paths else x.new_zeros(())
        losses.append(-alpha[frames - 1, last] - scores[frames - 1, last, blank])
    return torch.stack(losses)


SAMPLES = [
    Sample(
        "transducer-loss",
        lambda x, label, f_len, y_len, blank: transducer_loss(*arguments(x, label, f_len, y_len, None, 0, blank), True),
        _cell_by_cell,
        _inputs,
        [(2, 2, 2, 3), (2, 2, 2, 1024), (1, 1, 2, 16392)],
        lambda x, *others: (None, 3 * bytes_of(x)),
        [Timed("32x200x64x1024", (32, 200, 64, 1024), torch.float16)],  # torchaudio takes no bfloat16
        [(2, 40, 12, 128)],
        times_torch=False,
    )
]
