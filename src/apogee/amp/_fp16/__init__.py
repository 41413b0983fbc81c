"""Mixed precision by hand: what `apex.fp16_utils` offers."""

from apogee.amp._fp16.optimizer import FP16_Optimizer

__all__ = ["FP16_Optimizer"]
