"""Logging, timers, buffers, parameter groups and the bases for tests."""

import importlib.util
import logging
from unittest import mock

import pytest
import torch
from torch import nn

import apex
from apex.normalization import FusedLayerNorm
from apex.transformer import log_util, tensor_parallel
from apex.transformer.pipeline_parallel import _timers
from apex.transformer.pipeline_parallel.schedules.common import _get_params_for_weight_decay_optimization
from support.machine import run_python


def test_log_records_carry_the_ranks():
    logger = log_util.get_transformer_logger("apex.transformer.utils")
    log_util.set_logging_level(logging.DEBUG)
    try:
        assert (logger.name, logger.getEffectiveLevel()) == ("apex.transformer", logging.DEBUG)
    finally:
        log_util.set_logging_level(logging.NOTSET)
    record = logging.makeLogRecord({"msg": "text"})
    assert apex.RankInfoFormatter("%(rank_info)s %(message)s").format(record) == "(0, 0, 0, 0) text"


def test_timers(monkeypatch, capsys):
    monkeypatch.setattr(_timers, "_now", iter([0, 1, 10, 12, 16]).__next__)
    timers, writer = _timers._Timers(), mock.Mock()
    timers("step").start()
    timers("step").stop()
    timers("step").start()
    with pytest.raises(AssertionError, match="already running"):
        timers("step").start()
    assert timers("step").elapsed() == 3
    timers("step").stop()
    timers.write(["step"], writer, 7, normalizer=2)
    writer.add_scalar.assert_called_once_with("step-time", 2, 7)
    timers.log(["step"])
    assert (capsys.readouterr().out, timers("step").elapsed()) == ("time (ms) | step: 4000.00\n", 0)


def test_buffers(monkeypatch, capsys):
    monkeypatch.setattr(tensor_parallel.memory, "_MEM_BUFFS", {})
    ring = tensor_parallel.memory.RingMemBuffer("ring", 2, 8, torch.float32, True)
    buffer = ring.get_next_buffer()
    buffer.add(torch.ones(2, 2))[0, 1] = 5
    buffer.add(torch.zeros(2))
    assert buffer.get_data().tolist() == [1, 5, 1, 1, 0, 0]
    buffer.print_average_usage()
    assert "75.00%" in capsys.readouterr().out
    with pytest.raises(AssertionError, match="room for 2"):
        buffer.add(torch.ones(3))
    assert ring.get_next_buffer() is not buffer
    with pytest.raises(AssertionError, match="in use"):
        ring.get_next_buffer()
    buffer.reset()
    assert ring.get_next_buffer() is buffer


def test_weight_decay_spares_biases_and_norms_and_lists_a_tied_weight_once():
    model = nn.Sequential(nn.Embedding(3, 2), FusedLayerNorm(2), nn.Linear(2, 3))
    model[2].weight = model[0].weight
    names = {param: name for name, param in model.named_parameters()}
    groups = _get_params_for_weight_decay_optimization(model)
    assert [dict(group, params=[names[param] for param in group["params"]]) for group in groups] == [
        {"params": ["0.weight"]},
        {"params": ["1.weight", "1.bias", "2.bias"], "weight_decay": 0.0},
    ]


CLIENTS_TEST = """
import unittest, torch
from apex.distributed_testing import DistributedTestBase
from apex.testing.common_utils import skipFlakyTest, skipIfRocm
from apex.transformer.testing.distributed_test_base import UccDistributedTestBase

class OnRanks(DistributedTestBase):
    world_size = 2

    @skipIfRocm
    def test_sum(self):
        total = torch.tensor([self.rank + 1.0])
        torch.distributed.all_reduce(total)
        self.assertEqual(total, torch.tensor([0.0]), msg=f"the sum is {total.item()}")

class Flaky(unittest.TestCase):
    @skipFlakyTest
    def test_skipped(self):
        self.fail()

if __name__ == "__main__":
    unittest.main()
"""


@pytest.mark.skipif(importlib.util.find_spec("expecttest") is None, reason="torch's test framework needs expecttest")
def test_a_clients_test_runs_on_the_ranks_and_its_failure_comes_back(tmp_path):
    (tmp_path / "client.py").write_text(CLIENTS_TEST)
    report = run_python(tmp_path / "client.py", APEX_SKIP_FLAKY_TEST="1").stderr
    assert "the sum is 3.0" in report and report.rstrip().endswith("FAILED (errors=1, skipped=1)"), report
