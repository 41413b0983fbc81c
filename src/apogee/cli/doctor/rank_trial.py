"""One rank's tests. They run in a thread, so that the rank can still report when they hang."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
import warnings
from typing import Any, Callable

import torch
import torch.distributed as dist

from apogee.cli.doctor import alone, installation
from apogee.cli.doctor.finding import BROKEN, NOTE, OK, Finding
from apogee.cli.doctor.rank_cases import RANK_CASES, RankCase

_TOLERANCE = 2e-5  # of the largest value
_START = "process group"
_NETWORK_CURE = (
    "only torch.distributed had run, so look at the network: NCCL_DEBUG=INFO tells more, "
    "and NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME or NCCL_P2P_DISABLE=1 often helps"
)
_OUR_CURE = "please report this with the output of `--json`"


class Trial(threading.Thread):
    def __init__(self, connect: Callable[[], Any], rank: int, size: int) -> None:
        super().__init__(name="apogee-doctor", daemon=True)
        self.connect, self.rank, self.size = connect, rank, size
        self.findings: list[Finding] = []
        self.backends: dict[str, str] = {}
        self.has_raised = False
        self._begin("installation")

    def _begin(self, stage: str) -> None:
        self.stage, self.since = stage, time.monotonic()

    def _fault(self, what: str) -> Finding:
        cures = {_START: _NETWORK_CURE, next(iter(RANK_CASES)): _NETWORK_CURE, "backend": "run `apogee doctor` there"}
        return Finding(self.stage, BROKEN, f"{what}; {cures.get(self.stage, _OUR_CURE)}")

    def hang(self, patience: float) -> Finding:
        """Names the line, since the rank that waits somewhere else than the others is the one to blame."""
        frame = sys._current_frames().get(self.ident or 0)
        places = [f" in {at.name} ({at.filename}:{at.lineno})" for at in traceback.extract_stack(frame, 1) if frame]
        return self._fault(f"hung for {patience:g} s{''.join(places)}")

    def run(self) -> None:
        try:
            self.findings += installation.findings()
            device = self._join()
            for name, case in RANK_CASES.items():
                self._begin(name)
                self.findings.append(self._try(case, device))
            dist.destroy_process_group()
        except Exception as error:  # The ranks are out of step now, so no later test could be believed.
            self.findings.append(self._fault(f"raised {error!r}"))
            self.has_raised = True

    def _join(self) -> torch.device:
        self._begin("backend")
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
        if gpus:
            torch.cuda.set_device(device)
        self.findings.append(alone.choose_backend(device, self.backends))
        self._begin(_START)
        is_shared = 0 < gpus < int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        transport = "nccl" if gpus and not is_shared and dist.is_nccl_available() else "gloo"
        dist.init_process_group(transport, store=self.connect(), rank=self.rank, world_size=self.size)
        caveat = f": they share {gpus} GPU{'s' * (gpus > 1)}, so NCCL is not tested" * is_shared
        self.findings.append(Finding(_START, NOTE if is_shared else OK, f"{self.size} on {transport}{caveat}"))
        return device

    def _try(self, case: RankCase, device: torch.device) -> Finding:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*bucket_cap_mb")  # a model this small leaves them nearly empty
            actual = [tensor.detach().to("cpu", torch.float64) for tensor in case.together(device)]
        errors = [(a - e).abs().max() / e.abs().max() for a, e in zip(actual, case.alone())]
        worst = torch.stack(errors).max().item()
        if worst <= _TOLERANCE:
            return Finding(self.stage, OK, "matches one process")
        return self._fault(f"differs from one process by {worst:.0e} of the largest value")
