"""Seeing which kernels some calls ask for."""

import contextlib

import pytest
import torch

from apogee._multi_tensor import layout
from apogee._multi_tensor.cache import BoundedCache
from apogee._ops.define import Pass
from apogee._runtime import backend
from apogee._runtime.gpu import Gpu, Source


class Recorder(Gpu):
    """A GPU that notes what it is asked to compile, and launches nothing."""

    multiprocessors = 132

    def __init__(self):
        self.sources = {Source("_runtime/probe.cu"): None}

    def kernels(self, source):
        self.sources[source] = None
        return dict.fromkeys(source.kernel_names(), self)

    def launch(self, *arguments):
        pass


@contextlib.contextmanager
def recording():
    """Gives the sources that calls on CPU tensors would compile. Their results are garbage."""
    with pytest.MonkeyPatch.context() as patch:
        recorder = Recorder()
        patch.setenv("APOGEE_BACKEND", "kernels")
        patch.setitem(backend._gpus, torch.device("cpu"), recorder)
        # What is kept from call to call holds its GPU.
        patch.setattr(layout, "_layouts", BoundedCache(2**16))
        patch.setattr(Pass, "_kept", property(lambda self: {}, lambda *_: None), raising=False)
        yield recorder.sources
