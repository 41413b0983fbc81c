"""Training on many devices, on `torch.distributed`."""
