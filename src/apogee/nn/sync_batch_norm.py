"""Batch norm whose batch is spread over several ranks."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from apogee.ops.sync_batch_norm import sync_batch_norm


class SyncBatchNorm(_BatchNorm):
    """`nn.BatchNorm*d` on the joined batch of `process_group`, for inputs of two or more dimensions.

    Local batches may differ in size, or be empty. Without a process group it normalizes the local batch.
    Unlike `nn.SyncBatchNorm` it runs on CPUs too, and with `track_running_stats=False` also synchronizes in eval mode.

    Args:
        process_group: the ranks that share statistics; by default all.
        channel_last: the channels are the last dimension of the shape, not the second.
        fuse_relu: end with a ReLU, after adding the optional second input `z`.
    """

    # Apex's pickles may lack these.
    channel_last = False
    fuse_relu = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group, self.channel_last, self.fuse_relu = process_group, channel_last, fuse_relu

    def _specify_process_group(self, process_group: Any) -> None:
        self.process_group = process_group

    def _specify_channel_last(self, channel_last: bool) -> None:
        self.channel_last = channel_last

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        batches = self.num_batches_tracked if self.training and self.track_running_stats else None
        momentum = self.momentum
        if momentum is None:
            momentum = 0.0 if batches is None else 1 / (int(batches) + 1)
        running = (self.running_mean, self.running_var)
        if self.training and not self.track_running_stats:
            running = (None, None)
        use_batch = self.training or running[0] is None
        options = (self.process_group, self.channel_last, self.fuse_relu)
        output = sync_batch_norm(input, z, self.weight, self.bias, *running, self.eps, use_batch, momentum, *options)
        if batches is not None:
            batches.add_(1)
        return output


def convert_syncbn_model(module: nn.Module, process_group: Any = None, channel_last: bool = False) -> nn.Module:
    """Replace each batch norm in `module` by a `SyncBatchNorm` with the very same parameters and buffers.

    Containers are edited in place. The result is `module`, unless that is a batch norm itself.
    """
    replacements: dict[int, nn.Module] = {}
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm):
            if layer._modules:
                raise TypeError(
                    f"{name or 'The module'} is a {type(layer).__name__} with layers of its own "
                    f"({', '.join(layer._modules)}), which a SyncBatchNorm would leave out."
                )
            replacements[id(layer)] = _synchronized(layer, process_group, channel_last)
    for parent in list(module.modules()):
        for name, child in list(parent._modules.items()):  # named_children would miss a layer's second name
            if id(child) in replacements:
                parent.add_module(name, replacements[id(child)])
    return replacements.get(id(module), module)


def _synchronized(layer: _BatchNorm, process_group: Any, channel_last: bool) -> nn.Module:
    options = (layer.eps, layer.momentum, layer.affine, layer.track_running_stats)
    relu = isinstance(layer, SyncBatchNorm) and layer.fuse_relu
    result = SyncBatchNorm(layer.num_features, *options, process_group, channel_last, relu)
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(result, name, getattr(layer, name))
    return result.train(layer.training)
