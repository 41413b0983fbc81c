"""Batch norm whose batch is spread over several ranks."""

from __future__ import annotations

import copy
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from apogee._ops.batch_norm import ALONE, Running, batch_norm
from apogee._runtime.collectives import live_groups

_TORCHS_CLASSES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, *_BatchNorm.__mro__)
_HARMLESS_OVERRIDES = ("__init__", "__repr__", "_check_input_dim", "extra_repr", "_get_name", "reset_parameters")


class _SavedGroup:
    """A process group in a module's state. A copy shares it, and a pickle knows it by its ranks."""

    def __init__(self, group: Any) -> None:
        self.group, self.ranks = group, live_groups().get(group)

    def __deepcopy__(self, memo: Any) -> _SavedGroup:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"group": None, "ranks": self.ranks}

    def find(self) -> Any:
        """Making a group takes all ranks, and one rank may load alone. So the program has to make it."""
        for group, ranks in live_groups().items():
            if ranks == self.ranks:
                return group
        raise RuntimeError(
            f"This SyncBatchNorm was saved with a process group of the ranks {self.ranks}, and rank {dist.get_rank()} "
            "is in no such group. Pass this rank's group to convert_syncbn_model, or set the layer's process_group."
        )


class SyncBatchNorm(_BatchNorm):
    """`nn.BatchNorm*d` on the joined batch of `process_group`, for inputs of two or more dimensions.

    It computes `(x - mean) / sqrt(var + eps) * weight + bias`, with each channel's mean and variance over all ranks.
    Local batches may differ in size, or be empty. Without a process group it normalizes the local batch.
    Unlike `nn.SyncBatchNorm` it runs on CPUs too. In eval mode it never communicates.

    Args:
        process_group: the ranks that share statistics; by default all.
        channel_last: the channels are the last dimension of the shape, not the second.
        fuse_relu: end with a ReLU, after adding the optional second input `z`.

    Example:
        >>> SyncBatchNorm(1, eps=1e-12, fuse_relu=True)(torch.tensor([[1.0], [3.0]])).detach().flatten()
        tensor([0., 1.])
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
        running = Running(self.running_mean, self.running_var, momentum)
        if self.training and not self.track_running_stats:
            running = Running(None, None, momentum)
        if self.training and isinstance(self.process_group, _SavedGroup) and dist.is_initialized():
            self.process_group = self.process_group.find()
        use_batch, group = self.training or running.mean is None, self.process_group if self.training else ALONE
        options = (self.eps, use_batch, group, self.channel_last, self.fuse_relu)
        output = batch_norm(input, z, self.weight, self.bias, running, *options)
        if batches is not None:
            batches.add_(1)
        return output

    def __getstate__(self) -> dict[str, Any]:
        state, group = _attributes(self), self.process_group
        if group is not None and not isinstance(group, _SavedGroup):
            state["process_group"] = None if group is dist.group.WORLD else _SavedGroup(group)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(self.process_group, _SavedGroup) and self.process_group.group is not None:
            self.process_group = self.process_group.group


def _attributes(layer: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(layer).items() if key != "_compiled_call_impl"}


def convert_syncbn_model(module: nn.Module, process_group: Any = None, channel_last: bool = False) -> nn.Module:
    """Replace each batch norm in `module` by a `SyncBatchNorm` with the very same parameters, buffers and hooks.

    Containers are edited in place. The result is `module`, unless that is a batch norm itself. A layer that does more
    than batch norm, or is still lazy, raises TypeError, and nothing is replaced.

    Args:
        process_group: as in `SyncBatchNorm`, for all the layers.
        channel_last: the same.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.BatchNorm2d(4))
        >>> weight = model[0].weight
        >>> type(convert_syncbn_model(model)[0]).__name__, model[0].weight is weight
        ('SyncBatchNorm', True)
    """
    replacements: dict[int, nn.Module] = {}
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm):
            obstacle = _obstacle(layer)
            if obstacle is not None:
                raise TypeError(f"{name or 'The module'} is a {type(layer).__name__} {obstacle}")
            replacements[id(layer)] = _synchronized(layer, process_group, channel_last)
    for parent in list(module.modules()):
        for name, child in list(parent._modules.items()):  # named_children would miss a layer's second name
            if id(child) in replacements:
                parent.add_module(name, replacements[id(child)])
    return replacements.get(id(module), module)


def _obstacle(layer: nn.Module) -> str | None:
    if isinstance(layer, LazyModuleMixin):
        return "that does not know its size yet. Run one batch through the model before converting it."
    lost = ", which a SyncBatchNorm would leave out. Derive it from SyncBatchNorm, or convert only the other layers."
    is_ours = isinstance(layer, SyncBatchNorm)
    if layer._modules and not is_ours:
        return f"with layers of its own ({', '.join(layer._modules)}){lost}"
    classes = () if is_ours else [kind for kind in type(layer).__mro__ if kind not in _TORCHS_CLASSES]
    for owner in (layer, *classes):
        for name in vars(owner):
            is_method = callable(vars(owner)[name]) and callable(getattr(_BatchNorm, name, None))
            if is_method and name not in _HARMLESS_OVERRIDES:
                return f"with a `{name}` of its own{lost}"
    return None


def _synchronized(layer: nn.Module, process_group: Any, channel_last: bool) -> nn.Module:
    result = object.__new__(type(layer) if isinstance(layer, SyncBatchNorm) else SyncBatchNorm)
    # The dicts of hooks are shared, so that their handles still remove them.
    vars(result).update(_attributes(layer), process_group=process_group, channel_last=channel_last)
    for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "_load_state_dict_pre_hooks"):
        vars(result)[name] = copy.copy(vars(layer)[name])
    hooks: dict[int, Any] = result._load_state_dict_pre_hooks
    for key, hook in hooks.items():
        if getattr(hook, "with_module", False):  # it holds a weak reference to the old layer
            hooks[key] = type(hook)(hook.hook, result)
    return result
