"""The schedules on a chain of small layers: results, hooks, memory and bad input."""

import contextlib
import itertools
import types
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

from apex.transformer import parallel_state
from apex.transformer.enums import ModelType
from apex.transformer.pipeline_parallel import build_model, get_forward_backward_func, schedules
from apex.transformer.pipeline_parallel.utils import unwrap_model
from apex.transformer.testing import commons
from parallel_checks.common import assert_close, drawn, start, use_microbatches
from support.compare import BF16, F32, F64

SHAPE, BATCH, DECODED = (4, 2, 3), (16, 4, 3), 3  # up to 8 microbatches of 2
PLAIN = schedules.forward_backward_pipelining_without_interleaving
INTERLEAVED = schedules._forward_backward_pipelining_with_interleaving


def layer(x, weight, encoded=None):
    return (x if encoded is None else x[:DECODED] + encoded.mean(0)).matmul(weight).sin() * 2


class Layer(nn.Module):
    def __init__(self, pre_process, post_process, add_encoder=True, add_decoder=False):
        super().__init__()
        self.chunk = parallel_state.get_virtual_pipeline_model_parallel_rank() or 0
        stages = parallel_state.get_pipeline_model_parallel_world_size()
        self.place = self.chunk * stages + parallel_state.get_pipeline_model_parallel_rank()
        self.weight = nn.Parameter(drawn(self.place, 3, 3) / 4)
        self.pre_process, self.decodes = pre_process, add_decoder and not add_encoder

    def set_input_tensor(self, inputs):
        self.inputs = inputs

    def forward(self, given):
        x = given if self.pre_process else self.inputs[0]
        return layer(x, self.weight, self.inputs[-1] if self.decodes else None)


def loss_of(output):
    loss = output.square().mean()
    return loss, loss.detach()


def step(batch, model):
    return model(batch[0].transpose(0, 1)), loss_of


def assert_like_one_process(model, losses, batch, split=None, scale=1):
    """`batch` has the samples of all replicas."""
    chunks = unwrap_model(model)
    count = len(chunks) * parallel_state.get_pipeline_model_parallel_world_size()
    weights = [(drawn(place, 3, 3) / 4).requires_grad_() for place in range(count)]
    x = given = batch.transpose(0, 1)
    encoded = None
    for place, weight in enumerate(weights):
        if place == split:
            x, encoded = given, x
        x = layer(x, weight, encoded)
    (scale * x.square().mean()).backward()
    own = x.chunk(parallel_state.get_data_parallel_world_size(), 1)[parallel_state.get_data_parallel_rank()]
    if parallel_state.is_pipeline_last_stage(ignore_virtual=True):
        assert_close(torch.stack(losses), torch.stack([part.square().mean() for part in own.split(2, 1)]))
    else:
        assert losses == []
    for chunk in chunks:
        if scale and chunk.weight.requires_grad:
            assert_close(chunk.weight.grad, weights[chunk.place].grad)
        else:
            assert chunk.weight.grad is None


def prepare(count, *sizes, ddp=False, kind=ModelType.encoder_or_decoder):
    """The model, the whole batch, and a function that runs the layout's schedule on this replica's part."""
    start(1, *sizes)
    use_microbatches(count, 2)
    chunks = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    replicas = parallel_state.get_data_parallel_world_size()
    model, batch = build_model(Layer, ddp, chunks, kind), drawn(0, 2 * count * replicas, *BATCH[1:])

    def run(step=step, schedule=None, **options):
        schedule = schedule or get_forward_backward_func(chunks, sizes[0])
        options = {**dict(forward_only=False, tensor_shape=SHAPE, dtype=F64, unheard_of=1), **options}
        return schedule(step, [batch.chunk(replicas)[parallel_state.get_data_parallel_rank()]], model, **options)

    return model, batch, run


def check_results():
    scaler = types.SimpleNamespace(scale=lambda loss: loss * 8)
    for (count, *sizes), forward_only in itertools.product(
        [(1, 4), (2, 4), (7, 4), (4, 4, 2), (8, 4, 1), (8, 4, 3)], (False, True)
    ):
        for overlap in (False, True) if len(sizes) == 2 else (False,):
            model, batch, run = prepare(count, *sizes)
            losses = run(forward_only=forward_only, overlap_p2p_comm=overlap, grad_scaler=scaler)
            assert_like_one_process(model, losses, batch, scale=0 if forward_only else 8)


def check_torchs_ddp_reduces_every_microbatch_once():
    for sizes, find_unused in itertools.product([(1,), (2,), (2, 2)], (False, True)):
        model, batch, run = prepare(4, *sizes, ddp=True)
        group, reductions = parallel_state.get_data_parallel_group(), []
        if find_unused:
            for index, chunk in enumerate(unwrap_model(model)):
                chunk.unused = nn.Parameter(drawn(0, 1))
                model[index] = nn.parallel.DistributedDataParallel(
                    chunk, process_group=group, find_unused_parameters=True
                )

        def average(reductions, bucket, group=group):
            reductions.append(bucket.index())
            work = dist.all_reduce(bucket.buffer().div_(group.size()), group=group, async_op=True)
            return work.get_future().then(lambda done: done.value()[0])

        for chunk in model:
            chunk.register_comm_hook(reductions, average)
        with contextlib.ExitStack() as stack:  # the caller accumulates a second batch
            for chunk in model:
                stack.enter_context(chunk.no_sync())
            run()
        assert reductions == []
        for steps in (2, 3):
            assert_like_one_process(model, run(), batch, scale=steps)
        assert len(reductions) == 2 * len(model)


def check_encoder_and_decoder():
    for split in (1, 3):
        model, batch, run = prepare(5, 4, None, split, kind=ModelType.encoder_and_decoder)
        with pytest.raises(RuntimeError, match="decoder_sequence_length"):
            run()
        with pytest.warns(UserWarning, match="deallocate_pipeline_outputs"):
            losses = run(decoder_sequence_length=DECODED, deallocate_pipeline_outputs=True)
        assert_like_one_process(model, losses, batch, split)


def check_a_frozen_first_stage():
    model, batch, run = prepare(4, 4)
    model[0].requires_grad_(dist.get_rank() != 0)
    assert_like_one_process(model, run(), batch)


def check_a_stage_holds_only_the_microbatches_under_way_and_no_sent_output():
    rank = dist.get_rank()
    for sizes, forward_only, most in [((4,), False, 4 - rank), ((4, 2), False, 11 - 2 * rank), ((4, 2), True, 1)]:
        graphs, outputs, counts = [], [], []

        def watched(batch, model, graphs=graphs, outputs=outputs, counts=counts):
            output, loss_func = step(batch, model)
            marker = output.grad_fn.metadata["marker"] = torch.empty(0)  # lives as long as the graph
            graphs.append(weakref.ref(marker))
            outputs.append(weakref.ref(output))
            counts.append([sum(ref() is not None for ref in refs) for refs in (graphs, outputs)])
            return output, loss_func

        prepare(8, *sizes)[2](watched, forward_only=forward_only)
        assert max(held for held, _ in counts) == most
        assert rank == 3 or max(held for _, held in counts) == 1  # the loss saves the last stage's


class Diary:
    """B1 is a backward of chunk 1. Brackets enclose what ran inside the context."""

    def __init__(self, model):
        self.text, self.model = "", model
        for chunk in model:
            chunk.weight.register_hook(lambda grad, chunk=chunk: self.note(f"B{chunk.chunk}"))

    def note(self, word):
        self.text += word

    @contextlib.contextmanager
    def context(self):
        self.note("[")
        try:
            yield
        finally:
            self.note("]")

    def hook(self, letter):
        def note(params=()):
            self.note(letter + "".join(str(c.chunk) for param in params for c in self.model if c.weight is param))

        return note


def diary_of(count, *sizes, grad_sync=False, **options):
    model, _, run = prepare(count, *sizes)
    diary = Diary(model)
    hooks = dict(custom_grad_sync_func=diary.hook("g"), custom_param_sync_func=diary.hook("p")) if grad_sync else {}
    run(custom_sync_context_handler=diary.context, **hooks, **options)
    return diary.text


def check_hooks():
    first = dist.get_rank() < 2
    assert diary_of(3, 1) == "[B0B0]B0"
    assert diary_of(3, 2, grad_sync=True) == ("[B0B0]B0" if first else "[B0B0B0]g")
    assert diary_of(2, 2, 2) == "[B1]B1[B0]B0[]"
    assert diary_of(2, 2, 3, grad_sync=True) == (
        "[p0p1p2B2B2]g2[B1B1]g1[B0B0]g0[]" if first else "[p0p1p2B2B2B1]g2[B1B0]g1[B0]g0"
    )
    assert diary_of(2, 2, 1, grad_sync=True) == ("[p0B0B0]g0[]" if first else "[p0B0B0]g0")


def check_partial_checkpoints():
    flags = []
    run = prepare(6, 2)[2]
    run(lambda *args: flags.append(args[2]) or step(*args[:2]), num_micro_batches_with_partial_activation_checkpoints=1)
    assert flags == ([False, True] * 3 if dist.get_rank() < 2 else [False] * 6)


def check_autocast_and_the_dtype_on_the_wire():
    start(1, 4)
    use_microbatches(2, 2)
    model, seen = build_model(commons.model_provider_func, False, hidden_size=3), set()

    def watched(batch, model):
        output, loss_func = commons.fwd_step_func(batch, model)
        seen.update(t.dtype for t in (output, model.input_tensor) if t is not None)
        return output, loss_func

    PLAIN(watched, [drawn(0, 4, 4, 3, dtype=F32)], model, forward_only=False, tensor_shape=(2, 4, 3), dtype=BF16)
    assert (seen, model[0].layer.layer.weight.grad.dtype) == ({BF16}, F32)


def check_bad_input_raises_on_every_rank():
    model, batch, run = prepare(3, 2, 2)
    for schedule in (None, INTERLEAVED):
        with pytest.raises(RuntimeError, match="3 microbatches .* 2 stages"):
            run(schedule=schedule)
    with pytest.raises(RuntimeError, match="Got 2, and virtual pipeline size 2"):
        run(schedule=PLAIN)
    with pytest.raises(RuntimeError, match="size is 3 here, but 2"):
        build_model(Layer, False, 3)
    with pytest.raises(RuntimeError, match="size 2, .* Got 1"):
        INTERLEAVED(step, [batch], model[:1], forward_only=False, tensor_shape=SHAPE)

    model, batch, run = prepare(4, 4)
    with pytest.raises(AssertionError, match="needs 8 samples. The batch has .7."):
        PLAIN(step, [batch[:7]], model, forward_only=False, tensor_shape=SHAPE)
    with pytest.raises(AssertionError, match="tensor_shape"):
        run(tensor_shape=None)
    with pytest.raises(RuntimeError, match="forward_only=True"), torch.no_grad():
        run()
    start(2, 2)
    with pytest.raises(AssertionError, match="sequence length is 5, .* by the 2"):
        run(tensor_shape=(5, 2, 3), sequence_parallel_enabled=True)


def one_stage():
    for schedule in (None, PLAIN, INTERLEAVED):
        model, batch, run = prepare(3, 1, ddp=True)
        assert_like_one_process(model, run(schedule=schedule), batch)
        diary = Diary(unwrap_model(model))
        with pytest.raises(ZeroDivisionError):
            run(lambda batch, model: 1 / 0, schedule, custom_sync_context_handler=diary.context)
        assert diary.text == "[]"
    assert diary_of(3, 1, schedule=PLAIN, grad_sync=True) == "[B0B0]B0"
