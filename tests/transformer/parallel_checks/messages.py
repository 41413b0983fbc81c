"""The messages and single steps from which clients write their own schedules."""

import itertools

import pytest
import torch
import torch.distributed as dist

from apex.transformer.enums import ModelType
from apex.transformer.pipeline_parallel import build_model
from apex.transformer.pipeline_parallel import p2p_communication as p2p
from apex.transformer.pipeline_parallel.schedules import common
from apex.transformer.pipeline_parallel.schedules import fwd_bwd_pipelining_without_interleaving as lists
from parallel_checks.common import drawn, start, use_microbatches
from parallel_checks.schedules import BATCH, DECODED, SHAPE, Layer, assert_like_one_process, step
from support.compare import BF16, F32, assert_same


def check_the_ring_in_both_directions():
    for stages, deferred, overlap, dtype in itertools.product((1, 2, 4), (False, True), (False, True), (None, BF16)):
        start(1, stages)
        rank, stride = dist.get_rank(), 4 // stages
        sent = drawn(rank, 3, 2).t(), drawn(10 + rank, 3, 2).t()
        results = p2p.send_forward_backward_recv_forward_backward(
            *sent, True, True, (2, 3), dtype=dtype, async_comm=deferred, overlap_p2p_comm=overlap
        )
        for handle in results[2] if overlap else []:
            handle.wait()
        got = [each.get() if deferred else each for each in results[:2]]
        assert all(each.is_leaf and each.requires_grad for each in got)
        seeds = (rank - stride) % 4, 10 + (rank + stride) % 4
        assert_same(got, [drawn(seed, 3, 2, dtype=dtype or F32).t() for seed in seeds])


def check_bad_messages_raise_before_they_are_sent():
    start(1, 4)
    with pytest.raises(RuntimeError, match=r"\(3, 2\).*\(2, 3\)"):
        p2p.send_forward_recv_forward(drawn(0, 3, 2), True, (2, 3))
    with pytest.raises(RuntimeError, match="tensor_shape"):
        p2p.send_backward_recv_backward(None, True, None)
    assert p2p.send_forward_recv_forward(None, False, (2, 3), overlap_p2p_comm=True) == (None, None)


def check_a_schedule_written_by_hand():
    start(1, 4, None, 2)
    use_microbatches(1, 2)
    kind, rank, batch, losses = ModelType.encoder_and_decoder, dist.get_rank(), [drawn(0, *BATCH)[:2]], []
    model = build_model(Layer, False, None, kind)
    received, sent = (
        lists.get_tensor_shapes(stage, kind, tensor_shape=SHAPE, decoder_sequence_length=DECODED)
        for stage in (rank - 1, rank)
    )
    options = dict(dtype=torch.float64, async_comm=True)
    inputs = lists.recv_forward(received, **options)
    outputs = common.forward_step(step, batch, model[0], inputs, losses, torch.float64)
    grads = lists.send_forward_recv_backward(outputs, sent, **options)
    common.free_output_tensor(outputs, True)
    assert outputs[0].numel() == 1
    if rank == 3:
        common.custom_backward(outputs[0].view(1), None)
        input_grads = [x.get().grad for x in inputs]
    else:
        input_grads = common.backward_step(inputs, outputs, grads, kind, deallocate_pipeline_outputs=True)
    lists.send_backward(input_grads, received, **options)
    assert_like_one_process(model, losses, batch[0], split=2)
