"""Which dimensions of a model's tensors must be permuted together for its function to stay the same.

An operation that is not listed here pins the order of all the channels that it touches.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, Iterable, NamedTuple, Optional, Sequence

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from apex.contrib.sparsity._tracing import Trace, is_intercepted
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apogee._multi_tensor.overlap import clusters, extent
from apogee._runtime.tensors import is_plain


def _operations(names: str) -> set[Any]:
    """Modules, functions and the names of methods. Those that this torch lacks are left out."""
    found = [getattr(owner, name, None) for name in names.split() for owner in (nn, functional, torch, operator)]
    return {*names.split(), *filter(None, found)}


_ELEMENTWISE = _operations(
    "Identity ReLU ReLU6 LeakyReLU ELU SELU GELU SiLU Mish Sigmoid Tanh Hardswish Hardsigmoid Hardtanh Softplus "
    "Dropout Dropout2d Dropout3d relu relu_ relu6 leaky_relu elu selu gelu silu mish sigmoid tanh hardswish "
    "hardsigmoid hardtanh softplus dropout contiguous clone add add_ iadd sub mul mul_ imul div truediv neg"
)
_POOLS = {  # with the number of dimensions that each works on
    operation: n
    for n in (1, 2, 3)
    for operation in _operations(
        f"MaxPool{n}d AvgPool{n}d AdaptiveMaxPool{n}d AdaptiveAvgPool{n}d "
        f"max_pool{n}d avg_pool{n}d adaptive_max_pool{n}d adaptive_avg_pool{n}d"
    )
}
_CONVOLUTIONS = {nn.Conv1d: 3, nn.Conv2d: 4, nn.Conv3d: 5}  # with the dimensions of a batch
_BATCH_NORMS = _operations("BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm")
_LAYER_NORMS = {FusedLayerNorm, FusedRMSNorm, *_operations("LayerNorm RMSNorm")}


class Member(NamedTuple):
    tensor: Tensor
    dim: int  # after a flattening, each channel is a run of entries there
    is_input: bool


class Channels:
    """Dimensions that share one order. Joined sets point to a common root, which has the facts."""

    def __init__(self, width: int | None = None) -> None:
        self._parent: Channels | None = None
        self.width, self.is_pinned = width, width is None
        self.members: list[Member] = []

    @property
    def root(self) -> Channels:
        found = self
        while found._parent is not None:
            found = found._parent
        return found

    def join(self, other: Channels) -> None:
        small, large = sorted((self.root, other.root), key=lambda each: len(each.members))
        if small is not large:
            small._parent = large
            large.is_pinned |= small.is_pinned or small.width != large.width
            large.members += small.members


class _Flow(NamedTuple):
    """What is known of a tensor in the graph."""

    channels: Channels
    axis: int = 0  # of the channels, from the end; 0 if unknown
    dims: Optional[int] = None

    @property
    def has_channels_second(self) -> bool:
        return self.dims is not None and self.axis == 1 - self.dims


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


class Analysis:
    def __init__(self, traces: Iterable[Trace]) -> None:
        self._sets: dict[tuple[int, int], Channels] = {}  # by the id of a tensor, and a dimension
        self._pinned: set[int] = set()  # the tensors that something unknown reads
        for trace in traces:
            self._follow(trace)
        for channels in self.sets:
            for tensor, dim, _ in channels.members:
                channels.is_pinned |= id(tensor) in self._pinned or tensor.shape[dim] % (channels.width or 1) != 0

    @property
    def sets(self) -> list[Channels]:
        return list({id(each.root): each.root for each in self._sets.values()}.values())

    def has_seen(self, tensor: Tensor) -> bool:
        return id(tensor) in self._pinned or any((id(tensor), dim) in self._sets for dim in (0, 1))

    def _follow(self, trace: Trace) -> None:
        tensors = list(filter(is_plain, _tensors_of(trace.root)))
        for sharing in clusters([each.data_ptr() for each in tensors], list(map(extent, tensors))):
            self._pinned.update(id(tensors[index]) for index in sharing)
        flows: dict[fx.Node, _Flow] = {}
        for node in trace.graph.nodes:
            inputs = [flows[each] for each in node.all_input_nodes]
            used: Any = None
            if node.op in ("call_module", "get_attr"):
                used = functools.reduce(getattr, str(node.target).split("."), trace.root)
            flow = None
            if node.op == "call_module" and len(inputs) == 1 and not is_intercepted(used):
                flow = self._through_module(used, inputs[0])
            elif node.op in ("call_function", "call_method") and inputs:
                flow = _through_function(node, inputs)
            if flow is None:
                self._pinned.update(map(id, _tensors_of(used) if isinstance(used, nn.Module) else [used]))
                for each in inputs:
                    each.channels.root.is_pinned = True
            flows[node] = flow or _Flow(Channels())
        for node in trace.kept:
            flows[node].channels.root.is_pinned = True

    def _add(self, channels: Channels, dim: int, tensors: Sequence[Tensor | None], is_input: bool = False) -> None:
        for tensor in tensors:
            if tensor is not None and (id(tensor), dim) in self._sets:
                channels.join(self._sets[id(tensor), dim])
            elif tensor is not None:
                self._sets[id(tensor), dim] = channels
                channels.root.members.append(Member(tensor, dim, is_input))

    def _through_module(self, module: Any, flow: _Flow) -> _Flow | None:
        kind = type(module)
        if kind is nn.Embedding:
            flow.channels.root.is_pinned, output = True, Channels(module.embedding_dim)
            self._add(output, 1, [module.weight])
            self._add(Channels(), 0, [module.weight])  # the rows of a tied output layer
            return _Flow(output, -1)
        if kind is nn.Linear:
            return self._through_product(module, flow, -1, flow.dims)
        if kind in _CONVOLUTIONS and module.groups == 1:
            return self._through_product(module, flow, 1 - _CONVOLUTIONS[kind], _CONVOLUTIONS[kind])
        if kind in _CONVOLUTIONS:
            is_depthwise = module.groups == module.in_channels == module.out_channels
            scales_each = is_depthwise and flow.axis == 1 - _CONVOLUTIONS[kind]
        elif kind in _LAYER_NORMS:
            scales_each = len(module.normalized_shape) == 1 and flow.axis == -1
        else:
            scales_each = kind in _BATCH_NORMS and flow.has_channels_second
        if scales_each:
            names = ("weight", "bias", "running_mean", "running_var")
            self._add(flow.channels, 0, [getattr(module, name, None) for name in names])
            return flow
        if kind is nn.Flatten:
            return _flattened(flow) if (module.start_dim, module.end_dim) == (1, -1) else None
        return flow if kind in _ELEMENTWISE or -flow.axis > _POOLS.get(kind, -flow.axis) else None

    def _through_product(self, module: Any, flow: _Flow, axis: int, dims: int | None) -> _Flow:
        flow.channels.root.is_pinned |= flow.axis != axis
        output = Channels(len(module.weight))
        self._add(flow.channels, 1, [module.weight], is_input=True)
        self._add(output, 0, [module.weight, module.bias])
        return _Flow(output, axis, dims)


def _flattened(flow: _Flow) -> _Flow | None:
    return _Flow(flow.channels, -1, 2) if flow.has_channels_second else None


def _is_batch_size(value: Any, source: Any) -> bool:
    """`source.size(0)` or `source.shape[0]`."""
    if not isinstance(value, fx.Node) or value.args[1:] != (0,):
        return False
    asked: Any = value.args[0]
    if value.target is operator.getitem:
        return (asked.target, asked.args) == (getattr, (source, "shape"))
    return value.target == "size" and asked is source


def _through_function(node: fx.Node, inputs: Sequence[_Flow]) -> _Flow | None:
    first, target, rest = inputs[0], node.target, node.args[1:]
    if target in ("size", "dim") or (target is getattr and rest == ("shape",)):
        return _Flow(Channels())
    if target in ("flatten", torch.flatten):
        return _flattened(first) if (*rest, *node.kwargs.values()) == (1,) and "end_dim" not in node.kwargs else None
    if target in ("view", "reshape"):
        return _flattened(first) if len(rest) == 2 and _is_batch_size(rest[0], node.args[0]) and rest[1] == -1 else None
    if target in _ELEMENTWISE and all(each.axis == first.axis for each in inputs):
        for each in inputs[1:]:
            first.channels.join(each.channels)
        return first if len({each.dims for each in inputs}) == 1 else first._replace(dims=None)
    return first if len(inputs) == 1 and -first.axis > _POOLS.get(target, -first.axis) else None
