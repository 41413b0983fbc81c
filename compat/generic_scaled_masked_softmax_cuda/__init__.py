"""Apex's extension for masked softmax of any length. Here the ordinary one takes any length too."""

from scaled_masked_softmax_cuda import backward, forward
