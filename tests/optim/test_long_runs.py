"""A long, eventful run on the kernels, beside the portable path on the same gradients."""

import copy
import gc
import io
import math
import os
import random
import sys

import pytest
import torch

from apex.optimizers import FusedAdam
from apogee._multi_tensor import table
from apogee._multi_tensor.cache import BoundedCache
from support.compare import BF16, F32, exact, name_of
from support.machine import HAS_GPU, grad_scaler

STEPS, STEPS_PER_OVERFLOW = (4_000, 100) if HAS_GPU else (120, 7)
LAYERS, WIDTH = 6, 24


class Run:
    def __init__(self, layers, backend, dtype):
        self.layers, self.backend, self.dtype, self.groups = layers, backend, dtype, 1
        self.optimizer = self.build()
        self.scaler = grad_scaler(layers[0].weight.device, init_scale=1024.0, growth_interval=50)
        self.scaler.scale(layers[0].weight.new_zeros(()))

    def group(self, index):
        return {"params": list(self.layers[2 * index : 2 * index + 2].parameters())}

    def build(self):
        groups = [self.group(index) for index in range(self.groups)]
        return FusedAdam(groups, lr=1e-3, weight_decay=0.5, max_grad_norm=1.0, state_dtype=self.dtype)

    def add_group(self):
        self.optimizer.add_param_group(self.group(self.groups))
        self.groups += 1

    def reload(self):
        file = io.BytesIO()
        torch.save(self.optimizer.state_dict(), file)
        file.seek(0)
        self.optimizer = self.build()
        self.optimizer.load_state_dict(torch.load(file, map_location="cpu"))

    def weights(self):
        return torch.cat([exact(param).flatten() for param in self.layers.parameters()])


def memory():
    gc.collect()
    return torch.cuda.memory_allocated(), sys.getallocatedblocks()


@pytest.mark.parametrize("dtype, tolerance", [(F32, 1e-4), (BF16, 2e-2)], ids=name_of)
def test_weights_follow_the_portable_path_and_memory_stays_flat(
    kernels, monkeypatch, record_property, dtype, tolerance
):
    """Where float32 differs in its last bit, bfloat16 may round the other way. Other random bits would cost more."""
    monkeypatch.setattr(table, "_uploads", BoundedCache(2**16))  # so that it is full by halfway
    device, chance = kernels, random.Random(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)).to(device, dtype)
    runs = ours, portable = Run(layers, "kernels", dtype), Run(copy.deepcopy(layers), "portable", dtype)
    start, overflows = ours.weights(), 0
    for step in range(STEPS):
        x = y = torch.randn(16, WIDTH, device=device, dtype=dtype)
        for layer in [layers[0], *(layer for layer in layers[1:] if chance.random() < 0.6)]:
            y = y + layer(y).tanh()
        overflow = step % STEPS_PER_OVERFLOW == 3
        overflows += overflow
        layers.zero_grad(set_to_none=True)
        ours.scaler.scale((y - x.flip(1)).float().square().mean() * (math.inf if overflow else 1.0)).backward()
        for param, twin in zip(layers.parameters(), portable.layers.parameters()):
            twin.grad = param.grad
        for run in runs:
            os.environ["APOGEE_BACKEND"] = run.backend  # the fixture restores it; `setenv` would keep each value
            run.scaler.step(run.optimizer)
            run.scaler.update()
            if step in (STEPS // 10, STEPS // 5):
                run.add_group()
        if step % (STEPS // 40 * 3) == 2:
            ours.reload()
        if HAS_GPU and step == STEPS // 2:
            halfway = memory()
    assert int(ours.optimizer.param_groups[0]["step"]) == STEPS - overflows
    assert ours.scaler.get_scale() == portable.scaler.get_scale()
    distance = float((ours.weights() - portable.weights()).norm() / (portable.weights() - start).norm())
    record_property("distance", distance)
    assert distance < tolerance
    if HAS_GPU:
        gpu_bytes, python_blocks = (now - then for now, then in zip(memory(), halfway))
        record_property("growth", (gpu_bytes, python_blocks))
        assert gpu_bytes < 2**18 and python_blocks < STEPS // 4  # a leak takes 512 bytes or a block in each step
