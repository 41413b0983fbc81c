"""A derivative with an error bar, from central differences over a ladder of steps."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from apogee.testing._lines import Line


class Estimate(NamedTuple):
    slope: Tensor
    error: Tensor  # from truncation and noise
    kink: Tensor  # half of the gap between the slopes on the two sides
    fraction: Tensor  # the step that gave it

    @property
    def bar(self) -> Tensor:
        return self.error + self.kink


def extrapolate(long_step: float, long_slope: Tensor, step: float, slope: Tensor) -> Tensor:
    """Richardson's rule, which cancels the error of order step**2."""
    weight = (long_step / step) ** 2
    return (weight * slope - long_slope) / (weight - 1)


class Ladder(NamedTuple):
    """What each step found, by falling step."""

    fractions: list[float]
    steps: Tensor  # a column
    plain: Tensor  # central differences
    slopes: Tensor  # extrapolated
    kinks: Tensor
    moved: Tensor


def climb(line: Line) -> Ladder:
    ratio = 2.7 if line.roundoff < 1e-5 else 1.7  # 16 bits leave room for few steps
    fractions: list[float] = []
    steps: list[float] = []
    plain, slopes, kinks, moved = [], [], [], []
    centre = line.function.values
    bend = bend_rate = torch.full_like(centre, math.nan)
    slope = line.project(bend)
    long_step = middle = math.nan
    for level in range(max(int(math.log(0.3 / line.shortest(), ratio)), 0) + 1):
        fraction = 0.3 / ratio**level
        step, ahead, behind = line.ends(fraction)
        if step >= long_step:
            continue
        ahead, behind = ahead - centre, behind - centre
        long_slope, long_bend, long_rate, long_middle = slope, bend, bend_rate, middle
        slope, bend, middle = line.project(ahead - behind) / (2 * step), (ahead + behind) / 2, long_step + step
        # The bend is kink * step + curvature * step**2, so its rate tends to the kink.
        bend_rate = (long_bend - bend) / (long_step - step)
        kinks.append(line.bound((long_middle * bend_rate - middle * long_rate) / (long_middle - middle)))
        plain.append(slope)
        slopes.append(extrapolate(long_step, long_slope, step, slope))
        moved.append(line.bound(ahead - behind) > 0)
        fractions.append(fraction)
        steps.append(step)
        long_step = step
    return Ladder(fractions, centre.new_tensor(steps)[:, None], *map(torch.stack, (plain, slopes, kinks, moved)))


def with_hidden_rounding(line: Line, ladder: Ladder, rounding: Tensor) -> Tensor:
    """A small value that short steps leave still, such as a saturated loss, has lost its digits beside a 1."""
    is_still = ~ladder.moved[len(ladder.moved) // 2 :].any(0)
    return torch.maximum(rounding, is_still * min(line.roundoff, torch.finfo(torch.float32).eps))


def confirmed_within(ladder: Ladder, slope: Tensor, rounding: Tensor) -> Tensor:
    """How closely `slope` is confirmed by the steps up to the first where more than rounding contradicts it.

    On a plateau, such as a saturated softmax, `estimates` sees only the far edge, and takes that for noise.
    """
    bars = 4 * rounding / ladder.steps
    holds = ((ladder.plain - slope).abs() <= bars).flip(0).cumprod(0).flip(0).bool()
    return bars.masked_fill(~holds, math.inf).amin(0)


def estimates(line: Line, ladder: Ladder, rounding: Tensor) -> tuple[Estimate, Estimate, Tensor]:
    """The best estimate, the best that shorter steps contradict, and where the function never moved.

    `rounding` is the least noise in the function's values. The second estimate matters where part of the function
    runs in lower precision: short steps do not move that part, and so agree on a false slope.
    """
    fractions, steps, _, slopes, kinks, moved = ladder
    change = (slopes - slopes.roll(1, 0)).abs()
    if line.roundoff > 1e-5 and len(fractions) > 2:  # in 16 bits the longest steps are too good to lose
        change[1], kinks[1] = change[2], kinks[2]
    usable = (change + kinks).isfinite()

    # From here on the shortest step comes first.
    slopes, kinks, moved, steps, change, usable = (t.flip(0) for t in (slopes, kinks, moved, steps, change, usable))
    scatter = (change * steps).masked_fill_(~usable, 0)
    telling = moved & usable
    shortest_four = scatter.masked_fill(~telling | (telling.cumsum(0) > 4), 0).amax(0)
    noise = torch.maximum(torch.maximum(rounding, shortest_four), scatter.cummax(0).values / 2)
    errors = (4 * (change + noise / steps)).masked_fill_(~usable, math.inf)
    kinks = kinks.masked_fill(~usable, 0)
    bars = errors + kinks

    centres = slopes.masked_fill(~usable, 0)
    lowest, highest = (centres - bars).cummax(0).values, (centres + bars).cummin(0).values
    agrees = (centres + bars >= lowest) & (centres - bars <= highest)
    levels = slopes.new_tensor(fractions[::-1])[:, None].expand_as(slopes)

    def best(among: Tensor) -> Estimate:
        level = bars.masked_fill(~among, math.inf).argmin(0, keepdim=True)
        fields = (slopes, errors.masked_fill(~among, math.inf), kinks, levels)
        return Estimate(*(field.gather(0, level)[0] for field in fields))

    return best(agrees), best(~agrees), usable.any(0) & ~moved.any(0)
