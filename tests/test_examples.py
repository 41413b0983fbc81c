import functools
import re
import runpy
import socket

import pytest

from support.machine import (
    HAS_GPU,
    ROOT,
    needs_fsdp,
    needs_half_on_this_device,
    needs_torch,
    needs_torchrun,
    run_python,
)

TRAIN_GPT = ROOT / "examples" / "train_gpt.py"


@functools.lru_cache(maxsize=None)
def train_gpt(*args, launcher=()):
    """The heading, and the first and the last loss."""
    result = run_python(*launcher, TRAIN_GPT, *args, OMP_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr[-2000:]
    heading = re.search("backend: .*", result.stdout).group()  # some versions of gloo print before it
    lines = result.stdout.splitlines()
    losses = re.fullmatch(r"loss (\d+\.\d\d) -> (\d+\.\d\d), \d+\.\d ms/step", lines[-1]).groups()
    return (heading, *map(float, losses))


def test_training_learns_as_plain_pytorch_does():
    heading, first, last = train_gpt()
    _, baseline_first, baseline_last = train_gpt("--baseline")
    assert re.match(r"backend: (portable|kernels), ", heading)
    assert first == baseline_first and last < first - 2
    assert last == pytest.approx(baseline_last, abs=0.05)


@pytest.mark.parametrize("level", ["O1", "O2"])
@needs_half_on_this_device
def test_training_under_amp_learns(level):
    _, first, last = train_gpt("--amp", level, "--steps", 12)
    assert first == pytest.approx(5.5, abs=0.1) and last < first - 1


@needs_torch(2, 2)
def test_lean_training_learns_as_float32_does():
    assert train_gpt("--lean")[1:] == pytest.approx(train_gpt()[1:], abs=0.05)


@pytest.mark.parametrize("options", [(), ("--lean",), ("--baseline",)], ids=str)
def test_a_captured_step_follows_the_batches_and_the_rate(gpu, options):
    """The rate still triples after the capture."""
    assert train_gpt("--graph", *options)[1:] == pytest.approx(train_gpt(*options)[1:], abs=0.05)


def test_a_long_run_reports_its_mean_loss():
    lines = run_python(TRAIN_GPT, "--steps", 101, "--batch", 1, OMP_NUM_THREADS="1").stdout.splitlines()
    assert 2 < float(re.fullmatch(r"mean loss of the last 100 steps: (.*)", lines[-2]).group(1)) < 4.5


@pytest.mark.parametrize("options", ["--lean --amp O1", "--graph --amp O2", "--lean --parallel zero"])
def test_options_that_clash_get_one_line(options):
    with pytest.raises(SystemExit, match=f"error: {options.split()[0]} does not go with"):
        runpy.run_path(str(TRAIN_GPT))["parse_arguments"](options.split())


def torchrun(ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return (
        "-m",
        "torch.distributed.run",
        f"--nproc_per_node={ranks}",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
    )


@needs_torchrun
@pytest.mark.parametrize("strategy", ["ddp", "zero", pytest.param("fsdp", marks=needs_fsdp)])
def test_each_strategy_learns_as_one_process_does(strategy):
    ranks = 1 if HAS_GPU else 2
    heading, *losses = train_gpt("--steps", 8, "--parallel", strategy, launcher=torchrun(ranks))
    assert f"{strategy} over {ranks} rank" in heading
    assert losses == pytest.approx(train_gpt("--steps", 8)[1:], abs=0.011)  # they are printed to 0.01


def test_parallel_training_without_a_launcher_gets_one_line():
    result = run_python(TRAIN_GPT, "--parallel", "ddp")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "torchrun --nproc-per-node 2" in result.stderr


def test_the_shared_classifier_learns_all_three_views():
    result = run_python(ROOT / "examples" / "shared_classifier.py", OMP_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr[-2000:]
    assert "logits are torch.float16" in result.stdout
    assert min(map(int, re.findall(r"(\d+)%", result.stdout.splitlines()[-1]))) >= 90


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_unicode_files_read_alike(tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes(f"naïve{newline}文字".encode(encoding))
    assert runpy.run_path(str(TRAIN_GPT))["read_text"](tmp_path / "text", 1) == "naïve\n文字".encode()


def test_a_legacy_encoding_trains(tmp_path):
    (tmp_path / "text").write_bytes(("déjà vu " * 9)[:65].encode("cp1252"))
    heading, first, last = train_gpt("--text", tmp_path / "text", "--steps", 5, "--batch", 3)
    assert "65 bytes" in heading and last < first


@pytest.mark.parametrize(
    "content, message", [(None, "cannot read"), ("text".encode("utf-16"), "UTF-16"), (b"short", "only 5 bytes")]
)
def test_an_unusable_file_gets_one_line(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    result = run_python(TRAIN_GPT, "--text", tmp_path / "text")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr
