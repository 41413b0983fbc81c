"""Apex's extension for the MLP."""

from mlp_cuda._passes import backward, forward
