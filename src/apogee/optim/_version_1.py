"""Optimizers that Apogee 0.1 pickled whole. Their settings and masters were in private attributes."""

from __future__ import annotations

from typing import Any

import torch

from apogee.optim._groups import COUNT_KEY


def migrate(optimizer: Any) -> None:
    attributes = vars(optimizer)
    if "_master_weights" not in attributes:
        return
    for old, new in (("_chosen_dtype", "state_dtype"), ("_uses_masters", "master_weights")):
        if old in attributes:
            attributes[new] = attributes.pop(old)
    for derived in ("_device_keys", "_step_supports_amp_scaling", "_norm_owners"):
        attributes.pop(derived, None)
    limit = attributes.pop("_clipping_limit", None)
    if limit is not None:
        optimizer.max_grad_norm = limit
    masters = attributes.pop("_master_weights")
    pairs = [pair for owners, group in zip(masters._owners, masters.groups) for pair in zip(owners, group["params"])]
    known = {id(param): master for param, master in pairs}
    optimizer._set_master_groups([{"params": [known.get(id(p)) for p in g["params"]]} for g in optimizer.param_groups])
    for state in optimizer.state.values():
        if "first_run" in state:  # FusedSGD's flag on the device, which was set until a step had been applied
            state[COUNT_KEY] = (state.pop("first_run") == 0).to(torch.float32)
