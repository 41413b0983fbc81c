"""Every module of Apex, and what Apogee has for it. A module stands in one entry, which covers its submodules.

After a change, `python -m apogee.cli.compatibility docs/compatibility.md` writes the page's tables.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    names: tuple[str, ...]
    note: str  # how it differs from Apex, or what to use instead
    page: str = ""


def _entry(names: str, note: str, page: str = "") -> Entry:
    return Entry(tuple(names.split()), note, page)


SUPPORTED = (
    _entry(
        "apex apex.contrib apex._autocast_utils",
        "Subpackages load on first use, so `torch.ops.apex` needs `import apex.normalization`. "
        "No feature issues `DeprecatedFeatureWarning`.",
    ),
    _entry("apex.amp", "O1 keeps no cache of weights. `initialize` can be repeated and undone.", "amp"),
    _entry("apex.fp16_utils", "Several `backward` calls add up, and sparse gradients stay sparse.", "fp16_utils"),
    _entry(
        "apex.optimizers apex.parallel.LARC",
        "Groups added later are updated. LAMB leaves `.grad` unchanged. [DTensors](dtensor.md) work.",
        "optimizers",
    ),
    _entry("apex.contrib.clip_grad", "Takes any gradient that torch takes, and sums in float32.", "optimizers"),
    _entry(
        "apex.multi_tensor_apply amp_C apex_C",
        "A list may mix dtypes. Tensors of one shape pair by index, not in memory order.",
        "multi_tensor",
    ),
    _entry(
        "apex.normalization apex.contrib.layer_norm apex.transformer.layers fused_layer_norm_cuda fast_layer_norm",
        "Any width and pair of dtypes. The result is rounded once, not three times.",
        "layers#layernorm-and-rmsnorm",
    ),
    _entry(
        "apex.contrib.group_norm group_norm_cuda group_norm_v2_cuda",
        "Any channel count. An unknown `act` raises. The saved statistics have another form.",
        "layers#groupnorm",
    ),
    _entry(
        "apex.mlp apex.fused_dense mlp_cuda fused_dense_cuda fused_weight_gradient_mlp_cuda",
        "The dense layers initialise their weights, and take any leading dimensions.",
        "layers#dense-layers",
    ),
    _entry("apex.contrib.conv_bias_relu", "Runs torch's own convolution, in any layout.", "layers#dense-layers"),
    _entry(
        "apex.transformer apex.distributed_testing apex.testing",
        "Runs on gloo and on CPUs too. Pipelines under torch's DDP reduce the sum of all microbatches.",
        "transformer",
    ),
    _entry(
        "apex.optimizers.fp16_optimizer apex.contrib.optimizers.fp16_optimizer apex.contrib.optimizers.fused_adam "
        "apex.contrib.optimizers.fused_lamb apex.contrib.optimizers.fused_sgd fused_adam_cuda fused_lamb_cuda",
        "The optimizers of 2019 take any mix of dtypes, and parameters without gradients.",
        "legacy",
    ),
    _entry(
        "apex.contrib.multihead_attn apex.contrib.fmha apex.contrib.openfold_triton fmhalib",
        "Runs torch's own attention, at any size. `fmha` waits for the GPU.",
        "legacy",
    ),
    _entry(
        "apex.contrib.groupbn apex.contrib.cudnn_gbn apex.contrib.bottleneck",
        "Any dtype and group size. `HaloExchangerPeer` needs no pool.",
        "legacy",
    ),
    _entry(
        "apex.contrib.sparsity apex.contrib.sparsity.permutation_search_kernels",
        "The permutation moves the optimizer's state too, and changes no seed.",
        "legacy",
    ),
    _entry(
        "apex.RNN apex.reparameterization apex.normalization.instance_norm instance_norm_nvfuser_cuda",
        "Plain PyTorch. `batch_first` and `dropout` work, and a reparameterized weight is never stale.",
        "legacy",
    ),
    _entry(
        "apex.transformer.functional scaled_softmax_cuda scaled_masked_softmax_cuda generic_scaled_masked_softmax_cuda "
        "scaled_upper_triang_masked_softmax_cuda fused_rotary_positional_embedding",
        "Softmax takes long rows. Rotary embedding rounds once, and learned angles get gradients.",
        "layers#softmax",
    ),
    _entry(
        "apex.contrib.xentropy apex.contrib.focal_loss xentropy_cuda focal_loss_cuda",
        "Any width. A label out of range raises on a CPU, and gives NaN on a GPU.",
        "layers#cross-entropy",
    ),
    _entry(
        "apex.contrib.transducer apex.contrib.index_mul_2d transducer_joint_cuda transducer_loss_cuda "
        "fused_index_mul_2d",
        "Lengths and indices are checked. The joint and `index_mul_2d` run torch's own operators.",
        "layers#transducer-rnn-t",
    ),
    _entry("apex.parallel syncbn", "Unused parameters cause no hang. Ranks may hold unequal batches.", "distributed"),
    _entry(
        "apex.contrib.optimizers apex.contrib.optimizers.distributed_fused_adam",
        "`DistributedFusedAdam` comes without the private methods that some subclasses override.",
        "distributed_adam",
    ),
    _entry(
        "apex.contrib.optimizers.distributed_fused_lamb",
        "`lr` counts, and the model keeps its precision. Nothing is sent during the backward.",
        "distributed_lamb",
    ),
)

ABSENT = (
    _entry(
        "apex.transformer.testing.standalone_gpt apex.transformer.testing.standalone_bert "
        "apex.transformer.testing.standalone_transformer_lm apex.transformer.testing.arguments "
        "apex.transformer.testing.global_vars",
        "the models of `megatron.core`",
    ),
    _entry("apex.pyprof", "`torch.profiler`"),
    _entry("distributed_lamb_cuda", "`apex.contrib.optimizers.distributed_fused_lamb`, which needs no extension"),
    _entry("distributed_adam_cuda", "`apex.contrib.optimizers.distributed_fused_adam`, which needs no extension"),
    _entry("fused_conv_bias_relu", "`apex.contrib.conv_bias_relu`, which needs no extension"),
    _entry(
        "fast_multihead_attn bnp cudnn_gbn_lib fast_bottleneck permutation_search_cuda",
        "their modules in `apex.contrib`, which need no extension",
    ),
    _entry(
        "apex.contrib.peer_memory apex.contrib.nccl_p2p peer_memory_cuda nccl_p2p_cuda",
        "`torch.distributed.batch_isend_irecv`",
    ),
    _entry("apex.contrib.nccl_allocator _apex_nccl_allocator", "`torch.cuda.MemPool`"),
    _entry("apex.contrib.gpu_direct_storage _apex_gpu_direct_storage", "`torch.cuda.gds`"),
    _entry("apex.contrib.torchsched", "the default backend of `torch.compile`"),
)

SHIPPED_PACKAGES = sorted(name for entry in SUPPORTED for name in entry.names if "." not in name)
NAMES = frozenset(name for entry in SUPPORTED + ABSENT for name in entry.names)
TOP_LEVEL_NAMES = frozenset(name for name in NAMES if "." not in name)


def replacement(name: str) -> str | None:
    """What to use in place of a dotted name, if the table has it or a module above it as absent."""
    return next((entry.note for entry in ABSENT for n in entry.names if f"{name}.".startswith(f"{n}.")), None)


def _row(entry: Entry) -> str:
    name, mark, section = entry.page.partition("#")
    link = f" [More]({name}.md{mark}{section})" if name else ""
    return f"| {', '.join(f'`{name}`' for name in entry.names)} | {entry.note}{link} |\n"


def with_tables(page: str) -> str:
    """The manual's page, with the rows of its first two tables made anew."""
    tables = ("".join(map(_row, entries)) for entries in (SUPPORTED, ABSENT))
    return re.sub(r"(?<=\|---\|\n)(\|.*\n)*", lambda _: next(tables), page, count=2)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
