"""The transducer's definitions, cell by cell. They are slow, and share no code with the ops that they check."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from apogee._runtime import tensors as _tensors


def _either(paths: list[Tensor]) -> Tensor:
    return paths[0] if len(paths) == 1 else torch.logaddexp(*paths)


def transducer_loss_reference(
    x: Tensor, label: Tensor, f_len: Tensor, y_len: Tensor, blank_idx: int, loss_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """alpha, beta, the gradient of the leaf `x` after a backward of `loss_grad`, and the loss."""
    log_probabilities = x.to(_tensors.compute_dtype([x.dtype])).log_softmax(-1)
    scores = log_probabilities.detach().cpu()
    alphas, betas = scores.new_zeros((2, *x.shape[:3]))
    scores_grad = torch.zeros_like(scores)
    for b, (frames, last, labels) in enumerate(zip(f_len.tolist(), y_len.tolist(), label.tolist())):
        alpha, beta, score = alphas[b], betas[b], scores[b]
        cells = list(itertools.product(range(frames), range(last + 1)))
        for t, u in cells[1:]:
            paths = [alpha[t - 1, u] + score[t - 1, u, blank_idx]] if t > 0 else []
            paths += [alpha[t, u - 1] + score[t, u - 1, labels[u - 1]]] if u > 0 else []
            alpha[t, u] = _either(paths)
        exits = []
        for t, u in reversed(cells):
            steps = [(blank_idx, beta[t + 1, u])] if t + 1 < frames else []
            steps += [(labels[u], beta[t, u + 1])] if u < last else []
            steps = steps or [(blank_idx, scores.new_zeros(()))]
            beta[t, u] = _either([score[t, u, symbol] + rest for symbol, rest in steps])
            exits += [(t, u, symbol, rest) for symbol, rest in steps]
        for t, u, symbol, rest in exits:
            scores_grad[b, t, u, symbol] -= (alpha[t, u] + rest - beta[0, 0] + score[t, u, symbol]).exp()
    log_probabilities.backward(scores_grad.to(x.device) * loss_grad.detach().to(scores.dtype)[:, None, None, None])
    return alphas.to(x.device), betas.to(x.device), x.grad, -betas[:, 0, 0].to(x.device, x.dtype)


def transducer_joint_reference(
    f: Tensor, g: Tensor, h_grad: Tensor, f_len: Tensor, g_len: Tensor, pack_output: bool, relu: bool, dropout: bool,
    dropout_prob: float = 0, mask: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:  # fmt: skip
    """The result, and the gradients of the leaves `f` and `g` after a backward of the unpacked `h_grad`."""
    wide = _tensors.compute_dtype([f.dtype])
    h = f.to(wide)[:, :, None] + g.to(wide)[:, None]
    if relu:
        h = h.relu()
    if dropout:
        if mask is None:
            raise NotImplementedError("The reference needs the mask that dropout used.")
        h = h * mask * (1 / (1 - dropout_prob))
    h.backward(h_grad.to(wide))
    valid = torch.zeros(h.shape[:3], dtype=torch.bool, device=h.device)
    for b, (frames, positions) in enumerate(zip(f_len.tolist(), g_len.tolist())):
        valid[b, :frames, :positions] = True
    result = h.detach()[valid] if pack_output else h.detach().masked_fill(~valid[..., None], -1)
    return result.to(f.dtype), f.grad, g.grad
