"""Toy models, with the step functions that run them in a pipeline."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import random
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from apex.transformer import tensor_parallel
from apex.transformer._printing import print_rank_0
from apex.transformer.pipeline_parallel.schedules.common import LossFunc
from apex.transformer.pipeline_parallel.utils import average_losses_across_data_parallel_group

TEST_SUCCESS_MESSAGE = ">> passed"


def print_separator(message: str) -> None:
    dist.barrier()
    print_rank_0(f" {message} ".center(80, "-"))
    dist.barrier()


def set_random_seed(seed: int) -> None:
    random.seed(seed)
    if importlib.util.find_spec("numpy") is not None:
        importlib.import_module("numpy").random.seed(seed)
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


class IdentityLayer(nn.Module):
    def __init__(self, size: Any, scale: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(scale * torch.randn(size))

    def forward(self) -> Tensor:
        return self.weight


class _ToyStage(nn.Module):
    def __init__(self, pre_process: bool, post_process: bool) -> None:
        super().__init__()
        self.pre_process, self.post_process = pre_process, post_process
        self.input_tensor: Tensor | None = None

    def set_input_tensor(self, input_tensor: Any) -> None:
        self.input_tensor = input_tensor[0] if isinstance(input_tensor, list) else input_tensor

    def _input(self, given: Any) -> Tensor:
        return given if self.input_tensor is None else self.input_tensor


class MyLayer(nn.Module):
    def __init__(self, hidden_size: int, pre_process: bool, post_process: bool) -> None:
        super().__init__()
        self.pre_process, self.post_process = pre_process, post_process
        self.layer = nn.Linear(hidden_size, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


class MyModel(_ToyStage):
    def __init__(self, hidden_size: int, pre_process: bool = False, post_process: bool = False, **role: bool) -> None:
        super().__init__(pre_process, post_process)
        self.layer = MyLayer(hidden_size, pre_process, post_process)

    def forward(self, x: Tensor | None) -> Tensor:
        return self.layer(self._input(x))


class ToyParallelMLP(_ToyStage):
    def __init__(
        self,
        hidden_size: int,
        pre_process: bool = False,
        post_process: bool = False,
        *,
        sequence_parallel_enabled: bool = False,
        **role: bool,
    ) -> None:
        super().__init__(pre_process, post_process)
        self.sequence_parallel_enabled = sequence_parallel_enabled
        self.dense_h_to_4h = tensor_parallel.ColumnParallelLinear(
            hidden_size,
            4 * hidden_size,
            gather_output=False,
            no_async_tensor_model_parallel_allreduce=True,
            sequence_parallel_enabled=sequence_parallel_enabled,
        )
        self.dense_4h_to_h = tensor_parallel.RowParallelLinear(
            4 * hidden_size, hidden_size, input_is_parallel=True, sequence_parallel_enabled=sequence_parallel_enabled
        )

    def forward(self, x: Tensor | None) -> Tensor:
        wide, _ = self.dense_h_to_4h(self._input(x))
        return self.dense_4h_to_h(nn.functional.gelu(wide))[0]


def model_provider_func(hidden_size: int, pre_process: bool, post_process: bool, **role: bool) -> MyModel:
    return MyModel(hidden_size, pre_process, post_process, **role)


def mlp_provider_func(hidden_size: int, pre_process: bool, post_process: bool, **options: bool) -> ToyParallelMLP:
    return ToyParallelMLP(hidden_size, pre_process, post_process, **options)


def process_batch(batch: Any) -> Any:
    return batch[0] if isinstance(batch, list) else batch


def _sum_as_loss(output: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    loss = output.sum()
    return loss, {"avg": average_losses_across_data_parallel_group([loss])}


def fwd_step_func(batch: Any, model: nn.Module) -> tuple[Tensor, LossFunc]:
    return model(process_batch(batch)), _sum_as_loss


@dataclasses.dataclass(frozen=True)
class ToyParallelMLPFwdBwdStepFunc:
    """`fwd_step_func` for a batch of [micro batch, sequence, hidden]."""

    sequence_parallel_enabled: bool

    def __call__(self, batch: Any, model: nn.Module) -> tuple[Tensor, LossFunc]:
        x = process_batch(batch)
        if isinstance(x, Tensor):
            x = x.transpose(0, 1).contiguous()
            if self.sequence_parallel_enabled:
                x = tensor_parallel.scatter_to_sequence_parallel_region(x)
        return fwd_step_func(x, model)
