import json

import pytest
import torch

from apogee.cli import bench, main
from apogee.cli.bench import models, plot, report, train
from support.machine import needs_torch


@pytest.mark.parametrize("name, tensors, count", [("resnet50", 161, 25_557_032), ("gpt2-124M", 148, 124_439_808)])
def test_the_parameter_lists_are_those_of_the_real_models(name, tensors, count):
    shapes = models.PARAMETER_LISTS[name]
    assert (len(shapes), sum(torch.Size(shape).numel() for shape in shapes)) == (tensors, count)


def test_json_has_each_contender_and_the_floor(monkeypatch, capsys):
    monkeypatch.setitem(models.PARAMETER_LISTS, "toy", [(10, 10)])
    assert main(["bench", "--json", "--device", "cpu", "/toy"]) == 0
    results = json.loads(capsys.readouterr().out)
    rows = {(row["job"], row["contender"]): row for row in results["rows"]}
    assert {("adamw", "apogee"), ("adamw", "torch"), ("clip", "torch"), ("lamb", "apogee")} <= set(rows)
    assert rows["adamw", "apogee"]["floor_us"] / rows["clip", "apogee"]["floor_us"] == pytest.approx(28 / 12)
    assert all(row["wall_us"] > 0 for row in rows.values())


def test_the_table_gives_the_ratios():
    ours = dict(job="op", size="s", contender="apogee", floor_us=100.0, kernel_us=105.0, wall_us=200.0)
    rows = [ours, dict(ours, contender="peer", kernel_us=150.0, wall_us=500.0)]
    last = report.table({"machine": {}, "rows": rows}).splitlines()[-1]
    assert last.replace("|", "").split() == ["op", "s", "peer", "100", "150", "1.50", "500", "2.50"]


@pytest.mark.parametrize(
    "args, message",
    [
        (["nonsense"], "no job matches"),
        (["--device", "tpu"], "no device 'tpu'"),
        (["--plot", "speed.txt"], "ends in one of .png"),
        (["--plot", "nowhere/speed.png"], "cannot write"),
    ],
)
def test_bad_arguments(capsys, args, message):
    assert main(["bench", *args]) == 2
    assert message in capsys.readouterr().err


def test_labels_are_unique():
    labels = [job.label for suite in bench.SUITES for job in suite(torch.device("cpu"))]
    assert len(labels) == len(set(labels))


@needs_torch(2, 4)
def test_the_training_steps_are_timed_and_drawn(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert main(["bench", "train", "--device", "cpu", "--json", "--plot", str(tmp_path / "speed.svg")]) == 0
    rows, picture = json.loads(capsys.readouterr().out)["rows"], (tmp_path / "speed.svg").read_text(encoding="utf-8")
    assert [row["contender"] for row in rows] == ["apogee", "torch"]
    assert all(f"{row['wall_us'] / 1e3:.1f} ms" in picture for row in rows)


def test_plotting_without_matplotlib_fails_before_any_job(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(plot, "installed", lambda module: False)
    assert main(["bench", "--plot", str(tmp_path / "speed.png")]) == 2
    assert "pip install matplotlib" in capsys.readouterr().err


@needs_torch(2, 4)
def test_the_contenders_of_a_training_job_learn_alike():
    losses = []
    for contender in ("apogee", "torch"):
        torch.manual_seed(0)
        step = train.setup(contender, "tiny", 2, 16, torch.device("cpu"))
        losses.append([float(step()) for _ in range(3)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and losses[0][2] < losses[0][0] - 0.01
