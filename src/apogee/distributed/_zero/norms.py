"""The norm of the reduced gradients, and the clipping that follows from it."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import jobs
from apogee._multi_tensor.plan import Plan
from apogee._runtime.tensors import Scalar
from apogee.distributed._zero.gradients import Gradients
from apogee.distributed._zero.layout import Layout, Slot, cut


class Norms:
    """Measures gradients times a scale. With `cache`, the norm of them all is measured once for each reduction."""

    def __init__(self, layout: Layout, gradients: Gradients, cache: bool) -> None:
        self._layout, self._gradients, self._caches = layout, gradients, cache
        self._known: tuple[int, Tensor, Tensor] | None = None  # the gradients' revision, the norm, its scale
        self._clips: list[tuple[Scalar, Tensor, Tensor]] = []  # the limit, the norm, the factor

    def forget(self) -> None:
        self._known = None
        self._clips.clear()

    def of_all(self, scale: Tensor, force: bool) -> Tensor:
        revision = self._gradients.revision
        if force or not self._caches or self._known is None or self._known[0] != revision:
            norm = self._measure([bucket.grads_shard for bucket in self._layout.buckets], scale)
            self._known = (revision, norm, scale.clone())
        _, norm, old_scale = self._known
        return torch.where(scale == old_scale, norm, norm * (scale / old_scale).abs())

    def of_some(self, slots: Sequence[Slot], scale: Tensor) -> Tensor:
        fragments = [fragment for slot in slots for fragment in slot.fragments if fragment.in_local_shard]
        buckets = self._layout.buckets
        return self._measure([cut(buckets[f.bucket_id].grads_shard, f.shard_range) for f in fragments], scale)

    def clipping_factor(self, norm: Tensor, max_norm: Scalar) -> Tensor:
        factor = jobs.clipping_factor(norm, max_norm)
        self._clips.append((max_norm, norm.clone(), factor))
        return factor

    def before_clipping(self, inv_scale: Tensor) -> Tensor:
        """What to multiply the scale by now, to get what multiplying it by `inv_scale` before any clipping gives."""
        for max_norm, norm, factor in self._clips:
            inv_scale = inv_scale * (jobs.clipping_factor(norm * inv_scale, max_norm) / factor)
        return inv_scale

    def _measure(self, pieces: list[Tensor], scale: Tensor) -> Tensor:
        squares = jobs.row_totals(Plan([pieces]), self._layout.device, scale)
        # Unlike an all-reduce, this adds in one order on every replica, so all clip by the same factor.
        return self._layout.team.gather(squares.sum().view(1)).sum().sqrt()
