"""The launcher, with real workers."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from apex.parallel import multiproc

# Each rank notes its process id. Rank 1 then does as the first argument says, once all have done so.
WORKER = """
import os, sys, time
rank = sys.argv[sys.argv.index("--rank") + 1]
with open("starting" + rank, "w") as file:
    file.write(str(os.getpid()))
os.rename("starting" + rank, "pid" + rank)
while not all(os.path.exists("pid" + each) for each in "012"):
    time.sleep(0.01)
if rank == "1":
    exec(sys.argv[1])
time.sleep(300)
"""


@pytest.fixture(autouse=True)
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "echo.py").write_text("import sys; print('got', *sys.argv[1:])")
    (tmp_path / "worker.py").write_text(WORKER)


def assert_all_workers_are_gone(folder):
    for rank in range(3):
        with pytest.raises(ProcessLookupError):
            os.kill(int((folder / f"pid{rank}").read_text()), 0)


@pytest.mark.parametrize(
    "given, wanted",
    [
        ("x --world-size 2", "x --world-size 2 --rank {}"),
        ("--rank 7 --world-size=2 x", "--rank {} --world-size=2 x"),
        ("--rank=7", "--rank={} --world-size 2"),
    ],
)
def test_each_worker_gets_its_rank(given, wanted, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert multiproc.main(["echo.py", *given.split()]) == 0
    assert f"got {wanted.format(0)}" in capfd.readouterr().out
    assert (tmp_path / "GPU_1.log").read_text() == f"got {wanted.format(1)}\n"


@pytest.mark.parametrize("death, status", [("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)])
def test_a_dead_worker_stops_the_others(death, status, tmp_path, capfd):
    assert multiproc.main(["worker.py", death, "--world-size", "3"]) == status
    assert "rank 1 ended" in capfd.readouterr().err
    assert_all_workers_are_gone(tmp_path)


def test_a_terminated_launcher_takes_its_workers_along(tmp_path):
    command = [sys.executable, "-m", "apex.parallel.multiproc", "worker.py", "pass", "--world-size", "3"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as launcher:
        while launcher.poll() is None and len(list(tmp_path.glob("pid*"))) < 3:
            time.sleep(0.05)
        launcher.terminate()
        assert launcher.wait(60) == 128 + signal.SIGTERM
    assert_all_workers_are_gone(tmp_path)


@pytest.mark.parametrize(
    "given, message",
    [("", "name the script"), ("echo.py", "no GPU"), ("echo.py --world-size 0", "positive"), ("a --world-size", "''")],
)
def test_bad_arguments_start_nothing(given, message, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert multiproc.main(given.split()) == 2
    assert message in capfd.readouterr().err and not list(tmp_path.glob("*.log"))
