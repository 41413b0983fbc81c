"""The process's microbatch calculator and timers, and helpers for a training loop."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import amp_C
from apex.multi_tensor_apply import multi_tensor_applier
from apex.transformer import parallel_state
from apex.transformer._collectives import start_reduce
from apex.transformer._device import current_device
from apex.transformer._printing import is_last_rank, print_rank_0, print_rank_last
from apex.transformer.enums import ModelType
from apex.transformer.microbatches import NumMicroBatchesCalculator, build_num_microbatches_calculator
from apex.transformer.pipeline_parallel._timers import _Timers
from apex.transformer.tensor_parallel.layers import param_is_not_tensor_parallel_duplicate
from apogee._runtime.tensors import compute_dtype

# Clients read and reset these.
_GLOBAL_NUM_MICROBATCHES_CALCULATOR: NumMicroBatchesCalculator | None = None
_GLOBAL_TIMERS: _Timers | None = None


def _reconfigure_microbatch_calculator(
    rank: int,
    rampup_batch_size: Sequence[Any] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> None:
    global _GLOBAL_NUM_MICROBATCHES_CALCULATOR
    _GLOBAL_NUM_MICROBATCHES_CALCULATOR = build_num_microbatches_calculator(
        rank, rampup_batch_size, global_batch_size, micro_batch_size, data_parallel_size
    )


def setup_microbatch_calculator(
    rank: int,
    rampup_batch_size: Sequence[Any] | None,
    global_batch_size: int,
    micro_batch_size: int,
    data_parallel_size: int,
) -> None:
    if _GLOBAL_NUM_MICROBATCHES_CALCULATOR is not None:
        raise AssertionError("The microbatch calculator is already set up.")
    _reconfigure_microbatch_calculator(rank, rampup_batch_size, global_batch_size, micro_batch_size, data_parallel_size)


def _calculator() -> NumMicroBatchesCalculator:
    if _GLOBAL_NUM_MICROBATCHES_CALCULATOR is None:
        raise AssertionError("There is no microbatch calculator yet. Call setup_microbatch_calculator first.")
    return _GLOBAL_NUM_MICROBATCHES_CALCULATOR


def get_num_microbatches() -> int:
    return _calculator().get()


def get_micro_batch_size() -> int:
    return _calculator().micro_batch_size


def get_current_global_batch_size() -> int:
    return _calculator().get_current_global_batch_size()


def update_num_microbatches(consumed_samples: int, consistency_check: bool = True) -> None:
    _calculator().update(consumed_samples, consistency_check)


def get_kth_microbatch(batch: Any, k: int) -> Any:
    """Slice each item of a list or tuple. Anything else, such as an iterator, is the step function's to slice."""
    if not isinstance(batch, (list, tuple)):
        return batch
    size, lengths = get_micro_batch_size(), [len(item) for item in batch]
    if min(lengths, default=0) < (k + 1) * size:
        raise AssertionError(f"Microbatch {k} of size {size} needs {(k + 1) * size} samples. The batch has {lengths}.")
    return [item[k * size : (k + 1) * size] for item in batch]


def _split_batch_into_microbatch(
    batch: Sequence[Any], *, _micro_batch_size: int | None = None, _global_batch_size: int | None = None
) -> Iterator[list[Any]]:
    size = _micro_batch_size or get_micro_batch_size()
    for first in range(0, _global_batch_size or get_current_global_batch_size(), size):
        yield [item[first : first + size] for item in batch]


def _set_timers() -> None:
    global _GLOBAL_TIMERS
    if _GLOBAL_TIMERS is not None:
        raise AssertionError("The timers are already set up.")
    _GLOBAL_TIMERS = _Timers()


def get_timers() -> _Timers:
    if _GLOBAL_TIMERS is None:
        raise AssertionError("There are no timers yet. Call _set_timers first.")
    return _GLOBAL_TIMERS


def get_autoresume() -> None:
    return None


def listify_model(model: Any) -> list[nn.Module]:
    return model if isinstance(model, list) else [model]


def unwrap_model(model: Any, module_instances: Any = (DistributedDataParallel,)) -> Any:
    if isinstance(model, list):
        return [unwrap_model(chunk, module_instances) for chunk in model]
    while isinstance(model, module_instances):
        model = model.module
    return model


def get_model_type(model: nn.Module) -> ModelType:
    return getattr(unwrap_model(model), "model_type", ModelType.encoder_or_decoder)


def average_losses_across_data_parallel_group(losses: Sequence[Tensor]) -> Tensor:
    own = torch.stack([loss.detach().reshape(()) for loss in losses])
    total = start_reduce(own.to(compute_dtype([own.dtype])), parallel_state.get_data_parallel_group())()
    return (total / parallel_state.get_data_parallel_world_size()).to(
        own.dtype if own.is_floating_point() else total.dtype
    )


def param_is_not_shared(param: Tensor) -> bool:
    return not getattr(param, "shared", False)


def calc_params_l2_norm(model: Any, bf16: bool) -> float:
    """The norm of the whole model, with each parameter counted once. Sums are never below float32."""
    params = nn.ModuleList(listify_model(model)).parameters()
    counted = [p.detach() for p in params if param_is_not_shared(p) and param_is_not_tensor_parallel_duplicate(p)]
    squares = torch.zeros(1, dtype=torch.float64, device=current_device())
    if counted:
        flag = counted[0].new_zeros(1, dtype=torch.int32)
        norm, _ = multi_tensor_applier(amp_C.multi_tensor_l2norm, flag, [counted], False)
        squares.copy_(norm).square_()
    return start_reduce(squares, parallel_state.get_model_parallel_group())().item() ** 0.5


def get_ltor_masks_and_position_ids(
    data: Tensor, eod_token: int, reset_position_ids: bool, reset_attention_mask: bool, eod_mask_loss: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For tokens [batch, sequence]: the attention mask, True where hidden; the loss mask; and the positions."""
    rows, length = data.shape
    places, ends = torch.arange(length, device=data.device), data == eod_token
    # The place where each token's document starts. The roll's wrap-around lands on place 0, and so does no harm.
    starts = (places * ends.roll(1, 1)).cummax(1).values
    hidden = (places > places[:, None]).view(1, 1, length, length)
    if reset_attention_mask:
        hidden = hidden | (places < starts.view(rows, 1, length, 1))
    loss_mask = ~ends if eod_mask_loss else torch.ones_like(ends)
    return hidden, loss_mask.float(), places - starts if reset_position_ids else places.repeat(rows, 1)


def report_memory(name: str) -> None:
    if parallel_state.get_data_parallel_rank() == 0:
        figures = {
            "allocated": torch.cuda.memory_allocated,
            "max allocated": torch.cuda.max_memory_allocated,
            "reserved": torch.cuda.memory_reserved,
            "max reserved": torch.cuda.max_memory_reserved,
        }
        on_gpu = torch.cuda.is_available()
        readings = " | ".join(f"{label}: {read() / 2**20 if on_gpu else 0:.1f}" for label, read in figures.items())
        print(f"[Rank {dist.get_rank()}] {name} memory (MB) | {readings}", flush=True)


def print_params_min_max_norm(optimizer: Any, iteration: int) -> None:
    lines = ["iteration, rank, index, tensor-model-parallel, min, max, norm"]
    params = (param for group in optimizer.optimizer.param_groups for param in group["params"])
    for index, param in enumerate(params, 1):
        values, is_cut = param.detach().to(compute_dtype([param.dtype])), getattr(param, "tensor_model_parallel", False)
        figures = ", ".join(f"{float(figure):.6E}" for figure in (values.min(), values.max(), values.norm()))
        lines.append(f"{iteration}, {dist.get_rank()}, {index}, {int(is_cut)}, {figures}")
    print("\n".join(lines), flush=True)
