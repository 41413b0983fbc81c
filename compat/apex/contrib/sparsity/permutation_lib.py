"""Reordering a model's channels, so that 2:4 pruning keeps more of its weights' magnitude."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any, ClassVar, Mapping, Sequence

import torch
from torch import Tensor, nn

from apex.contrib.sparsity._channels import Analysis, Channels, Member
from apex.contrib.sparsity._search import search
from apex.contrib.sparsity._tracing import Trace, traces
from apex.parallel import DistributedDataParallel


def _unwrapped(model: nn.Module) -> nn.Module:
    wrappers = (nn.DataParallel, nn.parallel.DistributedDataParallel, DistributedDataParallel)
    return _unwrapped(model.module) if isinstance(model, wrappers) else model


def _reorder(tensor: Tensor, dim: int, order: Tensor) -> None:
    runs = tensor.unflatten(dim, (len(order), tensor.shape[dim] // len(order)))
    tensor.copy_(runs.index_select(dim, order.to(tensor.device)).flatten(dim, dim + 1))


def _dump(trace: Trace, path: str | Path) -> None:
    nodes = {
        node.name: dict(op=node.op, target=str(node.target), inputs=[each.name for each in node.all_input_nodes])
        for node in trace.graph.nodes
    }
    Path(path).write_text(json.dumps(nodes, indent=1), encoding="utf-8")


def _decline(reason: str) -> bool:
    warnings.warn(
        f"The channels keep their order, because {reason}. The masks are valid, but keep less magnitude. "
        "Pass allow_permutation=False to prune without trying.",
        stacklevel=4,
    )
    return False


class Permutation:
    """One state for the process, as in `ASP`. The search touches no global random state, and never communicates."""

    _seed = 1
    _verbosity = 0
    _graph_path: ClassVar[Path | None] = None
    _sparse: ClassVar[Sequence[Sequence[Any]]] = ()
    _names: ClassVar[Mapping[int, str]] = {}
    _stats: ClassVar[tuple[list[str], list[str], list[tuple[str, int]]]] = ([], [], [])

    @classmethod
    def set_identical_seed(cls, identical_seed: int = 1) -> None:
        """The seed of the search alone."""
        cls._seed = identical_seed

    @classmethod
    def reset_seed(cls) -> None:
        """Needs no doing: each search starts from the seed."""

    @classmethod
    def set_tcpstore_port(cls, tcpstore_port: int) -> None:
        """No port is opened: ranks with equal weights find equal orders by themselves."""

    @classmethod
    def set_permutation_saving_params(
        cls, allow_permutation: bool = False, save_permutation_graph: bool = False, permutation_output_dir: str = "."
    ) -> None:
        path = Path(permutation_output_dir, "model_offline_permutation_graph.json")
        cls._graph_path = path if allow_permutation and save_permutation_graph else None

    @classmethod
    def set_permutation_params_from_asp(
        cls,
        model: nn.Module,
        sparse_parameters: Sequence[Sequence[Any]],
        all_parameters: Sequence[Sequence[Any]],
        verbosity: int,
    ) -> None:
        """Both list (module's name, module, parameter's name, parameter), and the first adds (mask, pruned values)."""
        cls._sparse, cls._verbosity = sparse_parameters, verbosity
        cls._names = {id(param): f"{owner}.{name}" for owner, _, name, param in all_parameters}

    @classmethod
    def get_permutation_stats(cls) -> tuple[list[str], list[str], list[tuple[str, int]]]:
        """Of the last `permute_model`: the parameters permuted along their input channels; those permuted along their
        output channels; and (parameter, dimension) where a pruned one could not be permuted."""
        return cls._stats

    @classmethod
    def permute_model(
        cls,
        model: nn.Module,
        dump_fx_graph: bool = False,
        save_dumped_fx_graph: str = "./model_permutation_graph.json",
        *,
        optimizer_state: Mapping[Any, Any] | None = None,
    ) -> bool:
        """Permute in place, with the gradients, masks and `optimizer_state`. False, with a warning, if it cannot."""
        model, state = _unwrapped(model), optimizer_state or {}
        cls._stats = ([], [], [(cls._name(entry[3]), 1) for entry in cls._sparse])
        if not cls._sparse:
            return True
        if not _follows_parameters(state, model):
            return _decline("the optimizer already has state that is not shaped like the model's parameters")
        try:
            traced = traces(model)
        except Exception as error:  # tracing runs the user's code on stand-ins, and may raise anything
            return _decline(f"torch.fx cannot trace the model ({type(error).__name__}: {error})")
        analysis = Analysis(traced)
        for name, param in model.named_parameters():
            if not analysis.has_seen(param):
                return _decline(f"forward does not use {name}, so some other method may depend on their order")
        for path in (save_dumped_fx_graph if dump_fx_graph else None, cls._graph_path):
            if path is not None:
                _dump(traced[0], path)
        with torch.no_grad():
            orders = [(each, cls._search(each)) for each in analysis.sets if not each.is_pinned]
            cls._apply(
                [(member, order) for each, order in orders if order is not None for member in each.members], state
            )
        return True

    @classmethod
    def _name(cls, tensor: Tensor) -> str:
        return cls._names.get(id(tensor), "")

    @classmethod
    def _search(cls, channels: Channels) -> Tensor | None:
        sparse, width = {id(entry[3]) for entry in cls._sparse}, channels.width
        assert width is not None
        pruned = [tensor for tensor, dim, _ in channels.members if dim == 1 and id(tensor) in sparse]
        # After a flattening, a channel is a run of columns. Moving runs of four changes no group; moving others might.
        if any(tensor.shape[1] != width and tensor.shape[1] % (4 * width) for tensor in pruned):
            return None
        rows = [tensor.movedim(1, -1).reshape(-1, width) for tensor in pruned if tensor.shape[1] == width]
        if not rows:
            return None
        return torch.tensor(search(torch.cat([each.to(rows[0].device) for each in rows]), cls._seed), device="cpu")

    @classmethod
    def _apply(cls, orders: Sequence[tuple[Member, Tensor]], state: Mapping[Any, Any]) -> None:
        buffers: dict[int, list[Tensor | None]] = {}
        for _, _, _, param, *kept in cls._sparse:
            buffers.setdefault(id(param), []).extend(kept)
        for (tensor, dim, _), order in orders:
            for each in (tensor, tensor.grad, *buffers.get(id(tensor), ()), *state.get(tensor, {}).values()):
                if isinstance(each, Tensor) and each.shape == tensor.shape:
                    _reorder(each, dim, order)
        named = [(cls._name(tensor), is_input) for (tensor, _, is_input), _ in orders if cls._name(tensor)]
        inputs, outputs = ([name for name, is_input in named if is_input is side] for side in (True, False))
        cls._stats = (inputs, outputs, [entry for entry in cls._stats[2] if entry[0] not in inputs])
        if cls._verbosity >= 2:
            print(f"[ASP] Permuted the input channels of {len(inputs)} weights; {len(cls._stats[2])} keep their order.")


def _follows_parameters(state: Mapping[Any, Any], model: nn.Module) -> bool:
    """Whether each value is a scalar, or has an entry for each element of one of the model's parameters."""
    known = set(map(id, model.parameters()))

    def fits(value: Any, param: Tensor) -> bool:
        if isinstance(value, Tensor):
            return value.numel() == 1 or (value.shape == param.shape and value.layout is torch.strided)
        return value is None or isinstance(value, (int, float))

    return all(
        id(param) in known and all(fits(value, param) for value in values.values())
        for param, values in state.items()
        if not isinstance(values, dict) or values
    )
