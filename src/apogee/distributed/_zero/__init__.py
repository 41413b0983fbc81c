"""ZeRO-2: Adam whose state and gradients are divided among the ranks."""

from apogee.distributed._zero.optimizer import DistributedFusedAdam

__all__ = ["DistributedFusedAdam"]
