"""FusedNovoGrad."""

from __future__ import annotations

from typing import Any, Hashable, List, Mapping, Sequence, Tuple

import torch
from torch import Tensor

from apogee.ops import amp_c_updates, novograd
from apogee.optim._base import FusedOptimizer, Params, refuse_amsgrad
from apogee.optim._cohort import Cohort, Group, Members, State
from apogee.runtime.rules import GradControl, Scalar
from apogee.runtime.table import index_tensor
from apogee.runtime.tensors import compute_dtype

Owners = List[Tuple[int, Tensor]]  # the position and the parameter behind each entry of a vector


class FusedNovoGrad(FusedOptimizer):
    """NovoGrad: momentum on gradients that are divided by one running norm for each tensor.

        n = sqrt(beta2 * n^2 + (1 - beta2) * |g|^2)
        m = beta1 * m + (1 - beta1) * g
        p = p - lr * ((m / (1 - beta1^t)) / (n / sqrt(1 - beta2^t) + eps) + weight_decay * p)

    `group["exp_avg_sq"]` holds the norms: a vector for the 16-bit parameters and one for the others, each with an
    entry for every parameter that has state, in the group's order.

    Args:
        reg_inside_moment: divide by the norm and add the decay before the momentum.
        norm_type: 2, or 0 for a running mean of the largest magnitude.
        init_zero: start the norms at zero instead of at the first gradient's.
    """

    _STATE_KEYS = ("exp_avg",)
    _SETTINGS = ("moment_mode", "_norm_owners")

    moment_mode = 1
    multi_tensor_novograd = staticmethod(amp_c_updates.multi_tensor_novograd)

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        refuse_amsgrad("FusedNovoGrad", amsgrad)
        self.moment_mode, self.set_grad_none = int(not reg_inside_moment), set_grad_none
        adam = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, dict(adam, grad_averaging=grad_averaging, norm_type=norm_type, init_zero=init_zero))

    @property
    def _owners(self) -> dict[int, tuple[Any, list[Owners]]]:
        """For each group's index: its list of vectors, and their owners."""
        return vars(self).setdefault("_norm_owners", {})

    def _state_dtype(self, weight: Tensor) -> torch.dtype:
        return weight.dtype

    def _cohort_tags(self, index: int, members: Members, fresh: Mapping[Tensor, State]) -> Sequence[Hashable]:
        """Each parameter's slot, and the positions of the parameters whose norms that slot's vector holds so far."""
        group = self.param_groups[index]
        if group["norm_type"] not in (0, 2):
            raise RuntimeError(
                f"FusedNovoGrad only support l2/inf norm now. param_groups[{index}]['norm_type'] is "
                f"{group['norm_type']!r}; pass 2, or 0 for the largest magnitude."
            )
        vectors, owners = self._owners.get(index, (None, []))
        if vectors is None or vectors is not group.get("exp_avg_sq"):
            owners = _infer_owners(index, group, self.state, RuntimeError)
        if any(_slot_of(param) != number for number in range(2) for _, param in owners[number]):
            owners = _refile(group["exp_avg_sq"], owners)
            self._owners[index] = (group["exp_avg_sq"], owners)
        tags = [_Slot(number, _locate(number, owners[number], group, self.state), owners) for number in range(2)]
        return [tags[_slot_of(param)] for param in members.params]

    def _update_cohort(self, cohort: Cohort, control: GradControl) -> None:
        group, slot, positions = cohort.group, cohort.tag, list(cohort.members.positions)
        device, maximum = group["params"][0].device, group["norm_type"] == 0
        totals = novograd.measure(cohort.plan, device, maximum)
        vectors = group.setdefault("exp_avg_sq", [torch.zeros(0, dtype=torch.float32, device=device) for _ in range(2)])
        rule = self._moment_rule(group, bool(self.moment_mode), group["grad_averaging"])
        source = {position: row for row, position in enumerate([*positions, *slot.positions]) if position is not None}
        slot.owners[slot.number] = [(position, group["params"][position]) for position in sorted(source)]
        self._owners[cohort.group_index] = (vectors, slot.owners)
        if positions == slot.positions:
            novograd.update(cohort.plan, rule, vectors[slot.number], totals, maximum)
            return
        # Some parameters are new or have no gradient: line the known norms up with first norms, and select.
        first = torch.zeros_like(totals) if group["init_zero"] else totals if maximum else totals.sqrt()
        known = vectors[slot.number]
        pool = torch.cat([part.to(device, compute_dtype([first.dtype, known.dtype])) for part in (first, known)])
        used = index_tensor([source[position] for position in positions], device)
        norms = pool[used]
        novograd.update(cohort.plan, rule, norms, totals, maximum)
        vectors[slot.number] = pool.index_copy_(0, used, norms)[
            index_tensor([source[p] for p in sorted(source)], device)
        ]

    def _adapt_loaded(self, groups: list[Group], states: dict[Any, State]) -> None:
        for index, group in enumerate(groups):
            _infer_owners(index, group, states, ValueError)
            if "exp_avg_sq" in group and group["params"]:
                group["exp_avg_sq"] = [vector.to(group["params"][0].device) for vector in group["exp_avg_sq"]]


class _Slot:
    """One of a group's two vectors. `positions` says whose norm each entry is; None if nobody's any more."""

    def __init__(self, number: int, positions: list[int | None], owners: list[Owners]) -> None:
        self.number, self.positions, self.owners = number, positions, owners


def _slot_of(param: Tensor) -> int:
    return 0 if param.element_size() == 2 else 1


def _has_state(param: Tensor, states: Mapping[Tensor, State]) -> bool:
    return states.get(param, {}).get("exp_avg") is not None


def _locate(number: int, owners: Owners, group: Group, states: Mapping[Tensor, State]) -> list[int | None]:
    """Where the owners are now. One that was replaced, as by a master, leaves its norm to its successor."""
    now = {id(param): position for position, param in enumerate(group["params"])}
    known = {id(param) for _, param in owners}
    found: list[int | None] = []
    for position, owner in owners:
        position = now.get(id(owner), position)
        heir = group["params"][position] if position < len(group["params"]) else None
        inherits = heir is not None and (heir is owner or id(heir) not in known)
        found.append(position if inherits and _slot_of(heir) == number and _has_state(heir, states) else None)  # type: ignore[arg-type]
    return found


def _refile(vectors: list[Tensor], owners: list[Owners]) -> list[Owners]:
    """Move the norms of parameters whose dtype has changed to the other vector."""
    pool, everyone = torch.cat(vectors), owners[0] + owners[1]
    rows = sorted(range(len(everyone)), key=lambda row: everyone[row][0])
    chosen = [[row for row in rows if _slot_of(everyone[row][1]) == number] for number in range(2)]
    vectors[:] = [pool[each] for each in chosen]
    return [[everyone[row] for row in each] for each in chosen]


def _infer_owners(index: int, group: Group, states: Mapping[Tensor, State], error: type[Exception]) -> list[Owners]:
    """For vectors that come from a checkpoint: their entries are for the parameters with state, in order."""
    owners: list[Owners] = [[], []]
    if "exp_avg_sq" not in group:
        return owners
    for position, param in enumerate(group["params"]):
        if _has_state(param, states):
            owners[_slot_of(param)].append((position, param))
    sizes = [len(vector) for vector in group["exp_avg_sq"]]
    everyone = sorted(owners[0] + owners[1], key=lambda owner: owner[0])
    if sorted(sizes) == [0, len(everyone)]:  # all in one vector, whatever their dtypes are by now
        return [everyone if size else [] for size in sizes]
    if sizes != [len(slot) for slot in owners]:
        raise error(
            f"param_groups[{index}]['exp_avg_sq'] has {sizes} norms for 16-bit and wider parameters, "
            f"but {[len(slot) for slot in owners]} such parameters have state."
        )
    return owners
