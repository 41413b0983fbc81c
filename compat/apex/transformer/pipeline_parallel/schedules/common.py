"""Building a stage's model. The single steps are here too, for clients that write their own schedule."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import nn

from apex.normalization import FusedLayerNorm
from apex.transformer import parallel_state
from apex.transformer._device import current_device
from apex.transformer.enums import ModelType
from apex.transformer.pipeline_parallel.schedules._steps import (
    Batch,
    FwdStepFunc,
    LossFunc,
    backward_step,
    custom_backward,
    forward_step,
    free_output_tensor,
)
from apex.transformer.pipeline_parallel.utils import listify_model
from apex.transformer.tensor_parallel.layers import set_defaults_if_not_set_tensor_model_parallel_attributes


def _ends() -> dict[str, bool]:
    return {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }


def _encoder_decoder_role() -> dict[str, bool]:
    role = dict(
        _ends(),
        add_encoder=parallel_state.is_pipeline_stage_before_split(),
        add_decoder=parallel_state.is_pipeline_stage_after_split(),
    )
    if parallel_state.get_pipeline_model_parallel_world_size() > 1:
        rank = parallel_state.get_pipeline_model_parallel_rank()
        split = parallel_state.get_pipeline_model_parallel_split_rank()
        if split is None:
            raise RuntimeError("An encoder and a decoder on several stages need pipeline_model_parallel_split_rank_.")
        role["pre_process"] |= rank == split
        role["post_process"] |= rank == split - 1
    return role


def build_model(
    model_provider_func: Callable[..., nn.Module],
    wrap_with_ddp: bool = True,
    virtual_pipeline_model_parallel_size: int | None = None,
    model_type: ModelType = ModelType.encoder_or_decoder,
    *args: Any,
    **kwargs: Any,
) -> list[nn.Module]:
    """This rank's chunks of the model, on its device. The provider is told by keyword which ends each one holds."""
    chunks: list[Any] = []
    if virtual_pipeline_model_parallel_size is not None and parallel_state.get_pipeline_model_parallel_world_size() > 1:
        initialized = parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1
        if virtual_pipeline_model_parallel_size != initialized:
            raise RuntimeError(
                f"The virtual pipeline size is {virtual_pipeline_model_parallel_size} here, "
                f"but {initialized} in parallel_state."
            )
        for virtual_rank in range(virtual_pipeline_model_parallel_size):
            parallel_state.set_virtual_pipeline_model_parallel_rank(virtual_rank)
            chunks.append(model_provider_func(*args, **{**kwargs, **_ends()}))
    else:
        role = _encoder_decoder_role() if model_type == ModelType.encoder_and_decoder else _ends()
        chunks.append(model_provider_func(*args, **{**kwargs, **role}))

    device = current_device()
    for chunk in chunks:
        chunk.model_type = model_type
        for param in chunk.to(device).parameters():
            set_defaults_if_not_set_tensor_model_parallel_attributes(param)
    data_rank, tensor_rank, stage, _ = parallel_state.get_rank_info()
    if parallel_state.model_parallel_is_initialized() and data_rank == 0:
        count = sum(param.numel() for param in nn.ModuleList(chunks).parameters())
        print(f"Tensor rank {tensor_rank} of pipeline stage {stage} has {count} parameters.", flush=True)
    if not wrap_with_ddp:
        return chunks
    device_ids, group = [device.index] if device.type == "cuda" else None, parallel_state.get_data_parallel_group()
    return [nn.parallel.DistributedDataParallel(chunk, device_ids, process_group=group) for chunk in chunks]


def _get_params_for_weight_decay_optimization(
    model: Any, *, no_weight_decay_modules: Any = (FusedLayerNorm,)
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Two parameter groups: the weights, and without decay the biases and the parameters of those modules."""
    exempt: dict[torch.Tensor, bool] = {}  # a tied parameter comes up twice, and must be stepped once
    for module in nn.ModuleList(listify_model(model)).modules():
        for name, param in module.named_parameters(recurse=False):
            exempt.setdefault(param, name == "bias" or isinstance(module, no_weight_decay_modules))
    decayed, spared = ([param for param, is_exempt in exempt.items() if is_exempt == kind] for kind in (False, True))
    return {"params": decayed}, {"params": spared, "weight_decay": 0.0}
