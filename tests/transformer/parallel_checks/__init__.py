"""Functions named check_*, which every rank of a group calls. With a GPU, all ranks share it."""
