"""Doctor on three ranks: under torchrun, and with faults planted on one rank."""

import contextlib
import json
import multiprocessing
import os
import socket
import sys
import threading

import pytest
import torch

import support.ranks  # noqa: F401 (for its fork server, which has torch loaded)
from apogee import distributed
from apogee.cli import main
from apogee.cli.doctor import rank_cases, ranks
from support.machine import HAS_GPU, needs_torchrun, run_python


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@needs_torchrun
@pytest.mark.parametrize("size", [3, 1][: 1 + HAS_GPU])  # NCCL needs a GPU for each rank
def test_sound_ranks_under_torchrun(size):
    place = ["--nproc_per_node", size, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    result = run_python("-m", "torch.distributed.run", *place, "-m", "apogee", "doctor")
    assert result.returncode == 0, result.stdout + result.stderr
    passed = [line.split()[1] for line in result.stdout.splitlines() if line.endswith(": matches one process")]
    assert passed == ["all_reduce", "DDP", "ZeRO", "SyncBatchNorm"]
    assert result.stdout.count("Nothing is broken.") == 1


def with_options(name, **options):
    original = getattr(distributed, name)
    setattr(distributed, name, lambda *args, **given: original(*args, **given, **options))


def wrong_numbers(rank):
    with_options("DistributedDataParallel", gradient_average=rank != 1)
    with_options("DistributedFusedAdam", bias_correction=rank != 1)
    with_options("SyncBatchNorm", momentum=0.11 if rank == 1 else 0.1)


def hang(rank):
    if rank == 1:
        distributed.DistributedFusedAdam = lambda *args, **options: threading.Event().wait()


def error(rank):
    if rank == 1:
        with_options("DistributedFusedAdam", unheard_of=True)


def death(rank):
    if rank == 1:
        rank_cases.RANK_CASES["all_reduce"] = rank_cases.RankCase(lambda device: os._exit(1), None)


def one_rank(rank, port, plant, patience, path):
    torch.set_num_threads(1)
    place = dict(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=3, LOCAL_WORLD_SIZE=3, MASTER_ADDR="127.0.0.1", MASTER_PORT=port
    )
    os.environ.update({name: str(value) for name, value in place.items()})
    plant(rank)
    with open(f"{path}{rank}", "w") as output, contextlib.redirect_stdout(output):
        sys.exit(main(["doctor", "--json", "--timeout", str(patience)]))


def doctor(plant, patience, folder, present=(0, 1, 2)):
    """Rank 0's broken findings, as the subject and the message."""
    arguments = (free_port(), plant, patience, folder / "output")
    context = multiprocessing.get_context("forkserver")
    processes = [context.Process(target=one_rank, args=(rank, *arguments), daemon=True) for rank in present]
    [process.start() for process in processes], [process.join(300) for process in processes]
    assert [process.exitcode for process in processes] == [1] * len(present)
    assert [(folder / f"output{rank}").read_text() for rank in present[1:]] == [""] * (len(present) - 1)
    findings = json.loads((folder / "output0").read_text())["findings"]
    return [(finding["subject"], finding["message"]) for finding in findings if finding["status"] == "broken"]


SHORT = 30 if HAS_GPU else 5  # enough for each sound test, on a busy machine too


def test_wrong_numbers_on_one_rank(tmp_path):
    broken = doctor(wrong_numbers, 120, tmp_path)
    assert {subject for subject, _ in broken} == {"DDP", "ZeRO", "SyncBatchNorm"}
    assert all("differs from one process" in message for _, message in broken)
    assert [message[:7] for subject, message in broken if subject == "SyncBatchNorm"] == ["rank 1:"]


def test_a_rank_that_hangs_is_told_from_those_that_wait_for_it(tmp_path):
    waiting, stuck = doctor(hang, SHORT, tmp_path)
    assert waiting[0] == stuck[0] == "ZeRO"
    assert waiting[1].startswith("ranks 0, 2: hung")
    assert stuck[1].startswith(f"rank 1: hung for {SHORT} s in wait ({threading.__file__}")


def test_a_rank_that_raises_is_reported_without_waiting_for_the_timeout(tmp_path):
    ((subject, message),) = doctor(error, 3600, tmp_path)
    assert subject == "ZeRO" and message.startswith("rank 1: raised TypeError")


def test_a_rank_that_dies(tmp_path):
    assert any(message.startswith("rank 1: no report came") for _, message in doctor(death, SHORT, tmp_path))


def test_ranks_that_never_start(tmp_path):
    """New torch waits for them as it opens the store, and old torch only later."""
    findings = dict(doctor(error, 0.5, tmp_path, present=[0]))
    assert "see that all ranks start" in findings["ranks"] or "ranks 1-2: no report came" in findings["ranks"]


def test_a_timeout_that_cannot_work_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["doctor", "--timeout", "nan"])
    assert "not a positive number" in capsys.readouterr().err


def test_a_rank_of_another_version_is_noted():
    reports = {rank: [[], {}, dict(torch="2.1" if rank in (2, 3, 4, 6) else "2.2")] for rank in range(8)}
    (finding,), _ = ranks._merged(reports, 8)
    assert finding.message.startswith("ranks 2-4, 6: torch is 2.1, unlike on rank 0")
