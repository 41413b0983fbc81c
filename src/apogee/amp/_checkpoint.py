"""Saving and loading the loss scalers."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, Mapping, MutableMapping

from apogee.amp._state import _amp_state


def _is_enabled() -> bool:
    return hasattr(_amp_state, "opt_properties") and _amp_state.opt_properties.enabled


def state_dict(destination: MutableMapping[str, Any] | None = None) -> MutableMapping[str, Any]:
    """Each scaler's scale and count of clean steps. Empty while amp is off.

    The format is Apex's. The entries go into `destination` if that is given.

    Example:
        >>> model = amp.initialize(torch.nn.Linear(2, 2), opt_level="O1", verbosity=0)
        >>> amp.state_dict()["loss_scaler0"]
        {'loss_scale': 65536.0, 'unskipped': 0}
    """
    saved = OrderedDict() if destination is None else destination
    for index, scaler in enumerate(_amp_state.loss_scalers if _is_enabled() else ()):
        saved[f"loss_scaler{index}"] = {"loss_scale": scaler.loss_scale(), "unskipped": scaler._unskipped}
    return saved


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Give the saved entries to the scalers, in order. Does nothing after `initialize(enabled=False)`.

    Call it after `initialize`, with what `state_dict` gave, here or in Apex.

    Example:
        >>> model = amp.initialize(torch.nn.Linear(2, 2), opt_level="O1", verbosity=0)
        >>> amp.load_state_dict({"loss_scaler0": {"loss_scale": 512.0, "unskipped": 7}})
        >>> amp.state_dict()["loss_scaler0"]["loss_scale"]
        512.0
    """
    if state_dict and not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError("Call amp.initialize before amp.load_state_dict: there are no loss scalers yet.")
    if not _is_enabled():
        return
    scalers = _amp_state.loss_scalers
    entries = [(entry["loss_scale"], entry["unskipped"]) for key, entry in state_dict.items() if "loss_scaler" in key]
    if len(state_dict) != len(scalers):
        print(f"Warning: state_dict contains {len(state_dict)} entries, while {len(scalers)} loss_scalers are used")
    for scaler, (scale, unskipped) in zip(scalers, entries):
        scaler.restore(scale, unskipped)
    if len(entries) > len(scalers):
        print(f"Skipping loss_scaler[{len(scalers)}], since num_losses was set to {len(scalers)}")
    unexpected = ", ".join(f'"{key}"' for key in state_dict if "loss_scaler" not in key)
    if unexpected:
        raise RuntimeError(f"Error(s) in loading state_dict. Unexpected key(s) in state_dict: {unexpected}. ")
