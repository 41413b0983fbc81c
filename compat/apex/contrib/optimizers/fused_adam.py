"""The FusedAdam of 2018 and 2019."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from torch import Tensor

from apex.contrib.optimizers import _old_adam
from apex.contrib.optimizers._listed import ListedOptimizer
from apogee._multi_tensor.update import Control, Update
from apogee._runtime.tensors import Scalar
from apogee.optim._groups import COUNT_KEY, Closure, Group, Params, State, refuse_amsgrad, run_closure


class FusedAdam(ListedOptimizer):
    """With c1 and c2 the bias corrections, and D = sqrt(v) + eps, or with `eps_inside_sqrt` sqrt(v + eps):

        p = p - lr * sqrt(c2) / c1 * (m / D + weight_decay * p)

    `max_grad_norm` clips each group by its own norm. `use_mt` has no effect: a group always takes one launch.
    """

    _STATE_KEYS = _old_adam.MOMENTS
    _SETTINGS = ("eps_mode", "_amp_scale_adjustment")

    eps_mode = 1
    _amp_scale_adjustment = 1.0

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
    ) -> None:
        refuse_amsgrad("FusedAdam", amsgrad)
        self.eps_mode, self._amp_scale_adjustment = 0 if eps_inside_sqrt else 1, amp_scale_adjustment
        defaults = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, dict(defaults, max_grad_norm=max_grad_norm))

    def step(  # type: ignore[override]
        self,
        closure: Closure = None,
        grads: Any = None,
        output_params: Any = None,
        scale: Scalar = 1.0,
        grad_norms: Sequence[Scalar | None] | None = None,
    ) -> Any:
        """Update the parameters that have gradients. Returns what `closure` returns.

        Args:
            grads: to use in place of `.grad`: a list for each group, or one flat list.
            output_params: tensors of any float dtype that receive the new weights, in the same form.
            scale: what the gradients are divided by.
            grad_norms: the norm of each group's scaled gradients, for clipping. The step measures any that it lacks.
        """
        loss = run_closure(closure)
        stash: Any = getattr(self, "_amp_stash", None)
        if hasattr(stash, "grads"):  # a client's own mixed precision; `amp` sets none of these
            grads, output_params, grad_norms = stash.grads, stash.output_params, stash.grad_norms
            scale = stash.scale * self._amp_scale_adjustment
        self._update(grads, output_params, scale, grad_norms)
        return loss

    def _rule(
        self, group: Group, grads: Sequence[Tensor], scale: Scalar, norm: Scalar | None
    ) -> tuple[Update, dict[str, Any], Control]:
        return _old_adam.UPDATE, _old_adam.settings(group, self.eps_mode), _old_adam.control(group, grads, scale, norm)

    def _steps_taken(self, param: Tensor, state: State) -> float:
        return int(state.get(COUNT_KEY, 0))

    def _enter(self, param: Tensor, state: State, steps_taken: float) -> None:
        state[COUNT_KEY] = steps_taken + 1
        super()._enter(param, state, steps_taken)

    def _adopt(self, saved: Mapping[str, Any], groups: list[Group], states: dict[Any, State]) -> None:
        _old_adam.require_counts(groups, states)
        super()._adopt(saved, groups, states)
