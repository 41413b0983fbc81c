"""Apex's checkpoint format 2: whole tensors for each parameter, whatever the number of ranks."""

from __future__ import annotations

import copy
from typing import Any, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from apogee.distributed._zero import shards
from apogee.distributed._zero.layout import Layout, Slot, cut
from apogee.optim._checkpoint import group_name, read_groups, require_shape
from apogee.optim._groups import Group, State, check_hyperparameters

FORMAT = 2
_FORMAT_1 = (
    "Checkpoint format 1 of DistributedFusedAdam is not supported. To convert a checkpoint, load it under NVIDIA Apex "
    "with the ranks and options that saved it, and save optimizer.state_dict(state_dict_format=2)."
)


def check_format(number: Any, refusal: type[Exception]) -> None:
    if number == 1:
        raise refusal(_FORMAT_1)
    if number != FORMAT:
        raise ValueError(f"There is no checkpoint format {number!r}; the one in use is {FORMAT}.")


@torch.no_grad()
def save(layout: Layout, groups: Sequence[Group], step: int | Tensor) -> dict[str, Any]:
    """A collective. The device holds one whole bucket at a time."""
    dtype = torch.float32 if layout.storage.scaled else layout.storage.dtypes.state
    flats = {
        slot: {key: torch.empty(slot.shape.numel(), dtype=dtype, device="cpu") for key in shards.KEYS}
        for slot in layout.slots.values()
    }
    for bucket in layout.buckets:
        for key, shard in zip(shards.KEYS, shards.read(bucket)):
            whole = layout.team.gather(shard)
            for slot, fragment in bucket.members:
                cut(flats[slot][key], fragment.param_range).copy_(cut(whole, fragment.bucket_range))
    state: dict[Any, Any] = {"step": copy.deepcopy(step)}
    packed: list[Group] = [{**copy.deepcopy({**group, "params": None}), "params": []} for group in groups]
    for index, slot in enumerate(layout.slots.values()):
        state[index] = {key: slot.shaped(flat).contiguous() for key, flat in flats.pop(slot).items()}
        packed[slot.group_id]["params"].append(index)
    return {"state": state, "param_groups": packed, "format": FORMAT}


def in_torchs_layout(saved: dict[str, Any]) -> dict[str, Any]:
    """With a count for each parameter. Torch's distributed checkpoints take every key of "state" for a parameter."""
    step = float(saved["state"].pop("step"))
    for state in saved["state"].values():
        state["step"] = torch.tensor(step, dtype=torch.float64, device="cpu")
    return saved


def _count_in_torchs_layout(states: Mapping[Any, Any]) -> Tensor | None:
    counts = [each.get("step") for each in states.values() if isinstance(each, dict) and "param" in each]
    return counts[0] if counts and isinstance(counts[0], Tensor) else None


class Checked(NamedTuple):
    """A checkpoint that is known to fit."""

    step: int
    groups: list[Group]
    states: dict[Slot, State]


def check(saved: Mapping[str, Any], layout: Layout, groups: Sequence[Group], defaults: Mapping[str, Any]) -> Checked:
    """Raise ValueError unless `saved` is for these parameters. This changes nothing."""
    untagged = 1 if "gathered_states" in saved or "buckets" in saved or "buckets" in saved.get("state", ()) else FORMAT
    check_format(saved.get("format", untagged), ValueError)
    loaded = read_groups(saved, groups, defaults)
    for index, group in enumerate(loaded):
        check_hyperparameters(group_name(index), group, ValueError)
    is_torchs = "step" not in saved["state"]
    step = _count_in_torchs_layout(saved["state"]) if is_torchs else saved["state"]["step"]
    if not (isinstance(step, int) or (isinstance(step, Tensor) and step.numel() == 1)) or step < 0:
        raise ValueError(f"state_dict['state']['step'] is {step!r}, not a count. Is it another kind of optimizer's?")
    states = {}
    for slot in layout.slots.values():
        index = saved["param_groups"][slot.group_id]["params"][slot.param_id]
        if is_torchs and index not in saved["state"] and not slot.param.requires_grad:  # torch leaves these out
            continue
        states[slot] = state = saved["state"].get(index, {})
        for key in shards.KEYS:
            name, value = f"state_dict['state'][{index!r}][{key!r}]", state.get(key)
            if not (isinstance(value, Tensor) and value.is_floating_point() and value.layout is torch.strided):
                raise ValueError(f"{name}, for {slot.name}, is missing or is not a dense floating-point tensor.")
            require_shape(name, value, slot.name, slot.param)
    return Checked(int(step), loaded, states)


@torch.no_grad()
def restore(layout: Layout, checked: Checked) -> None:
    for bucket in layout.buckets:
        shards.write(bucket, checked.states)
