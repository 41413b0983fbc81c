"""Private. Each op's mathematics in plain PyTorch. It serves every device and tensor, and never waits for a GPU."""
