"""The error of a failed check, and its text."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from torch import Tensor
from torch.autograd.gradcheck import GradcheckError as TorchGradcheckError

from apogee.testing._tensors import unravel

MOST_LINES, MOST_COLUMNS, MOST_ENTRIES = 30, 200, 10


class GradcheckError(TorchGradcheckError):
    """A derivative is wrong, or finite differences cannot tell whether it is right.

    It is a subclass of torch's. Its message lists the worst entries, each with both values and the error bar.

    Example:
        >>> gradcheck(lambda x: x * x.detach(), torch.ones(2, requires_grad=True))
        Traceback (most recent call last):
        GradcheckError: ...
    """


class Mismatch(NamedTuple):
    input: str
    output: str
    analytic: float
    numerical: float
    bar: float
    excess: float  # the difference as a multiple of what is allowed
    inconclusive: bool


def failure(*paragraphs: str) -> GradcheckError:
    lines = "\n".join(paragraphs).splitlines()[:MOST_LINES]
    return GradcheckError("\n".join(line[:MOST_COLUMNS] for line in lines))


def entry_name(name: str, tensor: Tensor, position: int) -> str:
    index, imaginary = unravel(position, tensor)
    part = (".imag" if imaginary else ".real") if tensor.is_complex() else ""
    return f"{name} {list(index)}{part}" if index else name + part


def _row(entry: Mismatch) -> str:
    difference = abs(entry.analytic - entry.numerical)
    verdict = "inconclusive" if entry.inconclusive else f"off by {difference:.2g}"
    return (
        f"  d {entry.output} / d {entry.input}: analytic {entry.analytic:.10g}, "
        f"numerical {entry.numerical:.10g} +- {entry.bar:.1e}, {verdict}"
    )


def report(headline: str, entries: Sequence[Mismatch], notes: Sequence[str]) -> GradcheckError:
    worst = sorted(entries, key=lambda entry: (entry.inconclusive, -entry.excess))[:MOST_ENTRIES]
    if any(entry.inconclusive for entry in worst):
        notes = ["Inconclusive: the function is too noisy here, jumps or is not finite. Try another point.", *notes]
    return failure(headline, *map(_row, worst), *notes)
