"""Models that run in float16, float32 masters of their parameters, and the copies between the two."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_ as clip_grad_norm

from apex.fp16_utils.loss_scaler import to_python_float
from apogee._multi_tensor import jobs
from apogee._multi_tensor.masters import new_master
from apogee._multi_tensor.plan import Plan
from apogee._runtime.versions import mark_written
from apogee.amp._convert import convert_module, convert_modules


def _is_affine_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and bool(module.affine)


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Convert every submodule except affine batch norms, and return `network`."""
    convert_modules(network, dtype, _is_affine_batch_norm)
    return network


class tofp16(nn.Module):
    """A layer that makes its input float16."""

    def forward(self, input: Tensor) -> Tensor:
        return input.half()


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Make every affine batch norm in `module` float32, and return `module`."""
    for layer in filter(_is_affine_batch_norm, module.modules()):
        layer.float()
    return module


def network_to_half(network: nn.Module) -> nn.Sequential:
    """Make `network` float16 in place, with float32 batch norms, and put a cast of the input before it."""
    return nn.Sequential(tofp16(), BN_convert_float(convert_network(network, torch.float16)))


class FP16Model(nn.Module):
    """Makes `network` float16 in place, except for its affine batch norms, and casts its floating inputs."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any) -> Any:
        return self.network(*(x.half() if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs))


def prep_param_lists(model: nn.Module, flat_master: bool = False) -> tuple[list[Tensor], list[Tensor]]:
    """The parameters that require grad, and their float32 copies. `flat_master` joins the copies into one vector."""
    params: list[Tensor] = [param for param in model.parameters() if param.requires_grad]
    if not flat_master:
        return params, [new_master(param).requires_grad_() for param in params]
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
        _copy(*_pair_gradients(params, masters))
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


def _pair_gradients(params: Sequence[Tensor], masters: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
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
