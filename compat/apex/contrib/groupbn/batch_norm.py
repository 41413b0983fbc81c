from __future__ import annotations

from torch import Tensor

from apex.contrib._group_batch_norm import GroupBatchNorm


class BatchNorm2d_NHWC(GroupBatchNorm):
    """Batch norm of tensors whose shape is [N, H, W, C]. The last three arguments have no effect.

    Args:
        fuse_relu: end with a ReLU, after adding the optional second input `z`.
        bn_group: this many consecutive ranks share their statistics. If it is above 1, all must build the layer.
    """

    def __init__(
        self,
        num_features: int,
        fuse_relu: bool = False,
        bn_group: int = 1,
        max_cta_per_sm: int = 2,
        cta_launch_margin: int = 12,
        multi_stream: bool = False,
    ) -> None:
        super().__init__(num_features, bn_group)
        self.fuse_relu, self.bn_group = fuse_relu, bn_group
        self.max_cta_per_sm, self.cta_launch_margin, self.multi_stream = max_cta_per_sm, cta_launch_margin, multi_stream

    @property
    def minibatch_riv(self) -> Tensor:
        """1 / sqrt(variance + eps) of the last training batch."""
        return self._inverse_deviation

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        self._check_input_dim(x)
        if z is not None and not self.fuse_relu:
            raise AssertionError("A second input `z` needs fuse_relu=True.")
        if z is not None and z.shape != x.shape:
            raise RuntimeError(f"z has the shape {tuple(z.shape)}, and x {tuple(x.shape)}.")
        y = self._normalize(x.permute(0, 3, 1, 2), self.bn_group)
        if self.fuse_relu:  # before the last permutation, since autograd copies a view that is changed in place
            y = (y if z is None else y.add_(z.permute(0, 3, 1, 2))).relu_()
        return y.permute(0, 2, 3, 1).contiguous()
