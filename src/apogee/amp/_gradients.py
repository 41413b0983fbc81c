"""One optimizer's gradients on their way through a backward: earlier ones aside, then new ones unscaled and added."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Container, Iterable, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import jobs
from apogee._multi_tensor.plan import Plan
from apogee._multi_tensor.tracing import Input, Rows
from apogee._multi_tensor.values import Value, where
from apogee._runtime.tensors import HALVES, is_expanded
from apogee._runtime.unreduced import KeptGradients
from apogee._runtime.versions import is_zero_tensor
from apogee.amp import _wide
from apogee.amp._masters import Masters
from apogee.amp._scaler import Check
from apogee.amp._wide import GRAD
from apogee.optim._groups import has_none

_IS_SPARSE, _HAS_GRAPH = operator.attrgetter("is_sparse"), operator.attrgetter("requires_grad")


def clear(params: Iterable[Tensor], set_to_none: bool) -> None:
    alike = defaultdict(list)  # a list of mixed dtypes would cost a launch for each tensor
    for param in params:
        grad = param.grad
        if grad is None:
            continue
        if set_to_none:
            param.grad = None
        elif grad.is_sparse or grad.requires_grad or is_zero_tensor(grad):
            param.grad = torch.zeros_like(grad, dtype=param.dtype)
        elif grad.numel():  # an empty tensor spoils the call on older torches
            alike[grad.device, grad.dtype].append(grad)
    for grads in alike.values():
        torch._foreach_zero_(grads)


def largest(grads: Iterable[Tensor | None]) -> float:
    """The largest magnitude, or NaN. Waits for the GPU."""
    present = [grad.detach() for grad in grads if grad is not None]
    real = [grad.abs() if grad.is_complex() or (not grad.is_sparse and is_expanded(grad)) else grad for grad in present]
    plan = Plan([real], sparse=[0])
    return float(jobs.row_totals(plan, plan.home, largest=True).max()) if real else 0.0


def multiply(grads: Iterable[Tensor | None], factor: float) -> None:
    if factor != 1:
        Check(wanted=False).run(jobs.scale, [[grad for grad in grads if grad is not None]], factor)


def _add(rows: Rows, new_factor: Value, old_factor: Value, flag: Input | None = None) -> None:
    """An overflow in the earlier term has been counted. A 16-bit sum can overflow though neither term did."""
    news, olds, sums = rows
    new, old = news.load(), olds.load()
    total = new_factor * new + old_factor * old
    if flag is not None:
        flag.set_unless_finite(where(old.isfinite(), total.rounded(sums.dtype), new) if sums.dtype in HALVES else new)
    sums.store(total)


class Gradients:
    """Those in `.grad`. `taken` has the ids of the parameters that another optimizer of the same block sees to."""

    def __init__(self, masters: Masters) -> None:
        self._masters, self.link = masters, _wide.Link(masters)
        self.plain: list[Tensor] = []  # the parameters whose gradients keep their dtype
        self.params: list[Tensor] = []  # those, and then the weights that share wide gradients with their masters
        self.aside: dict[int, Tensor] = {}  # earlier gradients during a backward, by the id of their parameter
        self._carried: set[int] = set()  # of those, the ones that the backward adds to itself
        self.check_sees_all = True  # false if the last `unscale` has left earlier gradients unchecked

    def arrange(self, plain: list[Tensor], is_linked: bool) -> None:
        self.plain, self.params = plain, plain + (self._masters.weights if is_linked else [])

    @property
    def is_linked(self) -> bool:
        return len(self.params) > len(self.plain)

    def update_link(self, keep: _wide.Keep | None) -> None:
        if self.is_linked:
            self.link.update(keep)

    def _own(self, taken: Container[int]) -> list[Tensor]:
        return [param for param in self.params if id(param) not in taken] if taken else self.params

    def open(self, factor: float, carried: Container[int] | None, taken: Container[int]) -> None:
        """Leave `.grad` empty, or for the `carried` (None: all) the earlier gradient times `factor`."""
        rows = [(param, grad) for param in self._own(taken) for grad in [param.grad] if grad is not None]
        moving = [row for row in rows if carried is None or id(row[0]) in carried]
        copies = _wide.scaled_copies([grad for _, grad in moving], [param for param, _ in moving], factor)
        # A view may be part of DistributedDataParallel's bucket, which the backward overwrites.
        self.aside = {id(param): grad.clone() if grad._is_view() else grad for param, grad in rows}
        self._carried = {id(param) for param, _ in moving}
        for param, _ in rows:
            param.grad = None
        for (param, _), copy in zip(moving, copies):
            param.grad = copy
        if self.is_linked:
            self.link.part()
            _wide.expect_own_dtype(self._masters.weights)

    def put_back(self, factor: float, taken: Container[int]) -> None:
        """Undo `open`, dropping whatever a failed backward left."""
        self._assign([self.aside.get(id(p)) if id(p) not in taken else p.grad for p in self.params])

    def keep_scaled(self) -> None:
        """For a block that has carried all."""
        self.aside, self._carried = {}, set()

    def multiply(self, factor: float, taken: Container[int]) -> None:
        multiply(map(GRAD, self._own(taken)), factor)

    def _assign(self, grads: Sequence[Tensor | None]) -> None:
        for param, grad in zip(self.plain, grads):
            param.grad = grad
        if self.is_linked:
            self.link.join(grads[len(self.plain) :])
        self.keep_scaled()

    def unscale(self, new_factor: float, old_factor: float, check: Check, taken: Container[int]) -> list[Tensor]:
        """Leave new * new_factor + earlier * old_factor in `.grad`. Returns the parameters that got new gradients."""
        news = list(map(GRAD, self.params))
        self.check_sees_all = len(self.aside) == len(self._carried)
        if self.aside or taken or has_none(news) or any(map(_IS_SPARSE, news)) or any(map(_HAS_GRAPH, news)):
            return self._accumulate(news, new_factor, old_factor, check, taken)
        narrow = news[len(self.plain) :]
        wide = list(map(torch.empty_like, self._masters.masters)) if narrow else []
        check.run(jobs.scale, [news[: len(self.plain)]], new_factor)
        if narrow:
            check.run(jobs.scale, [narrow, wide], new_factor)
            self.link.join(wide)
        return self.params

    def _accumulate(
        self, news: Sequence[Tensor | None], new_factor: float, old_factor: float, check: Check, taken: Container[int]
    ) -> list[Tensor]:
        holders = self.plain + (self._masters.masters if self.is_linked else [])
        results, reached, unchanged = [], [], []
        in_place: list[Tensor] = []
        copies: list[tuple[Tensor, Tensor]] = []
        sums: list[tuple[Tensor, Tensor, Tensor]] = []
        for param, holder, new in zip(self.params, holders, news):
            old = self.aside.get(id(param))
            is_reusable = old is not None and not (is_zero_tensor(old) or old.is_sparse or old.requires_grad)
            spare = old if is_reusable else None
            if old is not None and (id(param) in self._carried or is_zero_tensor(old)):
                old = None
            if new is None:
                results.append(old)
                unchanged.append(old)
                continue
            reached.append(param)
            if taken and id(param) in taken:
                result = new
            elif new.requires_grad:  # from create_graph: the graph has to see the division
                copies.append((new.detach(), torch.empty_like(new)))
                result = new.to(holder.dtype) * new_factor
                result = result if old is None else result + old * old_factor
            elif old is not None:
                result = new.to(holder.dtype) if old.is_sparse else old  # dense, unless both terms are sparse
                sums.append((new, old, result))
            elif holder is param:
                result = new
                in_place.append(new)
            else:
                if new.is_sparse:
                    result = torch.empty_like(new, dtype=holder.dtype)
                else:
                    result = torch.empty_like(holder) if spare is None else spare
                copies.append((new, result))
            results.append(result)
        check.run(jobs.scale, [in_place], new_factor)
        for job, rows, factors in ((jobs.scale, copies, [new_factor]), (_add, sums, [new_factor, old_factor])):
            if rows:
                check.run(job, list(zip(*rows)), *factors)
        multiply(unchanged, old_factor)
        self._assign(results)
        return reached

    def largest(self, params: Iterable[Tensor] | None = None) -> float:
        return largest(map(GRAD, self.params if params is None else params))

    def present(self) -> list[Tensor]:
        return [param for param in self.params if param.grad is not None]


class Kept(Gradients):
    """Those that the optimizer keeps in its own way. A backward adds to them, so nothing can be set aside."""

    def __init__(self, masters: Masters, kept: KeptGradients) -> None:
        super().__init__(masters)
        self._kept, self.check_sees_all = kept, False

    def open(self, factor: float, carried: Container[int] | None, taken: Container[int]) -> None:
        self._kept.multiply_for_backward(factor)

    def put_back(self, factor: float, taken: Container[int]) -> None:
        self._kept.multiply(1 / factor)

    def multiply(self, factor: float, taken: Container[int]) -> None:
        self._kept.multiply_for_backward(factor)

    def unscale(self, new_factor: float, old_factor: float, check: Check, taken: Container[int]) -> list[Tensor]:
        self._kept.multiply_after_backward(new_factor)
        return self.params

    def largest(self, params: Iterable[Tensor] | None = None) -> float:
        return self._kept.norm()

    def present(self) -> list[Tensor]:
        return self.params
