"""The pipeline's order of work, played through under NCCL's strictest rule: a batch ends when all its peers post."""

import collections
import itertools

import pytest

from apex.transformer.pipeline_parallel.schedules._timetable import Timetable


def timetables(interleaved):
    for ranks, size, forward_only in itertools.product(range(2, 7), range(1, 5), (False, True)):
        if interleaved:
            yield from (Timetable.interleaved(ranks, chunks, size * ranks, forward_only) for chunks in (1, 2, 4))
        else:
            yield from (Timetable.plain(ranks, count, forward_only) for count in (size, 3 * size))


@pytest.mark.parametrize("interleaved", [False, True])
def test_every_step_gets_its_own_input_in_time_and_every_message_is_posted_at_both_ends_at_once(interleaved):
    for table in timetables(interleaved):
        stages, done = table.ranks * table.chunks, set()
        inboxes = collections.defaultdict(collections.deque)
        for slot in range(table.length):
            sent = {}
            for rank in range(table.ranks):
                step = table.step(rank, slot)
                if step is None:
                    continue
                stage, onward = step.chunk * table.ranks + rank, -1 if step.backward else 1
                if 0 <= stage - onward < stages:
                    *label, posted = inboxes[rank, step.backward].popleft()
                    assert label == [stage, step.microbatch] and posted <= slot - table.lag  # so overlapping is safe
                assert not step.backward or (stage, step.microbatch, False) in done
                done.add((stage, step.microbatch, step.backward))
                assert table.ends_here(rank, step) == (not 0 <= stage + onward < stages)
                if not table.ends_here(rank, step):
                    sent[(stage + onward) % table.ranks, step.backward] = stage + onward, step.microbatch, slot
            ends = itertools.product(range(table.ranks), (False, True))
            assert {(rank, backward) for rank, backward in ends if table.arrives(rank, slot, backward)} == set(sent)
            for receiver, message in sent.items():
                inboxes[receiver].append(message)
        assert len(done) == stages * table.microbatches * (1 if table.forward_only else 2)
        assert not any(inboxes.values())


@pytest.mark.parametrize("interleaved", [False, True])
def test_after_its_warmup_a_rank_runs_forward_and_backward_in_turn(interleaved):
    for table in timetables(interleaved):
        total = table.microbatches * table.chunks
        for rank in range(table.ranks) if not table.forward_only else ():
            later = table.ranks - 1 - rank
            warmup = min(2 * later + (table.chunks - 1) * table.ranks if interleaved else later, total)
            warmup = total if interleaved and table.microbatches == table.ranks else warmup
            steps = filter(None, (table.step(rank, slot) for slot in range(table.length)))
            order = "".join("B" if step.backward else "F" for step in steps)
            assert order == "F" * warmup + "FB" * (total - warmup) + "B" * warmup
            assert table.warmup(rank) == warmup
