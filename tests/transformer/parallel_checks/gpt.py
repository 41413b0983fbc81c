"""A small GPT, cut in every way that four ranks allow, against the same mathematics in one process."""

import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from apex.transformer import parallel_state, tensor_parallel
from apex.transformer._device import current_device
from apex.transformer.layers import FusedLayerNorm
from apex.transformer.pipeline_parallel import build_model, get_forward_backward_func
from apex.transformer.pipeline_parallel.utils import get_ltor_masks_and_position_ids, unwrap_model
from apex.transformer.tensor_parallel import mappings
from apex.transformer.tensor_parallel.layers import linear_with_grad_accumulation_and_async_allreduce
from parallel_checks.common import assert_close, drawn, start, use_microbatches
from support.compare import F64

BLOCKS, WIDTH, HEAD, VOCABULARY, LENGTH, SAMPLES, MICRO = 4, 8, 2, 12, 4, 8, 1
OUT_AND_IN = {"qkv": (3 * WIDTH, WIDTH), "mix": (WIDTH, WIDTH), "up": (16, WIDTH), "down": (WIDTH, 16)}


def whole_weights():
    shapes = {"words.weight": (VOCABULARY, WIDTH), "places.weight": (LENGTH, WIDTH)}
    for block, (name, shape) in itertools.product(
        range(BLOCKS), {**OUT_AND_IN, "norm1": (WIDTH,), "norm2": (WIDTH,)}.items()
    ):
        shapes.update({f"blocks.{block}.{name}.weight": shape, f"blocks.{block}.{name}.bias": shape[:1]})
    return {name: drawn(seed, *shape).mul(0.4).requires_grad_() for seed, (name, shape) in enumerate(shapes.items())}


def attention(qkv, hidden):
    q, k, v = qkv.view(LENGTH, qkv.shape[1], -1, 3, HEAD).permute(3, 1, 2, 0, 4)
    weights = (q @ k.transpose(2, 3) / HEAD**0.5).masked_fill(hidden, -float("inf")).softmax(-1)
    return (weights @ v).permute(2, 0, 1, 3).flatten(2)


def one_process(weights, tokens):
    """Each sample's loss."""

    def apply(name, x):
        pair = weights[f"blocks.{block}.{name}.weight"], weights[f"blocks.{block}.{name}.bias"]
        return functional.layer_norm(x, (WIDTH,), *pair) if "norm" in name else functional.linear(x, *pair)

    x = weights["words.weight"][tokens[:, :-1].t()] + weights["places.weight"][:, None]
    future = torch.ones(LENGTH, LENGTH, device=x.device).triu(1).bool()
    for block in range(BLOCKS):  # noqa: B007
        x = x + apply("mix", attention(apply("qkv", apply("norm1", x)), future))
        x = x + apply("down", functional.gelu(apply("up", apply("norm2", x))))
    logits = x @ weights["words.weight"].t()
    return functional.cross_entropy(logits.permute(1, 2, 0), tokens[:, 1:], reduction="none").mean(1)


class Block(nn.Module):
    def __init__(self, by_sequence):
        super().__init__()
        options = dict(sequence_parallel_enabled=by_sequence, params_dtype=F64)
        self.norm1, self.norm2 = (FusedLayerNorm(WIDTH, sequence_parallel_enabled=by_sequence) for _ in range(2))
        self.qkv, self.up = (
            tensor_parallel.ColumnParallelLinear(
                WIDTH, size, gather_output=False, no_async_tensor_model_parallel_allreduce=by_sequence, **options
            )
            for size in (3 * WIDTH, 16)
        )
        self.mix, self.down = (
            tensor_parallel.RowParallelLinear(size, WIDTH, input_is_parallel=True, **options) for size in (WIDTH, 16)
        )

    def forward(self, x, hidden):
        x = x + self.mix(tensor_parallel.checkpoint(attention, False, self.qkv(self.norm1(x))[0], hidden))[0]
        return x + self.down(functional.gelu(self.up(self.norm2(x))[0]))[0]


def own_part(whole, param):
    if not getattr(param, "tensor_model_parallel", False):
        return whole
    parts = whole.chunk(parallel_state.get_tensor_model_parallel_world_size(), param.partition_dim)
    return parts[parallel_state.get_tensor_model_parallel_rank()]


class Part(nn.Module):
    def __init__(self, weights, by_sequence, pre_process, post_process):
        super().__init__()
        ranks = parallel_state.get_pipeline_model_parallel_world_size()
        count = BLOCKS // ranks // (parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1)
        chunk = parallel_state.get_virtual_pipeline_model_parallel_rank() or 0
        first = count * (chunk * ranks + parallel_state.get_pipeline_model_parallel_rank())
        self.by_sequence, self.pre_process, self.post_process = by_sequence, pre_process, post_process
        self.blocks = nn.ModuleDict({str(first + i): Block(by_sequence) for i in range(count)})
        if pre_process or post_process:
            self.words = tensor_parallel.VocabParallelEmbedding(VOCABULARY, WIDTH)
        if pre_process:
            self.places = nn.Embedding(LENGTH, WIDTH)
        for name, param in self.double().named_parameters():
            param.data.copy_(own_part(weights[name].detach(), param))

    def set_input_tensor(self, inputs):
        (self.received,) = inputs

    def forward(self, tokens):
        hidden, _, positions = get_ltor_masks_and_position_ids(tokens[:, :-1], 0, False, False, False)
        x = self.received
        if self.pre_process:
            x = (self.words(tokens[:, :-1]) + self.places(positions)).transpose(0, 1)
            x = mappings.scatter_to_sequence_parallel_region(x) if self.by_sequence else x
        for block in self.blocks.values():
            x = block(x, hidden)
        if not self.post_process:
            return x
        logits = linear_with_grad_accumulation_and_async_allreduce(
            x, self.words.weight, None, False, not self.by_sequence, self.by_sequence
        )
        return tensor_parallel.vocab_parallel_cross_entropy(logits, tokens[:, 1:].t())


def step(batch, model):
    return model(batch[0]), lambda losses: (losses.mean(), losses.detach().mean())


def check_loss_and_gradients():
    tokens = torch.randint(VOCABULARY, (SAMPLES, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    weights, tokens = whole_weights(), tokens.to(current_device())
    want = one_process(weights, tokens)
    want.mean().backward()
    for (shards, stages, chunks), by_sequence in [
        *itertools.product([(2, 2, None), (2, 2, 2), (2, 1, None)], (False, True)),
        ((1, 2, 2), False),
    ]:
        start(shards, stages, chunks)
        replica, replicas = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
        use_microbatches(SAMPLES // MICRO // replicas, MICRO)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        model = build_model(Part, True, chunks, weights=weights, by_sequence=by_sequence)
        losses = get_forward_backward_func(chunks, stages)(
            step,
            [tokens.chunk(replicas)[replica]],
            model,
            forward_only=False,
            tensor_shape=(LENGTH, MICRO, WIDTH),
            dtype=F64,
            sequence_parallel_enabled=by_sequence,
        )
        if parallel_state.is_pipeline_last_stage(ignore_virtual=True):
            assert_close(torch.stack(losses), want.chunk(replicas)[replica])
        for name, param in (pair for chunk in unwrap_model(model) for pair in chunk.named_parameters()):
            # These two sums are the client's, as in Apex.
            if getattr(param, "sequence_parallel_enabled", False):
                dist.all_reduce(param.grad, group=parallel_state.get_tensor_model_parallel_group())
            if name == "words.weight":
                dist.all_reduce(param.grad, group=parallel_state.get_embedding_group())
            assert_close(param.grad, own_part(weights[name].grad, param), operations=256)
