"""The arguments of the multi-tensor ops, shared by both backends."""

from __future__ import annotations

from typing import NamedTuple, Optional, Union

from torch import Tensor

Scalar = Union[float, Tensor]  # a tensor has one element, and is read on its device


class PerTensor(NamedTuple):
    """One value for each row, in place of a scalar."""

    values: Tensor


class GradControl(NamedTuple):
    """What happens to the gradients on their way into an update."""

    scale: Scalar = 1.0
    skip: Optional[Tensor] = None  # nonzero: write nothing
    write_back: bool = False  # store the scaled gradients too


class Dither(NamedTuple):
    """The counter that the bits of stochastic rounding come from."""

    labels: PerTensor  # int64s, of which the low 32 bits count
    step: Scalar


class MomentRule(NamedTuple):
    """Hyperparameters of the Adam family."""

    lr: Scalar
    beta1: Scalar
    beta2: Scalar
    eps: Scalar
    weight_decay: Union[Scalar, PerTensor]
    step: Scalar  # 1 for the first update
    bias_correction: bool
    decoupled: bool  # the decay joins the update, not the gradient
    grad_averaging: bool = True

    @property
    def grad_weight(self) -> Scalar:
        return 1 - self.beta1 if self.grad_averaging else 1.0

    @property
    def uniform_decay(self) -> Scalar:
        """The weight decay, for the ops that take one value for all rows."""
        assert not isinstance(self.weight_decay, PerTensor)
        return self.weight_decay


class LambRule(NamedTuple):
    """What LAMB adds to a MomentRule."""

    grad_norm: Scalar
    max_grad_norm: Scalar  # zero or less: no clipping
    always_adapt: bool = False  # apply the trust ratio even without weight decay


class SgdRule(NamedTuple):
    lr: Scalar
    momentum: Scalar
    dampening: Scalar
    weight_decay: Scalar
    first_run: Scalar  # nonzero: the buffers are new
    has_momentum: bool
    nesterov: bool
    decay_after_momentum: bool


class AdagradRule(NamedTuple):
    lr: Scalar
    eps: Scalar
    weight_decay: Scalar
    decoupled: bool


class HysteresisRule(NamedTuple):
    growth_factor: float
    backoff_factor: float
    growth_interval: int
    hysteresis: int


CLIP_EPS = 1e-6  # added to the norm in the clipping factor, as torch does
# A change to these would make a resumed run differ from one that never stopped.
MIX_FACTORS = (0x21F0AAAD, 0x735A2D97)  # a 32-bit hash of low bias, found by the hash-prospector project
DRAW_FACTOR = 0x2C9277B5  # a congruential step, from the weight's bits to those of each state in turn
