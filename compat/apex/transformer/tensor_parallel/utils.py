from __future__ import annotations

from torch import Tensor

from apex.transformer.utils import divide, ensure_divisibility


def split_tensor_along_last_dim(
    tensor: Tensor, num_partitions: int, contiguous_split_chunks: bool = False
) -> tuple[Tensor, ...]:
    parts = tensor.split([divide(tensor.shape[-1], num_partitions)] * num_partitions, -1)
    return tuple(part.contiguous() if contiguous_split_chunks else part for part in parts)


class VocabUtility:
    """A rank's range of token ids: the first, and one past the last."""

    @staticmethod
    def vocab_range_from_per_partition_vocab_size(
        per_partition_vocab_size: int, rank: int, world_size: int
    ) -> tuple[int, int]:
        return rank * per_partition_vocab_size, (rank + 1) * per_partition_vocab_size

    @staticmethod
    def vocab_range_from_global_vocab_size(global_vocab_size: int, rank: int, world_size: int) -> tuple[int, int]:
        share = divide(global_vocab_size, world_size)
        return VocabUtility.vocab_range_from_per_partition_vocab_size(share, rank, world_size)
