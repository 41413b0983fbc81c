"""DistributedFusedAdam's interface."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterable, Iterator, NoReturn, Sequence

import torch
from torch import Tensor

from apogee._multi_tensor import jobs
from apogee._multi_tensor.update import Control
from apogee._runtime import callers
from apogee._runtime.streams import is_capturing
from apogee._runtime.tensors import Scalar
from apogee._runtime.versions import eager_only
from apogee.distributed._groups import ranks_agree
from apogee.distributed._zero import buffers, checkpoint, layout, options, scaler, update, wire
from apogee.distributed._zero.gradients import Gradients, refuse_first_capture
from apogee.distributed._zero.layout import Layout, Slot
from apogee.distributed._zero.reduction import Route
from apogee.distributed._zero.team import Team
from apogee.optim._groups import Closure, Group, Params, check_hyperparameters, refuse_amsgrad, run_closure
from apogee.optim._loading import replace_groups, run_hooks
from apogee.optim._rates import DeviceRates
from apogee.optim._scaling import LossScaling

_DEEPEST_WRAPPING = 8  # frames
_SHOWN = (
    "adam_w_mode dtype grad_sync_dtype param_sync_dtype device process_group_size distributed_size redundant_size "
    "average_grad_sync overlap_grad_sync overlap_param_sync bucket_cap_mb pipeline_size contiguous_param_buffer "
    "contiguous_grad_buffer store_params store_param_remainders with_scaled_states nccl_ub capturable"
)


def _taken(group: Group) -> dict[str, Any]:
    return {key: group[key] for key in ("betas", "eps", "weight_decay")}


def _listed(params: Tensor | Iterable[Tensor]) -> Iterable[Tensor]:
    return [params] if isinstance(params, Tensor) else params


class DistributedFusedAdam(torch.optim.Optimizer):
    """FusedAdam for data parallelism, with the state and the reduced gradients divided among the ranks (ZeRO-2).

    It takes the place of DistributedDataParallel, so leave the model unwrapped. The constructor gives every rank the
    weights of rank 0. Backward leaves a placeholder in each `.grad`, and gradients add up until they are cleared.
    One step count serves all parameters, and a trainable parameter without a gradient is stepped with zeros.
    The formula and the first arguments are `FusedAdam`'s. docs/distributed_adam.md describes the others, which choose
    the dtypes, the groups of ranks and the buckets, and says what differs from Apex.

    Example:
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> weight = torch.ones(256, requires_grad=True)
        >>> optimizer = DistributedFusedAdam([weight], lr=0.1, bucket_cap_mb=0.001)
        >>> weight.sum().backward()
        >>> optimizer.clip_grad_norm(1.0).item()
        16.0
        >>> optimizer.step()
        >>> weight.detach()[:2]
        tensor([0.9000, 0.9000])
        >>> dist.destroy_process_group()
    """

    ParameterFragment = layout.ParameterFragment
    StateBucket = layout.StateBucket
    _step_supports_amp_scaling = True
    _custom_amp_unscale_grads = True
    state: Any

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        dtype: torch.dtype = torch.float32,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = "cuda",
        process_group: Any = None,
        distributed_process_group: Any = None,
        redundant_process_group: Any = None,
        average_grad_sync: bool = True,
        overlap_grad_sync: bool = True,
        overlap_param_sync: bool = False,
        bucket_cap_mb: float = 100.0,
        pipeline_size: int = 2,
        contiguous_param_buffer: bool = False,
        contiguous_grad_buffer: bool = False,
        store_params: bool = True,
        store_param_remainders: bool = False,
        with_scaled_states: bool = False,
        nccl_ub: bool = False,
        capturable: bool = False,
    ) -> None:
        refuse_amsgrad("DistributedFusedAdam", amsgrad)
        dtypes = options.Dtypes(dtype, grad_sync_dtype or dtype, param_sync_dtype or dtype)
        storage = options.Storage(dtypes, store_params, store_param_remainders, with_scaled_states)
        storage.check(capturable)
        options.check_pipeline(bucket_cap_mb, pipeline_size, nccl_ub, contiguous_grad_buffer)
        groups = options.check_groups(process_group, distributed_process_group, redundant_process_group)
        self._constructed = False
        super().__init__(
            params, dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        )

        self.process_group, self.distributed_process_group = groups
        self.redundant_process_group = redundant_process_group
        self.device = options.choose_device(device, list(self.parameters()), self.process_group)
        self.dtype, self.grad_sync_dtype, self.param_sync_dtype = dtypes
        self.adam_w_mode, self.amsgrad, self.capturable = adam_w_mode, amsgrad, capturable
        self.average_grad_sync, self.overlap_param_sync, self.nccl_ub = average_grad_sync, overlap_param_sync, nccl_ub
        self.bucket_cap_mb = bucket_cap_mb
        self.contiguous_param_buffer, self.contiguous_grad_buffer = contiguous_param_buffer, contiguous_grad_buffer
        self.store_params, self.store_param_remainders, self.with_scaled_states = storage[1:]

        self._everyone, sharers = (Team(group, self.device) for group in groups)
        self.process_group_size, self.process_group_root = self._everyone.size, self._everyone.root
        self.distributed_rank, self.distributed_size = sharers.rank, sharers.size
        self.redundant_size = self.process_group_size // sharers.size
        replicas = Team(redundant_process_group, self.device) if self.redundant_size > 1 else None
        self._layout = Layout(sharers, storage, bucket_cap_mb)
        self.alignment = layout.alignment(self.grad_sync_dtype)
        self.default_shard_size = self._layout.shard_size(self.grad_sync_dtype)
        route = Route(sharers, replicas, average_grad_sync)
        self._gradients = Gradients(self._layout, route, self.process_group, contiguous_grad_buffer, capturable)
        self._kept_gradients = self._gradients
        self.overlap_grad_sync = overlap_grad_sync
        self.pipeline_size = self._gradients.in_flight = pipeline_size
        self.param_groups = scaler.Groups(self.param_groups, self)
        self._rates, self._has_stepped = DeviceRates(), False
        self.state["buckets"] = self._layout.buckets
        self.state["step"] = torch.zeros(1, dtype=torch.int32, device=self.device) if capturable else 0
        self._check_groups(range(len(self.param_groups)))
        self._adopt_groups(range(len(self.param_groups)))
        self._gradients.expect_quiet()
        self._constructed = True

    # Parameters

    def add_param_group(self, param_group: Group) -> None:
        """A collective: the new parameters get the values of rank 0."""
        super().add_param_group(param_group)
        if self._constructed:
            added = [len(self.param_groups) - 1]
            try:
                self._check_groups(added)
            except Exception:
                self.param_groups.pop()
                raise
            self._adopt_groups(added)

    def _check_groups(self, indices: Sequence[int]) -> None:
        for index in indices:
            check_hyperparameters(f"param_groups[{index}]", self.param_groups[index])
            options.check_parameters(index, self.param_groups[index]["params"], self.device)
        forms = [[(tuple(p.shape), p.dtype) for p in self.param_groups[index]["params"]] for index in indices]
        if not ranks_agree((forms, self._layout.storage, self.default_shard_size), self.device, self.process_group):
            raise RuntimeError("The ranks differ in their parameters' shapes or dtypes, or in the optimizer's options.")

    def _adopt_groups(self, indices: Sequence[int]) -> None:
        for index in indices:
            for position, param in enumerate(self.param_groups[index]["params"]):
                if param.numel():
                    self._everyone.broadcast(param.detach())
                slot = Slot(param, index, position)
                self._layout.add(slot)
                self.state[param]["fragments"] = slot.fragments
        self._gradients.listen()
        for index in indices:
            self._rate(self.param_groups[index])

    def _rate(self, group: Group) -> Scalar:
        return self._rates.place(group) if self.capturable else group["lr"]

    def parameters(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def parameter(self, *args: Any) -> Tensor:
        """The parameter at (group_id, param_id), or the one that a ParameterFragment belongs to."""
        if len(args) == 1 and isinstance(args[0], layout.ParameterFragment):
            args = (args[0].param_group_id, args[0].param_id)
        if len(args) != 2 or not all(isinstance(arg, int) for arg in args):
            raise TypeError(f"parameter() takes (group_id, param_id) or a ParameterFragment, not {args!r}.")
        return self.param_groups[args[0]]["params"][args[1]]

    def _own(self, params: Tensor | Iterable[Tensor]) -> list[Tensor]:
        params = list(_listed(params))
        if not all(id(param) in self._layout.slots for param in params):
            raise RuntimeError("A tensor was given that is not a parameter of this optimizer.")
        return params

    def init_params(
        self,
        params: Tensor | Iterable[Tensor] | None = None,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """Give `params`, or all, their room in the buckets now, in this order, and take their masters."""
        dtypes = self._layout.storage.dtypes.overridden(dtype, grad_sync_dtype, param_sync_dtype)
        self._gradients.place(self._layout.waiting(self.parameters() if params is None else _listed(params)), dtypes)

    def init_params_bucket(
        self,
        params: Tensor | Iterable[Tensor],
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """As `init_params`, in one new bucket that holds just these."""
        dtypes = self._layout.storage.dtypes.overridden(dtype, grad_sync_dtype, param_sync_dtype)
        self._gradients.place(self._layout.waiting(_listed(params)), dtypes, apart=True)

    def init_param_buffer(self) -> None:
        """Make the parameters views of flat buffers, which the new weights are then gathered straight into."""
        self._gradients.place_rest()
        buffers.move_params_into_buffers(self._layout)
        self.contiguous_param_buffer = True

    def param_sync(self) -> None:
        """Nothing is ever left to do: `step` finishes distributing the parameters."""

    # Gradients

    @property
    def overlap_grad_sync(self) -> bool:
        return self._gradients.overlap

    @overlap_grad_sync.setter
    def overlap_grad_sync(self, overlap: bool) -> None:
        self._gradients.overlap = overlap

    @property
    def greedy_grad_copy(self) -> bool:
        return self._gradients.greedy

    @greedy_grad_copy.setter
    def greedy_grad_copy(self, greedy: bool) -> None:
        self._gradients.greedy = greedy

    @property
    def _grad_scale(self) -> Tensor:
        return self._gradients.scale

    @_grad_scale.setter
    def _grad_scale(self, scale: Tensor) -> None:
        self._gradients.scale = scale

    def grad_buffer_view(self, param: Tensor) -> Tensor:
        """The parameter's place in the gradient buffer. What you add there counts as this rank's gradient."""
        if not self.contiguous_grad_buffer:
            raise AssertionError("grad_buffer_view needs contiguous_grad_buffer=True.")
        self._own(param)
        self._gradients.place_rest()
        return buffers.grad_view(self._layout, self._layout.slots[id(param)])

    @eager_only
    def zero_grad(self, set_to_none: bool = False) -> None:
        """Drop all gradients, and undo any clipping and unscaling."""
        with torch.no_grad():
            self._gradients.clear(set_to_none)

    @contextlib.contextmanager
    def no_sync(self, greedy_grad_copy: bool = False) -> Iterator[None]:
        """Backward passes in here send nothing. Gradients stay in `.grad`, unless `greedy_grad_copy`."""
        before = self.overlap_grad_sync, self.greedy_grad_copy
        self.overlap_grad_sync, self.greedy_grad_copy = False, greedy_grad_copy
        self._gradients.expect_local()  # also on a rank that gets no gradient
        try:
            yield
        finally:
            self.overlap_grad_sync, self.greedy_grad_copy = before

    @eager_only
    def grad_sync(self) -> None:
        """A collective: reduce every gradient that is not reduced yet."""
        with torch.no_grad():
            self._gradients.sync()

    @eager_only
    def grad_norm(
        self, parameters: Tensor | Iterable[Tensor] | None = None, norm_type: float = 2.0, force: bool = False
    ) -> Tensor:
        """A collective: the 2-norm of the reduced gradients, as unscaled and clipped so far."""
        if norm_type != 2:
            raise AssertionError(f"norm_type is {norm_type}, but DistributedFusedAdam measures only the 2-norm.")
        if parameters is not None:
            return self._gradients.norm_of(self._own(parameters), 2)
        with torch.no_grad():
            return self._gradients.norm_of_all(force)

    def clip_grad_norm(
        self, max_norm: Scalar, parameters: Tensor | Iterable[Tensor] | None = None, norm_type: float = 2.0
    ) -> Tensor:
        """A collective: have `step` scale all gradients by what clips those of `parameters`. Returns their norm."""
        if not max_norm > 0:
            raise AssertionError(f"max_norm is {max_norm}; it must be positive.")
        norm = self.grad_norm(parameters=parameters, norm_type=norm_type)
        self._gradients.multiply(jobs.clipping_factor(norm, max_norm))
        return norm

    def unscale_grads(
        self, *args: Any, inv_scale: Scalar | None = None, grad_scaler: Any = None
    ) -> dict[torch.device, Tensor]:
        """A collective: have `step` multiply the gradients by `inv_scale`, or divide them by the scaler's scale.

        Returns {device: 1 if their norm is inf or NaN, else 0}, and tells the scaler.
        """
        inv_scale = args[0] if inv_scale is None and args else inv_scale
        record = scaler.record(grad_scaler, self)
        if inv_scale is not None and record is not None:
            raise ValueError("unscale_grads takes inv_scale or an enabled grad_scaler, not both.")
        if record is not None:
            scaler.require_fresh(record)
            inv_scale = scaler.inverse_scale(grad_scaler)
        if inv_scale is None:
            raise ValueError("unscale_grads needs inv_scale or an enabled grad_scaler.")
        self.grad_sync()
        self._gradients.multiply(inv_scale)
        found_inf = {self.device: self._overflow()}
        if record is not None:
            scaler.report(record, found_inf)
        return found_inf

    def _overflow(self) -> Tensor:
        return self.grad_norm().isfinite().logical_not().float()

    # The step

    def step(self, closure: Closure = None, *, grad_scaler: Any = None) -> Any:  # type: ignore[override]
        """A collective: update the weights on all ranks, unless the scaler's gradients overflowed."""
        loss = run_closure(closure)
        self._step(grad_scaler)
        return loss

    @eager_only
    def _step(self, grad_scaler: Any) -> None:
        self._check_step()
        if self.contiguous_param_buffer:
            self.init_param_buffer()
        with torch.no_grad():
            overflow = self._follow_scaler(grad_scaler)
            self.grad_sync()
            self._has_stepped = self._gradients.were_used = True
            if not self.capturable:  # the count is on the host, so the host must know
                if overflow is not None and overflow.item():
                    return
                overflow = None
            distribution = wire.Distribution(self._layout, self.pipeline_size)
            self.state["step"] += 1 if overflow is None else overflow.logical_not()
            fill = functools.partial(update.update_shard, rules=self._rules(overflow), capturable=self.capturable)
            distribution.run(fill, overflow)

    def _check_step(self) -> None:
        self._layout.check_unchanged(self.param_groups)
        for index, group in enumerate(self.param_groups):
            check_hyperparameters(f"param_groups[{index}]", group)
        if not self.capturable and is_capturing(self.device):
            raise RuntimeError("A CUDA graph would freeze the step count. Build the optimizer with capturable=True.")
        if not self._has_stepped:
            refuse_first_capture(self.device)

    def _rules(self, skip: Tensor | None = None) -> list[update.Rule]:
        shared = dict(step=self.state["step"], decoupled=bool(self.adam_w_mode))
        return [
            update.Rule(
                dict(shared, lr=self._rate(group), bias_correction=bool(group["bias_correction"]), **_taken(group)),
                Control(self._grad_scale, skip, maximize=bool(group.get("maximize"))),
            )
            for group in self.param_groups
        ]

    def _follow_scaler(self, grad_scaler: Any) -> Tensor | None:
        """Unscale, unless that is done. Returns the overflow flag if there is a scaler."""
        scaling, record = LossScaling(self, grad_scaler), scaler.record(grad_scaler, self)
        if scaling.needs_check and record is not None:
            if record["stage"].name != "UNSCALED":
                self.unscale_grads(grad_scaler=grad_scaler)
        elif scaling.found_inf is None:
            return None
        elif scaling.scale is not None:
            self.unscale_grads(inv_scale=1 / scaling.scale)
        overflow = self._overflow()
        if scaling.found_inf is not None:
            told = torch.as_tensor(scaling.found_inf, device=self.device).ne(0).float().reshape(1)
            told = told if record is not None else self._everyone.gather(told)  # it may be this rank's alone
            overflow = torch.maximum(overflow, told.max())
        scaling.report(overflow)
        return overflow

    # Checkpoints

    def state_dict(  # type: ignore[override]
        self, *, state_dict_format: int | None = None, gather_on_root: bool | None = None
    ) -> dict[str, Any]:
        """A collective: the whole state on the CPU of every rank, in Apex's format 2."""
        checkpoint.check_format(
            checkpoint.FORMAT if state_dict_format is None else state_dict_format, NotImplementedError
        )
        for hook in getattr(self, "_optimizer_state_dict_pre_hooks", {}).values():
            hook(self)
        self._layout.check_unchanged(self.param_groups)
        self._gradients.place_rest()
        saved = checkpoint.save(self._layout, self.param_groups, self.state["step"])
        if callers.is_torchs_checkpointing(_DEEPEST_WRAPPING):
            saved = checkpoint.in_torchs_layout(saved)
        return run_hooks(self, "state_dict_post", saved)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint from any number of ranks. It leaves the model alone, and a misfit changes nothing."""
        if state_dict is None:  # what format 1 gives all ranks but the first
            checkpoint.check_format(1, ValueError)
        self._layout.check_unchanged(self.param_groups)
        saved = run_hooks(self, "load_state_dict_pre", dict(state_dict))
        checked = checkpoint.check(saved, self._layout, self.param_groups, self.defaults)
        self._gradients.place_rest()
        checkpoint.restore(self._layout, checked)
        self.state["step"] = self.state["step"].fill_(checked.step) if self.capturable else checked.step
        replace_groups(self, checked.groups)
        for group in self.param_groups:
            self._rate(group)
        for hook in getattr(self, "_optimizer_load_state_dict_post_hooks", {}).values():
            hook(self)

    def __getstate__(self) -> NoReturn:
        raise TypeError("DistributedFusedAdam holds process groups and one rank's shards. Save its state_dict().")

    def __repr__(self) -> str:
        settings = "".join(f"    {name}: {getattr(self, name)}\n" for name in _SHOWN.split())
        return f"{super().__repr__()[:-1]}Options\n{settings})"
