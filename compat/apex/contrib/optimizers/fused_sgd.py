"""The FusedSGD that goes with the contrib FP16_Optimizer."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor
from torch.optim.optimizer import required  # type: ignore[attr-defined]

from apex.contrib.optimizers._listed import ListedOptimizer
from apogee._multi_tensor import formulas
from apogee._multi_tensor.update import Control, Update
from apogee._runtime.tensors import Scalar
from apogee.optim._groups import Closure, Group, Params, State, check_sgd, run_closure

_BUFFER = "momentum_buffer"
_SGD = Update(formulas.sgd, takes_step=True, takes_context=True)


class FusedSGD(ListedOptimizer):
    """The formula of `apex.optimizers.FusedSGD`, on masters whose gradients and outputs `step` is given."""

    _STATE_KEYS = (_BUFFER,)
    _SETTINGS = ("wd_after_momentum", "materialize_master_grads")

    wd_after_momentum = False

    def __init__(
        self,
        params: Params,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
    ) -> None:
        check_sgd(lr, momentum, dampening, weight_decay, nesterov)
        self.wd_after_momentum, self.materialize_master_grads = wd_after_momentum, materialize_master_grads
        defaults = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        super().__init__(params, defaults)

    def step(  # type: ignore[override]
        self,
        closure: Closure = None,
        grads: Any = None,
        output_params: Any = None,
        scale: Scalar = 1.0,
        grad_norms: Any = None,
    ) -> Any:
        """As the contrib FusedAdam's, but `grads` and `output_params` are required, and nothing is clipped."""
        if hasattr(self, "_amp_stash"):
            raise RuntimeError("The contrib FusedSGD does not work under amp. Use apex.optimizers.FusedSGD.")
        if grads is None or output_params is None:
            raise RuntimeError(
                "The contrib FusedSGD needs grads and output_params. "
                "Wrap it in apex.contrib.optimizers.FP16_Optimizer, or use apex.optimizers.FusedSGD."
            )
        loss = run_closure(closure)
        self._update(grads, output_params, scale, None)
        return loss

    def get_momentums(self, params: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
        """The parameters' buffers, created if need be, and whether the last one is new."""
        is_new = not params or self.state[params[-1]].get(_BUFFER) is None
        self.state.update({param: self._state_of(param) for param in params})
        return [self.state[param][_BUFFER] for param in params], is_new

    def _rule(
        self, group: Group, grads: Sequence[Tensor], scale: Scalar, norm: Scalar | None
    ) -> tuple[Update, dict[str, Any], Control]:
        numbers = {key: group[key] for key in ("lr", "momentum", "dampening", "weight_decay")}
        switches = dict(has_momentum=bool(group["momentum"] != 0), nesterov=bool(group.get("nesterov")))
        settings = dict(numbers, **switches, decay_after_momentum=bool(self.wd_after_momentum), rounds_step=False)
        return _SGD, settings, Control(1 / scale)

    def _steps_taken(self, param: Tensor, state: State) -> float:
        """The formula only asks whether this is the first."""
        return int(self.state.get(param) is state)
