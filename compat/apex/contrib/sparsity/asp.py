"""Automatic sparsity: prune a model to 2:4, and keep it so while it trains."""

from __future__ import annotations

import functools
import types
from typing import Any, Callable, ClassVar, Collection, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from apex.contrib.sparsity.permutation_lib import Permutation
from apex.contrib.sparsity.sparse_masklib import check_pattern, create_mask

_WHITELIST = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)
_PRUNED = {
    **dict.fromkeys(_WHITELIST, ("weight",)),
    nn.MultiheadAttention: ("q_proj_weight", "k_proj_weight", "v_proj_weight", "in_proj_weight"),
}


class _Pruned(NamedTuple):
    """A parameter and its buffers. They are looked up at each use, since moving a model replaces them."""

    module_name: str
    module: nn.Module
    name: str

    @property
    def param(self) -> Tensor:
        return getattr(self.module, self.name)

    @property
    def mask(self) -> Tensor:
        return getattr(self.module, f"__{self.name}_mma_mask")

    @property
    def removed(self) -> Tensor | None:
        return getattr(self.module, f"__{self.name}_mma_pruned_p", None)


def _candidates(model: nn.Module, kinds: Mapping[type, Sequence[str]]) -> Iterator[_Pruned]:
    for module_name, module in model.named_modules():
        names = next((kinds[kind] for kind in type(module).__mro__ if kind in kinds), ())
        for name, param in module.named_parameters(recurse=False):
            if name in names and param.requires_grad:
                yield _Pruned(module_name, module, name)


def _names_by_kind(whitelist: Sequence[type], custom: Mapping[type, Sequence[str]]) -> dict[type, Sequence[str]]:
    known: dict[type, Sequence[str]] = {**_PRUNED, **custom}
    kinds = {kind: next((known[base] for base in kind.__mro__ if base in known), None) for kind in whitelist}
    for kind, names in kinds.items():
        if names is None:
            raise AssertionError(f"Name the parameters of {kind.__name__} that are to be pruned in custom_layer_dict.")
    return {**kinds, **custom}  # type: ignore[dict-item]


class _State:
    def __init__(self) -> None:
        self.model: nn.Module | None = None
        self.optimizer: Any = None
        self.pruned: list[_Pruned] = []
        self.calculate: Callable[[Tensor], Tensor] = create_mask
        self.verbosity, self.permutes = 0, True


class ASP:
    """Class methods on one state for the process. To resume, make both `init_` calls and then load the model."""

    _state: ClassVar[_State] = _State()

    @classmethod
    def init_model_for_pruning(
        cls,
        model: nn.Module,
        mask_calculator: str | Callable[[Tensor], Tensor] = "m4n2_1d",
        verbosity: int = 3,
        whitelist: Sequence[type] = _WHITELIST,
        allowed_layer_names: Collection[str] | None = None,
        disallowed_layer_names: Collection[str] = (),
        allow_recompute_mask: bool = False,
        custom_layer_dict: Mapping[type, Sequence[str]] | None = None,
        allow_permutation: bool = True,
    ) -> None:
        """Give the layers masks of all ones, as buffers. It skips weights whose shape is no multiple of [8, 16].

        Args:
            mask_calculator: a pattern of `create_mask`, or a function from a parameter to its mask.
            allow_recompute_mask: keep the pruned values too, on the CPU, so that they can come back.
            custom_layer_dict: more kinds of layers, each with the names of its parameters to prune.
        """
        state = cls._state
        if state.model is not None:
            raise AssertionError("ASP already has a model, and keeps one for each process.")
        if isinstance(mask_calculator, str):
            check_pattern(mask_calculator)
            mask_calculator = functools.partial(create_mask, pattern=mask_calculator)
        for each in list(_candidates(model, _names_by_kind(whitelist, custom_layer_dict or {}))):
            is_allowed = allowed_layer_names is None or each.module_name in allowed_layer_names
            if not is_allowed or each.module_name in disallowed_layer_names:
                continue
            param = each.param.detach()
            fits = param.dim() > 1 and param.shape[0] % 8 == 0 and param.shape[1] % 16 == 0
            if verbosity >= (3 if fits else 1):
                print(f"[ASP] {'Pruning' if fits else 'Skipping'} {each.module_name}.{each.name} {list(param.shape)}")
            if fits:
                each.module.register_buffer(f"__{each.name}_mma_mask", torch.ones_like(param, dtype=torch.bool))
                if allow_recompute_mask:
                    each.module.register_buffer(f"__{each.name}_mma_pruned_p", torch.zeros_like(param, device="cpu"))
                state.pruned.append(each)
        state.model, state.calculate = model, mask_calculator
        state.verbosity, state.permutes = verbosity, allow_permutation

    @classmethod
    def already_init_asp_model(cls) -> bool:
        return cls._state.model is not None

    @classmethod
    def _require_model(cls) -> nn.Module:
        if cls._state.model is None:
            raise AssertionError("Call ASP.init_model_for_pruning first.")
        return cls._state.model

    @classmethod
    def init_optimizer_for_pruning(cls, optimizer: Any) -> None:
        """From now on its `step` masks the gradients before, and the parameters after."""
        cls._require_model()
        state, inner = cls._state, optimizer.step
        if state.optimizer is not None:
            raise AssertionError("ASP already has an optimizer, and keeps one for each process.")

        @functools.wraps(getattr(inner, "__func__", inner), assigned=("__name__", "__doc__"))
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            with torch.no_grad():
                for each in state.pruned:
                    if each.param.grad is not None:
                        each.param.grad.mul_(each.mask)
            result = inner(*args, **kwargs)
            with torch.no_grad():
                for each in state.pruned:
                    each.param.mul_(each.mask)
            return result

        optimizer.step, state.optimizer = types.MethodType(step, optimizer), optimizer

    @classmethod
    def compute_sparse_masks(cls) -> None:
        """Permute the channels if that is allowed, compute the masks from the dense weights, and prune."""
        model, state = cls._require_model(), cls._state
        cls.restore_pruned_weights()
        if state.permutes:
            sparse = [(*each, each.param, each.mask, each.removed) for each in state.pruned]
            every = [
                (*named, *pair) for named in model.named_modules() for pair in named[1].named_parameters(recurse=False)
            ]
            Permutation.set_permutation_params_from_asp(model, sparse, every, state.verbosity)
            Permutation.permute_model(model, optimizer_state=getattr(state.optimizer, "state", None))
        with torch.no_grad():
            masks = [cls._checked_mask(each) for each in state.pruned]
            for each, mask in zip(state.pruned, masks):
                each.mask.copy_(mask)
                if each.removed is not None:
                    each.removed.copy_(each.param * ~each.mask)
                each.param.mul_(each.mask)
                if state.verbosity >= 2:
                    print(f"[ASP] {each.module_name}.{each.name} keeps {int(mask.sum()) / max(mask.numel(), 1):.0%}")

    @classmethod
    def _checked_mask(cls, each: _Pruned) -> Tensor:
        mask = cls._state.calculate(each.param)
        if mask.shape != each.param.shape:
            raise ValueError(
                f"mask_calculator gave the shape {list(mask.shape)} "
                f"for {each.module_name}.{each.name}, which has {list(each.param.shape)}."
            )
        return mask.bool()

    @classmethod
    def restore_pruned_weights(cls) -> None:
        """Add the pruned values back, and make the masks all ones."""
        masked = [each for each in cls._state.pruned if not each.mask.all()]
        stores = [each.removed for each in masked if each.removed is not None]
        if len(stores) < len(masked):
            raise AssertionError("The pruned values are gone. Keep them with allow_recompute_mask=True.")
        with torch.no_grad():
            for each, removed in zip(masked, stores):
                each.param.add_(removed.to(each.param.device))
                each.mask.fill_(True)
                removed.zero_()

    @classmethod
    def is_sparsity_enabled(cls) -> bool:
        """False if all masks are full, and True if none is more than half full."""
        counts = [(int(each.mask.sum()), each.mask.numel()) for each in cls._state.pruned]
        if all(kept == size for kept, size in counts):
            return False
        if any(2 * kept > size for kept, size in counts):
            raise AssertionError("The masks are neither all full nor all at most half full.")
        return True

    @classmethod
    def prune_trained_model(cls, model: nn.Module, optimizer: Any) -> None:
        cls.init_model_for_pruning(model, verbosity=2, whitelist=(nn.Linear, nn.Conv2d, nn.MultiheadAttention))
        cls.init_optimizer_for_pruning(optimizer)
        cls.compute_sparse_masks()

    @classmethod
    def set_permutation_saving_params(
        cls, allow_permutation: bool = True, save_permutation_graph: bool = False, permutation_output_dir: str = "."
    ) -> None:
        cls._state.permutes = allow_permutation
        Permutation.set_permutation_saving_params(allow_permutation, save_permutation_graph, permutation_output_dir)
