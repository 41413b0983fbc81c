"""Checks of DistributedFusedAdam that run on every rank of a group, and what they share."""
