"""LAMB for data parallelism, with the state divided among the ranks."""

from __future__ import annotations

import functools
import math
from typing import Any, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from apex.contrib.optimizers import _lamb_shards
from apogee._multi_tensor import jobs, plan, update
from apogee._runtime import gradient_owners, tensors, versions
from apogee.distributed import _groups, _watch
from apogee.distributed._zero import layout, options, reduction, team
from apogee.optim import _groups as _settings
from apogee.optim import _scaling

_KEYS = ("fp32_p", "fp32_m", "fp32_v")
_SHARD_UNIT = 256  # elements


def _route(group_size: int, device: torch.device) -> reduction.Route:
    """Runs of `group_size` ranks divide the state, and each run has a copy."""
    size = dist.get_world_size()
    if group_size <= 0:
        group_size = min(torch.cuda.device_count(), size) if device.type == "cuda" else size
        group_size = math.gcd(group_size, size)
    if size % group_size:
        raise ValueError(f"dwu_group_size is {group_size}, which does not divide the {size} ranks.")
    if group_size == size:
        return reduction.Route(team.Team(dist.group.WORLD, device), None, average=True)
    sharers = team.Team(_groups.create_syncbn_process_group(group_size), device)
    replicas = [dist.new_group(list(range(first, size, group_size))) for first in range(group_size)]
    return reduction.Route(sharers, team.Team(replicas[sharers.rank], device), average=True)


class DistributedFusedLAMB(torch.optim.Optimizer):
    """It takes the place of DistributedDataParallel, so leave the model unwrapped.

    Each `.grad` stays this rank's own. `step` averages them, clips them to `max_grad_norm`, and updates the weights of
    all ranks. Apex's calls between the backward and `step` are optional. docs/distributed_lamb.md has the arguments.
    """

    def __init__(
        self,
        params: _settings.Params,
        lr: float = 1e-3,
        bias_correction: bool = True,
        grad_averaging: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        adam_w_mode: bool = True,
        use_nvlamb: bool = False,
        step_supports_amp_scaling: bool = True,
        overlap_reductions: bool = True,
        dwu_group_size: int = 0,
        dwu_num_blocks: int = 4,
        dwu_num_chunks: int = 4,
        dwu_num_rs_pg: int = 1,
        dwu_num_ar_pg: int = 4,
        dwu_num_ag_pg: int = 0,
        fused_norm: bool = False,
        e5m2_allgather: bool = False,
        verbose: bool = False,
        clip_after_ar: bool = True,
        full_ar: bool = False,
        set_param_views_to_flat_buffer: bool = False,
        skip_allgather: bool = False,
        fuse_scale: bool = False,
        param_order: Mapping[Tensor, int] | None = None,
        nccl_allgather_channels: int = 0,
    ) -> None:
        _groups.require_group("DistributedFusedLAMB")
        if dwu_num_blocks < 1 or dwu_num_chunks < 1:
            raise ValueError(f"dwu_num_blocks and dwu_num_chunks are {dwu_num_blocks} and {dwu_num_chunks}, below 1.")
        self._shards: _lamb_shards.Shards | None = None
        self._is_built = False
        adam = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, dict(adam, grad_averaging=grad_averaging, max_grad_norm=max_grad_norm))
        everything = [param for group in self.param_groups for param in group["params"]]
        self._device = device = options.choose_device(None, everything, None)
        for index, group in enumerate(self.param_groups):
            _settings.check_hyperparameters(f"param_groups[{index}]", group)
            options.check_parameters(index, group["params"], device)
        self._params = [param for param in everything if param.requires_grad]
        if not self._params:
            raise ValueError("DistributedFusedLAMB was given no parameter that requires a gradient.")
        self._buckets, self._param_order = dwu_num_blocks * dwu_num_chunks, param_order
        forms = [(tuple(param.shape), param.dtype, param.requires_grad) for param in everything]
        if not _groups.ranks_agree((forms, self._buckets, dwu_group_size, e5m2_allgather), device):
            raise RuntimeError("The ranks differ in their parameters' shapes or dtypes, or in the optimizer's options.")
        self._route = _route(dwu_group_size, device)

        self._step_supports_amp_scaling, self._verbose = step_supports_amp_scaling, verbose
        self._adam_w_mode, self._use_nvlamb, self._clip_after_ar = adam_w_mode, use_nvlamb, clip_after_ar
        self._has_views, self._skip_allgather = set_param_views_to_flat_buffer, skip_allgather
        common = functools.reduce(torch.promote_types, (param.dtype for param in self._params))
        common = common if common in tensors.HALVES else torch.float32
        self._dtypes = options.Dtypes(torch.float32, common, torch.uint8 if e5m2_allgather else common)
        end = 0
        for group in self.param_groups:
            end = _lamb_shards.apex_offsets([param for param in group["params"] if param.requires_grad], end)[-1]
        self._length = self._padded(self._of_rank_0([end])[0])
        self._new_params: Tensor | None = None
        if set_param_views_to_flat_buffer or skip_allgather:
            self._new_params = torch.zeros(self._length, dtype=self._dtypes.param_sync, device=device)

        self._step = torch.zeros(1, dtype=torch.int32, device=device)
        self._lr = self._untouched_lr = torch.zeros((), dtype=torch.float32, device=device)
        self._global_scale: tensors.Scalar | None = None
        self._loaded: list[Tensor] | None = None  # a checkpoint of Apex's, until the layout is known
        self._reduced: tuple[list[Any], list[Any], Tensor] | None = None  # the gradients, their versions, the norm
        self._L2_grad_norm: Tensor | None = None
        self._arrivals: dict[int, None] = {}
        self._listener = _watch.Watch(self._note_arrival)
        self._listener.follow(self._params)
        self._listed = [list(group["params"]) for group in self.param_groups]
        self._broadcast()
        self._is_built, self._has_stage1 = True, False

    def add_param_group(self, param_group: _settings.Group) -> None:
        if self._is_built:
            raise RuntimeError("DistributedFusedLAMB lays out its parameters once. Build a new one with all groups.")
        super().add_param_group(param_group)

    # The layout

    def _padded(self, length: int) -> int:
        return layout.round_up(max(length, 1), _SHARD_UNIT * self._buckets * self._route.sharers.size)

    def _of_rank_0(self, numbers: Sequence[int]) -> list[int]:
        return _groups.largest_over_ranks([number * (dist.get_rank() == 0) for number in numbers], self._device)

    def _note_arrival(self, param: Tensor) -> None:
        self._arrivals[id(param)] = None

    def _broadcast(self) -> None:
        everyone = team.Team(dist.group.WORLD, self._device)
        for param in (param for params in self._listed for param in params if param.numel()):
            everyone.broadcast(param.data)  # out of autograd's sight, since a forward may be waiting for its backward

    def _lazy_init_stage1(self) -> None:
        """A collective, the first time: all ranks get the weights that rank 0 has loaded since the construction."""
        if not self._has_stage1 and self._shards is None:
            self._broadcast()
        self._has_stage1 = True

    def _lazy_init_stage2(self) -> None:
        """A collective, the first time: fix the layout, by the order of the first backward, and take the masters."""
        if self._shards is not None:
            return
        *offsets, end = self._of_rank_0(self._find_offsets())
        length = max(self._length, self._padded(end))
        if self._new_params is not None and length > self._length:
            raise RuntimeError(f"In this order the parameters take {end} elements, but _new_params has {self._length}.")
        self._build(_lamb_shards.Geometry(length, self._buckets, offsets), self._loaded)

    def _find_offsets(self) -> list[int]:
        """In the groups' order, and then the end."""
        params, flat = self._params, self._new_params
        if self._has_views and flat is not None:
            places = [(param.data_ptr() - flat.data_ptr()) // flat.element_size() for param in params]
            if all(0 <= place < len(flat) for place in places):  # the client has made them views
                return [*places, max(place + param.numel() for place, param in zip(places, params))]
            params = params if self._param_order is None else sorted(params, key=self._param_order.__getitem__)
        else:
            turn = {key: index for index, key in enumerate(self._arrivals)}
            params = sorted(params, key=lambda param: -turn.get(id(param), -1))
        offsets = _lamb_shards.apex_offsets(params)
        found = dict(zip(map(id, params), offsets))
        return [*(found[id(param)] for param in self._params), offsets[-1]]

    @torch.no_grad()
    def _build(self, geometry: _lamb_shards.Geometry, values: Sequence[Tensor] | None) -> None:
        trainable = set(map(id, self._params))
        slots = [
            layout.Slot(param, index, position)
            for index, params in enumerate(self._listed)
            for position, param in enumerate(params)
            if id(param) in trainable
        ]
        shards = _lamb_shards.Shards(slots, geometry, self._dtypes, self._route)
        if values is not None:
            self._restore(shards, values)
        self._shards, self._loaded, self._reduced = shards, None, None
        self._listener.follow([])
        if self._verbose and dist.get_rank() == 0:
            print(f"DistributedFusedLAMB: {geometry.length} elements in {geometry.buckets} buckets")

    # Apex's calls around the backward

    def set_is_accumulation_step(self, is_accumulation_step: bool) -> None:
        """It changes nothing: every backward only accumulates."""

    def set_last_step(self, last_step: bool) -> None:
        """It changes nothing: reduction always waits for `complete_reductions`, and missing gradients count as 0."""

    def set_global_scale(self, global_scale: tensors.Scalar) -> None:
        """What the loss was multiplied by. Unless you set it, it is the scaler's, or 1."""
        self._global_scale = global_scale

    @property
    def global_scale(self) -> tensors.Scalar:
        return 1.0 if self._global_scale is None else self._global_scale

    @property
    def L2_grad_norm(self) -> Tensor | None:
        """The norm that is clipped, still scaled, as of the last `complete_reductions` or `step`."""
        return self._L2_grad_norm

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._reduced = None
        super().zero_grad(*args, **kwargs)

    @versions.eager_only
    def complete_reductions(self) -> None:
        """A collective: average the gradients, unless that is done. Without `clip_after_ar`, only measure them."""
        self._check()
        self._lazy_init_stage2()
        assert self._shards is not None
        grads = [param.grad for param in self._params]
        stamps = [None if grad is None else grad._version for grad in grads]
        if self._reduced is None or not _settings.identical(grads, self._reduced[0]) or stamps != self._reduced[1]:
            with torch.no_grad():
                if self._clip_after_ar:
                    norm = self._shards.reduce()
                else:
                    present = plan.Plan([[grad for grad in grads if grad is not None]], sparse=[0])
                    norm = jobs.row_totals(present, self._device).sum().sqrt().float()
            self._reduced, self._L2_grad_norm = (grads, stamps, norm), norm

    def _check(self) -> None:
        if hasattr(self, "_amp_stash"):
            raise RuntimeError(
                "amp would look for overflows in each rank's own gradients, and the ranks would skip different steps. "
                "With DistributedFusedLAMB, use torch.autocast, and a GradScaler for float16."
            )
        listed = [group["params"] for group in self.param_groups]
        if len(listed) != len(self._listed) or not all(map(_settings.identical, listed, self._listed)):
            raise RuntimeError("The parameters in param_groups have been changed. Build a new DistributedFusedLAMB.")
        if gradient_owners.by_id and gradient_owners.split(self._params)[0]:
            raise RuntimeError("A DistributedFusedAdam takes the gradients of this DistributedFusedLAMB. Delete it.")
        known = set(map(id, self._params))
        for index, group in enumerate(self.param_groups):
            _settings.check_hyperparameters(f"param_groups[{index}]", group)
            for position, param in enumerate(group["params"]):
                if param.requires_grad and id(param) not in known:
                    raise RuntimeError(
                        f"{_settings.parameter_name(index, position)} was frozen when DistributedFusedLAMB was built, "
                        "and has no state. Build a new one."
                    )

    # The step

    def step(self, closure: _settings.Closure = None, grad_scaler: Any = None) -> Any:  # type: ignore[override]
        """A collective: update the weights on all ranks, unless a gradient on any is inf or NaN."""
        loss = _settings.run_closure(closure)
        self._take_step(_scaling.LossScaling(self, grad_scaler))
        return loss

    @versions.eager_only
    def _take_step(self, scaling: _scaling.LossScaling) -> None:
        scale = self.global_scale if self._global_scale is not None or scaling.scale is None else scaling.scale
        was_unscaled = scaling.found_inf is not None and scaling.scale is None
        if was_unscaled or not self._step_supports_amp_scaling:  # older torches unscale without a trace
            self._reduced = None
        self.complete_reductions()
        assert self._shards is not None and self._reduced is not None
        shards, norm = self._shards, self._reduced[2]
        with torch.no_grad():
            scale = scale.to(self._device).reshape(()) if isinstance(scale, Tensor) else scale
            inverse, limit = torch.ones_like(norm) / (1.0 if was_unscaled else scale), self.defaults["max_grad_norm"]
            if self._clip_after_ar:
                factor = inverse * jobs.clipping_factor(norm * inverse, limit) if limit > 0 else inverse
            else:
                own = jobs.clipping_factor(norm, limit / inverse) if limit > 0 else torch.ones_like(norm)
                factor, norm = inverse, shards.reduce(own.masked_fill(~norm.isfinite(), math.nan))
            overflow = norm.isfinite().logical_not().float()
            scaling.report(overflow)
            self._absorb_weights(shards)
            self._step += overflow.logical_not()
            shards.update([self._rule(group, factor, overflow) for group in self.param_groups])
            shards.distribute(overflow, self._new_params, gathers=not self._skip_allgather)
            shards.watch_weights()
        self._reduced = None

    def _absorb_weights(self, shards: _lamb_shards.Shards) -> None:
        if not (self._has_views and self._dtypes.param_sync is torch.uint8):  # else the client writes our roundings
            shards.absorb_weights()

    def _rule(self, group: _settings.Group, factor: Tensor, overflow: Tensor) -> _lamb_shards.Rule:
        lr: Any = self._lr
        if lr is self._untouched_lr and lr._version == 0:  # only a write through `.data` could have set it
            lr = lr + (lr == 0) * group["lr"]
        rule = {key: group[key] for key in ("betas", "eps", "weight_decay")}
        rule.update({key: bool(group[key]) for key in ("bias_correction", "grad_averaging")})
        rule.update(decoupled=bool(self._adam_w_mode), always_adapt=bool(self._use_nvlamb))
        rule.update(lr=lr, step=self._step, grad_norm=0.0, max_grad_norm=0.0)  # `factor` has the clipping
        return _lamb_shards.Rule(rule, update.Control(factor, overflow, maximize=bool(group.get("maximize"))))

    # Checkpoints

    def _flat(self, index: int) -> Tensor | None:
        flats = self._loaded if self._shards is None else self._shards.flats
        return None if flats is None else flats[index]

    _fp32_p = property(functools.partial(_flat, index=0))
    _fp32_m = property(functools.partial(_flat, index=1))
    _fp32_v = property(functools.partial(_flat, index=2))

    def _place(self) -> list[int]:
        """What a checkpoint's shards are only good for."""
        sharers = self._route.sharers
        return [sharers.rank, sharers.size, self._buckets, *(param.numel() for param in self._params)]

    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """This rank's shards, under Apex's keys. "layout" says where each parameter lies in them."""
        saved = {"step": self._step, **{key: self._flat(index) for index, key in enumerate(_KEYS)}}
        if self._shards is None:
            return saved
        self._absorb_weights(self._shards)
        return {**saved, "layout": {"place": self._place(), "offsets": list(self._shards.geometry.offsets)}}

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what this rank saved, at any time. The masters reach the model with the next step."""
        missing = [key for key in ("step", *_KEYS) if key not in state_dict]
        if missing:
            raise ValueError(f"state_dict has no {missing[0]!r}, so it is not a DistributedFusedLAMB's.")
        values, saved_layout = [state_dict[key] for key in _KEYS], state_dict.get("layout")
        step = int(state_dict["step"])
        geometry = None if self._shards is None else self._shards.geometry
        if all(value is None for value in values):  # from before its first step
            self._shards, self._loaded, self._reduced = None, None, None
            self._step.fill_(step)
            return
        length = self._length if geometry is None else geometry.length
        if saved_layout is not None:
            length = self._check_layout(saved_layout, len(values[0]))
            geometry = _lamb_shards.Geometry(length, self._buckets, list(saved_layout["offsets"]))
        for key, value in zip(_KEYS, values):
            if not isinstance(value, Tensor) or value.shape != (length // self._route.sharers.size,):
                raise ValueError(
                    f"state_dict[{key!r}] has shape {tuple(getattr(value, 'shape', ()))}, but each of "
                    f"{self._route.sharers.size} ranks holds {length // self._route.sharers.size} elements here. "
                    "Load it with the parameters, the ranks and the dwu_ options that saved it."
                )
        if geometry is None:
            self._loaded = [value.to(self._device, torch.float32, copy=True) for value in values]
        elif self._shards is not None and geometry == self._shards.geometry:
            self._restore(self._shards, values)
        else:
            self._build(geometry, values)
        self._step.fill_(step)

    def _check_layout(self, saved: Mapping[str, Any], shard_length: int) -> int:
        """Returns the flat length."""
        theirs, ours = list(saved["place"]), self._place()
        if theirs != ours:
            raise ValueError(
                "state_dict is of rank {} among {}, with {} buckets and {} elements. ".format(
                    *theirs[:3], sum(theirs[3:])
                )
                + "This is rank {} among {}, with {} buckets and {} elements.".format(*ours[:3], sum(ours[3:]))
            )
        length = shard_length * self._route.sharers.size
        if self._new_params is not None and length != len(self._new_params):
            raise ValueError(f"state_dict is for {length} elements, but _new_params has {len(self._new_params)}.")
        return length

    @staticmethod
    def _restore(shards: _lamb_shards.Shards, values: Sequence[Tensor]) -> None:
        for flat, value in zip(shards.flats, values):
            flat.copy_(value)
        shards.watch_weights()

    def __getstate__(self) -> Any:
        raise TypeError("DistributedFusedLAMB holds process groups and one rank's shards. Save its state_dict().")
