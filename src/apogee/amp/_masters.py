"""Masters that take their weights' places in an optimizer's groups, as under O2 and FP16_Optimizer."""

from __future__ import annotations

import operator
import weakref
from typing import Any, Callable, Mapping, Sequence

from torch import Tensor

from apogee._multi_tensor import masters
from apogee._multi_tensor.tracing import Job
from apogee._runtime.streams import is_capturing, read_later
from apogee._runtime.versions import mark_written

_VERSION = operator.attrgetter("_version")
_everyone: weakref.WeakSet[Masters] = weakref.WeakSet()


def find(weight: Tensor) -> tuple[Tensor, Tensor] | None:
    """The weight's master and fingerprints, whichever optimizer has them, on the weight's device."""
    for each in list(_everyone):
        master = each.master_of.get(id(weight))
        if master is not None:
            if master.device != weight.device:
                each.follow()
            return master, each.fingerprints(master)
    return None


def up_to_date(weights: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """(weight, master) for those that have masters, after each has got what was written to the other."""
    rows = [(found[0], weight, found[1]) for weight, found in zip(weights, map(find, weights)) if found is not None]
    if rows:
        masters.run(masters.reconcile, *zip(*rows))
    return [(weight, master) for master, weight, _ in rows]


class Masters:
    """One optimizer's. Optimizers that share a weight share its master's memory."""

    def __init__(self) -> None:
        self._prints: dict[int, Tensor] = {}
        self.were_fetched = False  # since the last scaled backward
        self._arrange([])
        _everyone.add(self)

    def _arrange(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        self.weights, self.masters = [weight for weight, _ in pairs], [master for _, master in pairs]
        self.master_of = dict(zip(map(id, self.weights), self.masters))
        self.weight_of = dict(zip(map(id, self.masters), self.weights))
        self._prints = {key: self._prints[key] for key in self.weight_of}
        self._addresses: list[int] = []
        self.stamp()

    def add(self, weights: Sequence[Tensor], precise: Mapping[int, Tensor] | None = None) -> None:
        """Make masters for the weights that have none. `precise` has, by id, the values that some were cast from."""
        rows, fresh = [], []
        for key, weight in {id(weight): weight for weight in weights if id(weight) not in self.master_of}.items():
            shared = find(weight)
            master, prints = shared or (
                masters.new_master(weight, (precise or {}).get(key)),
                masters.fingerprints_for(weight),
            )
            rows.append((master.detach().requires_grad_(), weight, prints))
            fresh += [] if shared else rows[-1:]
        if fresh:
            masters.run(masters.prefer_masters, *zip(*fresh))
        self._prints.update({id(master): prints for master, _, prints in rows})
        self._arrange([*zip(self.weights, self.masters), *((weight, master) for master, weight, _ in rows)])

    def keep_only(self, params: Sequence[Tensor]) -> None:
        """Those among `params`, in that order."""
        self._arrange([(self.weight_of[id(param)], param) for param in params if id(param) in self.weight_of])

    def fingerprints(self, master: Tensor) -> Tensor:
        return self._prints[id(master)]

    def follow(self) -> None:
        """Lie as the weights do: on their devices, and in shared memory where they are."""
        addresses = list(map(Tensor.data_ptr, self.weights))
        if addresses == self._addresses:
            return
        for weight, master in zip(self.weights, self.masters):
            for tensor in (master, self.fingerprints(master)) if master.device != weight.device else ():
                tensor.data = tensor.data.to(weight.device)  # in place, since the update holds these very tensors
        masters.mirror_sharing(self.masters, self.weights, list(self._prints.values()))
        self._addresses = addresses

    def _run(self, job: Job) -> Any:
        self.follow()
        return masters.run(job, self.masters, self.weights, list(self._prints.values()))

    def reconcile(self) -> None:
        self._run(masters.reconcile)
        self.stamp()

    def prefer_masters(self) -> None:
        """The weights get their masters' values with the next step, and may differ until then."""
        self._run(masters.prefer_masters)
        self.stamp()
        self._await_a_step = True

    def overwrite_weights(self) -> None:
        self._run(masters.publish)
        mark_written(self.weights)
        self.stamp()

    def drop_extra_bits(self) -> None:
        self.reconcile()
        for weight, master in zip(self.weights, self.masters):
            master.data.copy_(weight.data)

    # Autograd's version counters show most writes at no cost, though not those through `.data`.

    def stamp(self) -> None:
        self._versions = [list(map(_VERSION, each)) for each in (self.masters, self.weights)]
        self._await_a_step = False

    def were_weights_written(self) -> bool:
        return list(map(_VERSION, self.weights)) != self._versions[1]

    # Not every use of a weight fetches what was written to its master.

    def fetch(self) -> None:
        """Before a forward whose loss is to be scaled."""
        self.reconcile()
        self.were_fetched = True

    def check_weights_were_current(self) -> Callable[[], None]:
        """Raise if stale weights have been used: now, or in the returned call where that spares a wait."""
        were_written = list(map(_VERSION, self.masters)) != self._versions[0]
        are_trusted, self.were_fetched = self.were_fetched or self._await_a_step, False
        if not self.masters or (are_trusted and not were_written) or is_capturing(self.masters[0].device):
            return lambda: None
        read_changes = read_later(self._run(masters.reconcile_late))
        self.stamp()

        def require() -> None:
            if any(read_changes().tolist()[0]):
                raise RuntimeError(
                    "A master weight was written, and the model was used before it had the new value. Call "
                    "optimizer._master_params_to_model_params() after the write."
                )

        if were_written:
            require()
        return require
