"""Float32 masters of a list of parameters, and the copies between the two."""

from __future__ import annotations

from typing import Iterable, Sequence

import torch
from torch import Tensor, nn

from apogee._multi_tensor import jobs
from apogee._multi_tensor.plan import Plan
from apogee._runtime.versions import mark_written


def make_master(param: Tensor) -> Tensor:
    return param.detach().to(torch.float32, copy=True).requires_grad_()


def prep_param_lists(model: nn.Module, flat_master: bool = False) -> tuple[list[Tensor], list[Tensor]]:
    """The parameters that require grad, and their float32 copies. `flat_master` joins the copies into one vector."""
    params: list[Tensor] = [param for param in model.parameters() if param.requires_grad]
    if not flat_master:
        return params, [make_master(param) for param in params]
    device = params[0].device if params else None
    flat = nn.Parameter(torch.empty(sum(param.numel() for param in params), dtype=torch.float32, device=device))
    _copy(params, _pieces(flat, params))
    flat.grad = torch.zeros_like(flat)
    return params, [flat]


def model_grads_to_master_grads(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat_master: bool = False
) -> None:
    """Copy the gradients as they are, scaled or not. A missing one becomes None, or zeros in a flat master."""
    params, masters = _checked_lists(model_params, master_params, flat_master)
    if not flat_master:
        _copy(*pair_gradients(params, masters))
        return
    flat, grads = masters[0], [param.grad for param in params]
    if flat.grad is None:
        flat.grad = torch.zeros_like(flat)
    elif any(grad is None for grad in grads):
        flat.grad.zero_()
    pairs = [(grad, piece) for grad, piece in zip(grads, _pieces(flat.grad, params)) if grad is not None]
    _copy([grad.to_dense() if grad.is_sparse else grad for grad, _ in pairs], [piece for _, piece in pairs])


def master_params_to_model_params(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat_master: bool = False
) -> None:
    """Round the masters into the model's parameters, in place."""
    params, masters = _checked_lists(model_params, master_params, flat_master)
    _copy(_pieces(masters[0], params) if flat_master else masters, params)


def pair_gradients(params: Sequence[Tensor], masters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The model's gradients, and for each a master's gradient to overwrite. The other masters lose theirs."""
    sources, targets = [], []
    for param, master in zip(params, masters):
        source, target = param.grad, master.grad
        if source is None:
            master.grad = None
            continue
        if source.is_sparse:
            master.grad = target = source.detach().to(master.device, master.dtype, copy=True)
        elif target is None or target.is_sparse:
            master.grad = target = torch.empty_like(master)
        sources.append(source)
        targets.append(target)
    return sources, targets


def _checked_lists(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat: bool
) -> tuple[list[Tensor], list[Tensor]]:
    params, masters = list(model_params), list(master_params)
    shapes = [(sum(param.numel() for param in params),)] if flat else [param.shape for param in params]
    if len(masters) != len(shapes):
        raise ValueError(f"master_params has {len(masters)} tensors, but needs {len(shapes)} with flat_master={flat}.")
    for index, (master, shape) in enumerate(zip(masters, shapes)):
        if master.shape != shape:
            raise ValueError(f"master_params[{index}] has shape {tuple(master.shape)}, but needs {tuple(shape)}.")
    return params, masters


def _pieces(flat: Tensor, params: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.detach().split([param.numel() for param in params]) if params else ()
    return [piece.view(param.shape) for piece, param in zip(pieces, params)]


def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    if targets:
        sources = [x if x.device == y.device else x.detach().to(y.device) for x, y in zip(sources, targets)]
        Plan([sources, targets], written=[1], sparse=[0, 1]).run(jobs.scale, 1.0)
        mark_written(targets)
