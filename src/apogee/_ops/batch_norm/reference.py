"""The steps of batch norm, between which ranks exchange their sums. Channels are dimension 1.

Vectors over the channels are float32, or float64 for float64 input. Every step is differentiable.
"""

from __future__ import annotations

from torch import Tensor

from apogee._runtime.tensors import compute_dtype


def values_per_channel(x: Tensor) -> int:
    return x.shape[0] * x.shape[2:].numel()


def channel_sums(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.dim())], dtype=compute_dtype([x.dtype]))


def centered(x: Tensor, mean: Tensor) -> Tensor:
    return x.to(mean.dtype) - _across(mean, x)


def statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance. Both are 0 for an empty batch."""
    count = max(values_per_channel(x), 1)
    mean = channel_sums(x) / count
    return mean, channel_sums(centered(x, mean).square()) / count


def merge(means: Tensor, variances: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the biased variance and the count of a batch, from a row for each of its parts."""
    total = counts.sum().to(means.dtype)
    shares = counts.unsqueeze(1) / total
    mean = (shares * means).sum(0)
    spread = means - mean
    return mean, (shares * variances).addcmul(shares * spread, spread).sum(0), total


def unbiased(variance: Tensor, total: Tensor) -> Tensor:
    return variance * (total / (total - 1))


def normalize(x: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return (centered(x, mean) * _across(inv_std * weight, x) + _across(bias, x)).to(x.dtype)


def gradient_sums(grad: Tensor, x: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """The sums of grad and of grad * (x - mean), then the gradients of the weight and of the bias."""
    plain, weighted = channel_sums(grad), channel_sums(centered(x, mean) * grad)
    return plain, weighted, weighted * inv_std, plain.clone()


def input_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor,
    plain: Tensor,
    weighted: Tensor,
    counts: Tensor,
) -> Tensor:
    """`plain` and `weighted` are the first two of `gradient_sums`, over the whole batch, which has `counts.sum()`."""
    total = counts.sum()
    slope = _across(weighted * inv_std.square() / total, x)
    return ((centered(grad, plain / total) - centered(x, mean) * slope) * _across(inv_std * weight, x)).to(x.dtype)


def _across(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.dim() - 2))
