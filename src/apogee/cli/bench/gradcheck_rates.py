"""How often gradcheck rejects a right gradient or passes a wrong one, beside torch's.

Run `python -m apogee.cli.bench.gradcheck_rates`.
"""

from __future__ import annotations

import collections
import functools
import itertools
import warnings
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from apogee import testing

Function = Callable[[Tensor], Tensor]
SEEDS = range(100, 105)
_SHAPE = (2, 4)
_SCALES = (1e-3, 1.0, 30.0, 1e4)  # of the inputs
_FUNCTIONS: dict[str, Function] = {
    "sin": torch.sin,
    "fast wave": lambda x: (10 * x).sin(),
    "offset": lambda x: x.atan() + 1e4,
    "tanh": torch.tanh,
    "softmax": lambda x: x.softmax(-1),
    "cross entropy": lambda x: functional.cross_entropy(x, torch.arange(len(x))),
    "layer norm": lambda x: functional.layer_norm(x, x.shape[1:]),
    "gelu": functional.gelu,
    "relu": torch.relu,
    "log": lambda x: x.abs().log(),
    "gram": lambda x: x @ x.t(),
    "inverse": lambda x: x[:, :2].inverse(),
    "float32 inside": lambda x: x * x.float().sigmoid(),
}
_SMALL_ERROR = {torch.float64: 1e-4, torch.float32: 1e-2}
# At its default step, torch's check rejects nearly every function of float32.
_TORCH_OPTIONS: dict[torch.dtype, Any] = {torch.float64: {}, torch.float32: dict(eps=1e-3, atol=1e-2, rtol=1e-2)}
_LEAST_SLOPE = 1e-4  # below this a gradient counts as zero, which no factor makes wrong


class Trial(NamedTuple):
    name: str
    function: Function
    x: Tensor
    is_right: bool


class _Skew(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor | float) -> Tensor:
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad * ctx.factor, None


def _variant(function: Function, factor: Tensor | float, dtype: torch.dtype | None, x: Tensor) -> Tensor:
    if dtype not in (None, x.dtype):
        raise TypeError(f"only {dtype} is supported")
    return function(_Skew.apply(x, factor))


def trials(dtype: torch.dtype, seeds: Iterable[int]) -> Iterator[Trial]:
    """For odd seeds the functions refuse other dtypes, as a kernel may."""
    for seed, scale, name in itertools.product(seeds, _SCALES, _FUNCTIONS):
        generator = torch.Generator().manual_seed(seed * len(_FUNCTIONS) + list(_FUNCTIONS).index(name))
        x = (scale * torch.randn(_SHAPE, generator=generator, dtype=torch.float64)).to(dtype)
        jacobian = torch.autograd.functional.jacobian(_FUNCTIONS[name], x.double())
        slopes = jacobian.reshape(-1, *_SHAPE).abs().amax(0)
        factors: dict[str, Tensor | float] = {"right": 1.0}
        if slopes.max() > _LEAST_SLOPE:
            factors["5% off"], factors["slightly off"] = 1.05, 1 + _SMALL_ERROR[dtype]
            factors["steepest entry halved"] = 1 - (slopes == slopes.max()).to(dtype) / 2
        for fault, factor in factors.items():
            function = functools.partial(_variant, _FUNCTIONS[name], factor, dtype if seed % 2 else None)
            yield Trial(f"{name} at {scale:g}, seed {seed}, {fault}", function, x, fault == "right")


def passes(who: str, trial: Trial, fast: bool) -> bool:
    x = trial.x.clone().requires_grad_()
    if who == "apogee":
        return testing.gradcheck(trial.function, x, fast_mode=fast, raise_exception=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about float32
        options = dict(fast_mode=fast, raise_exception=False, **_TORCH_OPTIONS[x.dtype])
        return torch.autograd.gradcheck(trial.function, x, **options)


def mistakes(who: str, family: Iterable[Trial], fast: bool) -> tuple[int, int]:
    """The numbers of false alarms and of misses."""
    counts = collections.Counter(each.is_right for each in family if passes(who, each, fast) != each.is_right)
    return counts[True], counts[False]


def main() -> None:
    print(
        "| Inputs | Mode | Right functions | False alarms: ours | torch's | Wrong functions | Misses: ours | torch's |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for dtype, fast in itertools.product(_SMALL_ERROR, (False, True)):
        family = list(trials(dtype, SEEDS))
        ours, torchs = (
            mistakes(who, tqdm(family, who, leave=False, disable=None), fast) for who in ("apogee", "torch")
        )
        right = sum(each.is_right for each in family)
        counts = (right, ours[0], torchs[0], len(family) - right, ours[1], torchs[1])
        print("|", " | ".join(map(str, (str(dtype)[6:], "fast" if fast else "full", *counts))), "|")


if __name__ == "__main__":
    main()
