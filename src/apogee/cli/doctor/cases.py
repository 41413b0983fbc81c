"""One small case for each family of ops: our function, and its definition in torch's own operators."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from apogee import amp, linalg, optim
from apogee._ops.sample import Maker, Sample, all_samples

Function = Callable[..., Any]


class Case(NamedTuple):
    inputs: Callable[[Maker], Sequence[Any]]
    ours: Function
    reference: Function
    dtype: torch.dtype = torch.float32


def _steps(build: Callable[..., Any], **options: Any) -> Function:
    def run(start: Tensor, gradients: Tensor) -> Tensor:
        weight = start.detach().clone().requires_grad_()
        optimizer = build([weight], lr=0.1, weight_decay=0.1, **options)
        for gradient in gradients.detach():
            weight.grad = gradient.clone()
            optimizer.step()
        return weight.detach()

    return run


def _clipped(x: Tensor) -> Tensor:
    weight = torch.zeros_like(x, requires_grad=True)
    weight.grad = gradient = x.detach().clone()
    optim.clip_grad_norm_([weight], 1.0)
    return gradient


def _unscaled_gradient(x: Tensor) -> Tensor:
    model = torch.nn.ParameterList([torch.nn.Parameter(x.detach().clone())])
    _, optimizer = amp.initialize(model, torch.optim.SGD(model, 0.1), opt_level="O0", loss_scale=1024.0, verbosity=0)
    try:
        with amp.scale_loss(model[0].square().sum(), optimizer) as scaled:
            scaled.backward()
    finally:
        amp.deinitialize()
    return model[0].grad


def _random(*shapes: tuple[int, ...]) -> Callable[[Maker], list[Tensor]]:
    return lambda make: [make.leaf(*shape) for shape in shapes]


def _of_sample(sample: Sample) -> Case:
    size = sample.checked[min(1, len(sample.checked) - 1)]
    dtype = torch.float64 if sample.multiplies_matrices else torch.float32
    return Case(lambda make: sample.inputs(make, *size), sample.ours, sample.torchs, dtype)


CASES = {
    "Adam": Case(_random((5000,), (3, 5000)), _steps(optim.FusedAdam), _steps(torch.optim.AdamW)),
    "SGD": Case(
        _random((5000,), (3, 5000)), _steps(optim.FusedSGD, momentum=0.9), _steps(torch.optim.SGD, momentum=0.9)
    ),
    "clipping": Case(_random((5000,)), _clipped, lambda x: (x / x.norm()).detach()),
    "loss scaling": Case(_random((5000,)), _unscaled_gradient, lambda x: 2 * x.detach()),
    **{sample.name: _of_sample(sample) for sample in all_samples()},
    "det": Case(_random((2, 3, 3)), linalg.det, torch.det, torch.float64),
}
