"""The embedding and the two linear layers. Each rank holds its shard as a plain tensor."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor, nn
from torch.nn import functional, init

from apex.transformer._device import current_device
from apex.transformer.parallel_state import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from apex.transformer.tensor_parallel import mappings
from apex.transformer.tensor_parallel._linear import (
    LinearWithGradAccumulationAndAsyncCommunication,
    linear_with_grad_accumulation_and_async_allreduce,
    warn_of_unused,
)
from apex.transformer.tensor_parallel._partition import (
    _MODEL_PARALLEL_ATTRIBUTE_DEFAULTS,
    InitMethod,
    _initialize_affine_weight_cpu,
    _initialize_affine_weight_gpu,
    copy_tensor_model_parallel_attributes,
    param_is_not_tensor_parallel_duplicate,
    set_defaults_if_not_set_tensor_model_parallel_attributes,
    set_tensor_model_parallel_attributes,
)
from apex.transformer.utils import _share


def _shard(
    whole: tuple[int, int],
    dim: int,
    init_method: InitMethod,
    dtype: torch.dtype,
    on_cpu: bool,
    stride: int = 1,
    keep_whole: bool = False,
) -> tuple[nn.Parameter, Tensor | None]:
    """This rank's part of a new weight, and on request the weight that it was cut from."""
    shape = list(whole)
    shape[dim] //= get_tensor_model_parallel_world_size()
    weight = nn.Parameter(torch.empty(shape, dtype=dtype, device="cpu" if on_cpu else current_device()))
    if on_cpu:
        return weight, _initialize_affine_weight_cpu(
            weight, *whole, shape[dim], dim, init_method, stride, keep_whole, params_dtype=dtype
        )
    _initialize_affine_weight_gpu(weight, init_method, dim, stride)
    return weight, None


class VocabParallelEmbedding(nn.Module):
    """An embedding whose rows are cut among the ranks. Every rank returns the whole lookup."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        init_method: InitMethod = init.xavier_normal_,
        *,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx, self.max_norm, self.norm_type = None, None, 2.0
        self.scale_grad_by_freq = self.sparse = False
        self.tensor_model_parallel_size = get_tensor_model_parallel_world_size()
        self.num_embeddings_per_partition = _share(num_embeddings, "num_embeddings")
        self.vocab_start_index = get_tensor_model_parallel_rank() * self.num_embeddings_per_partition
        self.vocab_end_index = self.vocab_start_index + self.num_embeddings_per_partition
        self.weight, _ = _shard((num_embeddings, embedding_dim), 0, init_method, params_dtype, use_cpu_initialization)

    def forward(self, input_: Tensor) -> Tensor:
        options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        if self.tensor_model_parallel_size == 1:
            return functional.embedding(input_, self.weight, *options)
        ids = input_ - self.vocab_start_index
        nearest = ids.clamp(0, self.num_embeddings_per_partition - 1)
        own_rows = functional.embedding(nearest, self.weight, *options).masked_fill((ids != nearest).unsqueeze(-1), 0)
        return mappings._reduce_temporary(own_rows)


class ColumnParallelLinear(nn.Module):
    """A linear layer whose outputs are cut among the ranks.

    It returns `(y, None)`, or with `skip_bias_add` y without the bias, and the bias.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = True,
        init_method: InitMethod = init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        skip_bias_add: bool = False,
        *,
        no_async_tensor_model_parallel_allreduce: bool = False,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
        gradient_accumulation_fusion: bool = False,
        sequence_parallel_enabled: bool = False,
        accumulation_in_fp16: bool | None = None,
    ) -> None:
        super().__init__()
        warn_of_unused("accumulation_in_fp16", accumulation_in_fp16)
        alone = get_tensor_model_parallel_world_size() == 1
        self.async_tensor_model_parallel_allreduce = not (alone or no_async_tensor_model_parallel_allreduce)
        if sequence_parallel_enabled and alone:
            warnings.warn("sequence_parallel_enabled has no effect with one tensor-parallel rank.", stacklevel=2)
        if sequence_parallel_enabled and self.async_tensor_model_parallel_allreduce:
            raise RuntimeError(
                "`async_tensor_model_parallel_allreduce` and `sequence_parallel_enabled` cannot be enabled at the same "
                "time. Pass no_async_tensor_model_parallel_allreduce=True."
            )
        self.input_size, self.output_size = input_size, output_size
        self.output_size_per_partition = _share(output_size, "output_size")
        self.gather_output, self.skip_bias_add = gather_output, skip_bias_add
        self.gradient_accumulation_fusion = gradient_accumulation_fusion
        self.sequence_parallel_enabled = sequence_parallel_enabled
        drawing = init_method, params_dtype, use_cpu_initialization, stride, keep_master_weight_for_test
        self.weight, self.master_weight = _shard((output_size, input_size), 0, *drawing)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(self.weight.new_zeros(len(self.weight))) if bias else None)
        if self.bias is not None:
            set_tensor_model_parallel_attributes(self.bias, True, 0, stride)

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.gather_output and self.sequence_parallel_enabled and get_tensor_model_parallel_world_size() > 1:
            raise AssertionError("sequence_parallel_enabled needs gather_output=False.")
        sums = self.async_tensor_model_parallel_allreduce, self.sequence_parallel_enabled
        x = input_ if any(sums) else mappings.copy_to_tensor_model_parallel_region(input_)
        added, left = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        y = linear_with_grad_accumulation_and_async_allreduce(
            x, self.weight, added, self.gradient_accumulation_fusion, *sums
        )
        return mappings.gather_from_tensor_model_parallel_region(y) if self.gather_output else y, left


class RowParallelLinear(nn.Module):
    """A linear layer whose inputs are cut among the ranks. It returns what `ColumnParallelLinear` does.

    Every rank has the whole bias. With sequence parallelism, the caller must sum its gradient over the tensor group.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        init_method: InitMethod = init.xavier_normal_,
        stride: int = 1,
        keep_master_weight_for_test: bool = False,
        skip_bias_add: bool = False,
        *,
        params_dtype: torch.dtype = torch.float32,
        use_cpu_initialization: bool = False,
        gradient_accumulation_fusion: bool = False,
        sequence_parallel_enabled: bool = False,
        accumulation_in_fp16: bool | None = None,
    ) -> None:
        super().__init__()
        warn_of_unused("accumulation_in_fp16", accumulation_in_fp16)
        if sequence_parallel_enabled and not input_is_parallel:
            raise RuntimeError("sequence_parallel_enabled needs input_is_parallel=True.")
        self.input_size, self.output_size = input_size, output_size
        self.input_size_per_partition = _share(input_size, "input_size")
        self.input_is_parallel, self.skip_bias_add = input_is_parallel, skip_bias_add
        self.gradient_accumulation_fusion = gradient_accumulation_fusion
        self.sequence_parallel_enabled = sequence_parallel_enabled
        drawing = init_method, params_dtype, use_cpu_initialization, stride, keep_master_weight_for_test
        self.weight, self.master_weight = _shard((output_size, input_size), 1, *drawing)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(self.weight.new_zeros(output_size)) if bias else None)
        if self.bias is not None:
            self.bias.sequence_parallel_enabled = sequence_parallel_enabled  # type: ignore[attr-defined]

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        x = input_ if self.input_is_parallel else mappings.scatter_to_tensor_model_parallel_region(input_)
        term = linear_with_grad_accumulation_and_async_allreduce(
            x, self.weight, None, self.gradient_accumulation_fusion, False, False
        )
        if self.sequence_parallel_enabled:
            y = mappings.reduce_scatter_to_sequence_parallel_region(term)
        else:
            y = mappings._reduce_temporary(term)
        return (y, self.bias) if self.skip_bias_add or self.bias is None else (y + self.bias, None)
