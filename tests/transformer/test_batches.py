"""Batch sizes, samplers and masks."""

import itertools

import pytest
import torch

from apex.transformer._data import MegatronPretrainingRandomSampler, MegatronPretrainingSampler
from apex.transformer.microbatches import build_num_microbatches_calculator
from apex.transformer.pipeline_parallel import utils


@pytest.mark.parametrize(
    "ramp, sizes",
    [
        (None, [32] * 6),
        (["8", "8", "100"], [8, 8, 16, 24, 32, 32]),
        ([32, 8, 100], [32] * 6),
        ([8, 8, 0], [32] * 6),
    ],
)
def test_the_batch_size_follows_the_ramp(ramp, sizes):
    calculator = build_num_microbatches_calculator(0, ramp, 32, 2, 2)
    for consumed, size in zip([0, 33, 34, 99, 100, 1000], sizes):
        calculator.update(consumed, True)
        assert (calculator.get_current_global_batch_size(), calculator.get()) == (size, size // 4)


@pytest.mark.parametrize(
    "ramp, size, text",
    [
        (None, 30, "30 is not divisible by the micro batch size 2 times the 2"),
        (None, 0, "global_batch_size must be positive"),
        ([8, 8], 32, "start, increment, samples"),
        ([8, 7, 100], 32, "Steps of 7"),
        ([40, 8, 100], 32, "from batch size 40 to 32"),
        ([8, 8, -1], 32, "-1 samples"),
        ([6, 2, 100], 32, "6 is not divisible"),
    ],
)
def test_bad_batch_sizes(ramp, size, text):
    with pytest.raises(AssertionError, match=text):
        build_num_microbatches_calculator(0, ramp, size, 2, 2).update(0, True)


def test_microbatches_come_from_the_global_calculator(monkeypatch):
    monkeypatch.setattr(utils, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", None)
    with pytest.raises(AssertionError, match="setup_microbatch_calculator"):
        utils.get_num_microbatches()
    utils.setup_microbatch_calculator(0, None, 6, 2, 1)
    with pytest.raises(AssertionError, match="already"):
        utils.setup_microbatch_calculator(0, None, 6, 2, 1)
    batch, parts = ("abcdef", "uvwxyz"), [["ab", "uv"], ["cd", "wx"], ["ef", "yz"]]
    assert [utils.get_kth_microbatch(batch, k) for k in range(utils.get_num_microbatches())] == parts
    assert list(utils._split_batch_into_microbatch(batch)) == parts
    assert utils.get_kth_microbatch("whole", 1) == "whole"


def test_the_ranks_share_each_run_of_samples():
    assert [list(MegatronPretrainingSampler(12, 1, 2, rank, 2)) for rank in (0, 1)] == [
        [[1, 2], [5, 6]],
        [[3, 4], [7, 8]],
    ]
    assert [list(MegatronPretrainingSampler(12, 1, 2, rank, 2, False))[2:] for rank in (0, 1)] == [[[9, 10]], [[11]]]


def test_a_new_size_applies_to_the_next_batch():
    sampler = MegatronPretrainingSampler(20, 0, 1, 1, 2)
    batches = iter(sampler)
    assert next(batches) == [1]
    sampler.local_minibatch_size = 3
    assert list(batches) == [[5, 6, 7], [11, 12, 13], [17, 18, 19]]
    sampler = MegatronPretrainingRandomSampler(20, 0, 1, 1, 2)
    batches = iter(sampler)
    next(batches)
    sampler.local_minibatch_size = 4
    assert ([len(batch) for batch in batches], sampler.consumed_samples, sampler.last_batch_size) == ([4, 4], 18, 4)


def test_a_random_epoch_has_each_sample_once_and_can_be_resumed():
    samplers = [MegatronPretrainingRandomSampler(26, 0, 2, rank, 3) for rank in range(3)]
    first, second = ([list(sampler) for sampler in samplers] for _ in range(2))
    for epoch in (first, second):
        assert sorted(index for batches in epoch for batch in batches for index in batch) == list(range(24))
    assert first != second
    assert list(MegatronPretrainingRandomSampler(26, 36, 2, 1, 3)) == second[1][2:]


@pytest.mark.parametrize(
    "arguments", [(0, 0, 1, 0, 1), (8, 0, 0, 0, 1), (8, 0, 1, 0, 0), (8, 0, 1, 2, 2), (3, 3, 2, 0, 2)]
)
def test_bad_samplers(arguments):
    for kind, error in ((MegatronPretrainingSampler, RuntimeError), (MegatronPretrainingRandomSampler, ValueError)):
        with pytest.raises(error):
            kind(*arguments)


@pytest.mark.parametrize("restart, separate, spare", list(itertools.product((False, True), repeat=3)))
def test_masks_and_positions(restart, separate, spare):
    rows = [list(row) for row in itertools.product((0, 5), repeat=4)]
    hidden, counted, positions = utils.get_ltor_masks_and_position_ids(torch.tensor(rows), 0, restart, separate, spare)
    assert (hidden.dtype, counted.dtype, positions.dtype) == (torch.bool, torch.float32, torch.int64)
    assert hidden.shape == (len(rows) if separate else 1, 1, 4, 4)
    for index, row in enumerate(rows):
        for query in range(4):
            same_document = [key for key in range(query + 1) if 0 not in row[key:query]]
            seen = (~hidden[index * separate, 0, query]).nonzero().flatten().tolist()
            assert seen == (same_document if separate else list(range(query + 1)))
            assert positions[index, query] == (len(same_document) - 1 if restart else query)
            assert counted[index, query] == (not spare or row[query] != 0)
