"""`initialize` and `deinitialize`."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Sequence

import torch
from torch import nn

from apogee._runtime.shards import is_dtensor
from apogee.amp import _casts, _models, _modes, _optimizer, _options, _torch_ddp
from apogee.amp._scaler import LossScaler
from apogee.amp._state import _amp_state, maybe_print, warn_or_err


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | bool | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
    *,
    half_dtype: torch.dtype = torch.float16,
    allow_banned: bool = False,
) -> Any:
    """Set models and optimizers up for mixed precision, in place, and return them as they were given.

    Call it after moving the models to their device and before wrapping them for data parallelism. It replaces the
    casts and the loss scalers of an earlier call, whose models it takes again. If it raises, nothing has changed.
    Unlike `torch.autocast`, O1's casts hold in the whole process. The last two arguments are not Apex's.

    Args:
        models: a module, or a list or tuple of them.
        optimizers: None, an optimizer, or a list or tuple of them.
        enabled: False makes all of amp a pass-through.
        opt_level: "O0" float32; "O1" casts around torch's functions; "O2" a 16-bit model with float32 batch norms
            and master weights; "O3" a 16-bit model. The next five arguments override a level's choices.
        cast_model_outputs: the dtype of the models' outputs; float32 by default if the models are cast.
        verbosity: 0 prints nothing, 1 the options and each overflow, and 2 each cast too.
        min_loss_scale: the least that a dynamic scale falls to.
        max_loss_scale: the most that it rises to.
        num_losses: how many loss scalers to keep, for `scale_loss(..., loss_id=)`.
        half_dtype: float16, or bfloat16, for which the loss scale defaults to 1.
        allow_banned: under O1, compute `binary_cross_entropy` on 16-bit input in float32 instead of refusing it.

    Example:
        >>> model = amp.initialize(torch.nn.Linear(2, 2), opt_level="O1", verbosity=0)
        >>> model.weight.dtype, model(torch.ones(1, 2)).dtype
        (torch.float32, torch.float16)
    """
    result = models if optimizers is None else (models, optimizers)
    if not enabled:
        _casts.uninstall()
        _amp_state.opt_properties, _amp_state.verbosity = _options.Properties(), verbosity
        return result

    overrides = dict(
        cast_model_type=cast_model_type,
        patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
        loss_scale=loss_scale,
    )
    properties, report = _options.resolve(opt_level, half_dtype, overrides)
    _options.require_float_dtype("cast_model_outputs", cast_model_outputs or None)
    model_list, optimizer_list = _checked_models(models), _checked_optimizers(optimizers)
    dtype = properties.cast_model_type or None
    _refuse_to_cast_dtensors(model_list, dtype)
    limits = dict(min_loss_scale=min_loss_scale, max_loss_scale=2.0**24 if max_loss_scale is None else max_loss_scale)
    scalers = [LossScaler(properties.loss_scale, **limits) for _ in range(num_losses)]  # type: ignore[arg-type]

    vars(_amp_state).update(limits, opt_properties=properties, verbosity=verbosity, loss_scalers=scalers)
    maybe_print(report, rank0=True)
    _casts.uninstall()
    for model in model_list:
        _models.restore_model(model)
    params = [param for model in model_list for param in model.parameters() if dtype not in (None, param.dtype)]
    precise = {id(param): param.data for param in params} if optimizer_list else {}
    for model in model_list:
        _models.prepare_model(model, dtype, bool(properties.keep_batchnorm_fp32), cast_model_outputs or None)
    for optimizer in optimizer_list:
        _optimizer.prepare_optimizer(optimizer, bool(properties.master_weights), precise)
    if properties.patch_torch_functions:
        tensors = (tensor for model in model_list for tensor in itertools.chain(model.parameters(), model.buffers()))
        _casts.install({tensor.device.type for tensor in tensors}, half_dtype, allow_banned=allow_banned)
        vars(_amp_state).pop("handle", None)  # it stood for the earlier casts
    return result


def deinitialize() -> None:
    """Leave torch as amp found it, and forget the scalers. Models and optimizers go on in plain float32.

    Apex has no such function.

    Example:
        >>> model = amp.initialize(torch.nn.Linear(2, 2), opt_level="O1", verbosity=0)
        >>> amp.deinitialize()
        >>> model(torch.ones(1, 2)).dtype
        torch.float32
    """
    _casts.uninstall(forget_registrations=True)
    _torch_ddp.stop_watching()
    _modes.stop_watching()
    optimizers = list(_optimizer.prepared.values())
    for optimizer in optimizers:
        optimizer._amp_step.end_delay()
        optimizer._amp_step.link()
    for model in list(_models.prepared.values()):
        _models.restore_model(model)
    for optimizer in optimizers:
        _optimizer.release_optimizer(optimizer)
    for name in ("opt_properties", "loss_scalers", "min_loss_scale", "max_loss_scale", "handle"):
        vars(_amp_state).pop(name, None)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _checked_models(models: Any) -> Sequence[nn.Module]:
    listed = _as_list(models)
    for model in listed:
        if not isinstance(model, nn.Module):
            raise TypeError(f"models must be a torch.nn.Module or a list of them, not {type(model).__name__}.")
        for wrapper in (nn.parallel.DistributedDataParallel, nn.parallel.DataParallel):
            if isinstance(model, wrapper):
                raise RuntimeError(
                    f"Incoming model is an instance of torch.nn.parallel.{wrapper.__name__}. "
                    "Call amp.initialize first, and wrap the model that it returns."
                )
        for path, module in () if _amp_state.allow_incoming_model_not_fp32 else model.named_modules():
            if not _models.was_narrowed(module):
                _refuse_float16("param", module.named_parameters(path, recurse=False))
                _refuse_float16("buffer", module.named_buffers(path, recurse=False))
    return listed


def _refuse_float16(kind: str, named: Iterable[tuple[str, torch.Tensor]]) -> None:
    for name, tensor in named:
        if tensor.dtype is torch.float16:
            expected = tensor.type().replace("Half", "Float")
            warn_or_err(
                f"Found {kind} {name} with type {tensor.type()}, expected {expected}. "
                "amp.initialize takes a float32 model at every level: do not call .half() on it."
            )


def _refuse_to_cast_dtensors(models: Sequence[nn.Module], dtype: torch.dtype | None) -> None:
    """A cast in place reaches neither their shards nor what FSDP2 keeps of them."""
    for name, param in (pair for model in models for pair in model.named_parameters()):
        if is_dtensor(param) and param.is_floating_point() and dtype not in (None, param.dtype):
            raise RuntimeError(
                f"Parameter {name} is a DTensor, which amp cannot cast to {dtype}. "
                "Use opt_level O1, or FSDP2's MixedPrecisionPolicy."
            )


def _checked_optimizers(optimizers: Any) -> Sequence[Any]:
    listed = [] if optimizers is None else _as_list(optimizers)
    for optimizer in listed:
        if any(kind.__name__ == "FP16_Optimizer" for kind in type(optimizer).__mro__):
            raise RuntimeError("An incoming optimizer is an FP16_Optimizer. Give amp.initialize the one inside it.")
        # Inside a list, Apex takes anything that behaves like an optimizer.
        if not (isinstance(optimizer, torch.optim.Optimizer) or (optimizer is not optimizers and _quacks(optimizer))):
            raise TypeError(f"optimizers must be an optimizer or a list of them, not {type(optimizer).__name__}.")
        _optimizer.check_optimizer(optimizer)
    if len(set(map(id, listed))) < len(listed):
        raise RuntimeError("A given optimizer should only be passed through amp.initialize once.")
    return listed


def _quacks(optimizer: Any) -> bool:
    return all(hasattr(optimizer, name) for name in ("param_groups", "state", "step", "zero_grad"))
