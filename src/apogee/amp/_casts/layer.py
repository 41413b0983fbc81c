"""Installing and removing the one layer of casts."""

from __future__ import annotations

import functools
import importlib
from contextlib import ExitStack
from types import ModuleType
from typing import Any, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch.nn.utils import parametrizations, parametrize

from apogee._runtime.casts import switch
from apogee.amp._casts import compilers, convert, displaced, recurrent, rules, suspension, table
from apogee.amp._casts.patching import assign, wrap
from apogee.amp._casts.rules import Rule

_OWN_RULES: dict[str, Rule] = {"cross_entropy": rules.float_cross_entropy, "__ipow__": rules.float_power_in_place}
_REMEMBER_FIRST, _REMEMBER_SECOND = (functools.partial(suspension.remembering_suspension, at) for at in (0, 1))

_undo = ExitStack()
_registered: dict[tuple[int, str], tuple[Any, str, Rule]] = {}


def install(
    device_types: Iterable[str],
    half_dtype: torch.dtype = torch.float16,
    *,
    allow_banned: bool = False,
    verbose: bool = False,
) -> None:
    """Cast the floating tensors of these device types, in every thread. Replaces an earlier layer.

    Without a device type, the casts apply to the GPU if there is one, and else to the CPU.
    """
    if half_dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"half_dtype must be torch.float16 or torch.bfloat16, not {half_dtype!r}.")
    device_types = (device_types,) if isinstance(device_types, str) else tuple(sorted(device_types))
    device_types = device_types or ("cuda" if torch.cuda.is_available() else "cpu",)
    uninstall()
    compilers.index_originals()
    compilers.compile_only_inlined(convert, recurrent, rules, suspension)
    with ExitStack() as undo:
        for owner, name, rule in _plan():
            wrap(undo, owner, name, rule)
        recurrent.wrap_recurrent(undo)
        _avoid_fused_transformers(undo)
        # TorchScript needs the overloads of `F.interpolate`, and files them under its name.
        wrap(undo, vars(torch.jit._script), "_get_overloads", displaced.under_own_name)
        settings = compilers.cache_settings()
        if settings is not None:
            assign(undo, settings, "cache_key_tag", f"{settings.cache_key_tag} amp {device_types} {half_dtype}")
        _undo.push(undo.pop_all())
    switch.device_types, switch.half = device_types, half_dtype
    switch.allow_banned, switch.verbose = allow_banned, verbose
    switch.on = True


def uninstall(forget_registrations: bool = False) -> None:
    """Put back everything that `install` replaced."""
    switch.on = False
    _undo.close()
    if forget_registrations:
        _registered.clear()


def register_half_function(module: Any, name: str) -> None:
    """Give `module.name` the rule of `half_function` whenever casts are active.

    Example:
        >>> import types
        >>> library = types.ModuleType("library")
        >>> library.dtype_of = lambda x: x.dtype
        >>> amp.register_half_function(library, "dtype_of")
        >>> model = amp.initialize(torch.nn.Linear(2, 2), opt_level="O1", verbosity=0)
        >>> library.dtype_of(torch.ones(2))
        torch.float16
    """
    _register(module, name, rules.half_function)


def register_float_function(module: Any, name: str) -> None:
    """Give `module.name` the rule of `float_function` whenever casts are active.

    Example:
        >>> import types
        >>> library = types.ModuleType("library")
        >>> library.dtype_of = lambda x: x.dtype
        >>> amp.register_float_function(library, "dtype_of")
        >>> model = amp.initialize(torch.nn.Linear(2, 2), opt_level="O1", verbosity=0)
        >>> library.dtype_of(torch.ones(2).half())
        torch.float32
    """
    _register(module, name, rules.float_function)


def register_promote_function(module: Any, name: str) -> None:
    """Give `module.name` the rule of `promote_function` whenever casts are active.

    Example:
        >>> import types
        >>> library = types.ModuleType("library")
        >>> library.dtype_of = lambda x, y: x.dtype
        >>> amp.register_promote_function(library, "dtype_of")
        >>> model = amp.initialize(torch.nn.Linear(2, 2), opt_level="O1", verbosity=0)
        >>> library.dtype_of(torch.ones(2).half(), torch.ones(2))
        torch.float32
    """
    _register(module, name, rules.promote_function)


def _register(owner: Any, name: str, rule: Rule) -> None:
    if not callable(getattr(owner, name, None)):
        raise ValueError(f"No function named {name} in module {owner}.")
    if not isinstance(owner, ModuleType):
        with ExitStack() as trial:  # what cannot be replaced must fail here, not in every later `install`
            wrap(trial, owner, name, rule)
    _registered[id(owner), name] = (owner, name, rule)
    if switch.on:
        install(switch.device_types, switch.half, allow_banned=switch.allow_banned, verbose=switch.verbose)


def _plan() -> list[tuple[Any, str, Rule]]:
    """One rule for each function."""
    listed = [(overrides.owner, *pair) for overrides in table.TABLE for pair in _listed_rules(overrides)]
    rows = [*_unlisted_rules(), *listed]
    plan = {(id(owner), name): (owner, name, rule) for owner, name, rule in rows if hasattr(owner, name)}
    for key, (owner, name, rule) in _registered.items():
        # A listed rule leaves no mix to promote.
        if rule is not rules.promote_function or key not in plan:
            plan[key] = (owner, name, rule)
    return list(plan.values())


def _listed_rules(overrides: table.Overrides) -> Iterator[tuple[str, Rule]]:
    for name in overrides.to_half:
        yield name, rules.half_unless_sparse if name in table.TAKE_SPARSE else rules.half_kernel
    for name in overrides.to_float:
        widens = name in table.WIDENS_AS_IT_READS and overrides.owner not in (torch.sparse, torch.special)
        yield name, _OWN_RULES.get(name, rules.float_by_keyword if widens else rules.float_function)
        yield name + "_", rules.float_then_written if name in table.RUN_IN_PLACE else rules.float_in_place
    for name in overrides.promote:
        if name not in table.AUGMENTED_OPERATORS:
            yield name, rules.promote_operator if name in table.OPERATORS_THAT_PROMOTE else rules.promote_function
    for name in overrides.promote_sequence:
        if name not in table.PROMOTES_SEQUENCES:
            yield name, rules.promote_function
    for name, message in overrides.banned:
        yield name, rules.banned(message)
    if overrides.owner in (torch, torch.Tensor):
        for name in overrides.to_half + overrides.promote:
            if name not in table.MIXES_IN_PLACE:
                yield name + "_", rules.match_self


def _unlisted_rules() -> Iterator[tuple[Any, str, Rule]]:
    yield torch.Tensor, "__setitem__", rules.match_assigned
    yield torch._VF, "einsum", rules.promote_function  # for the many programs that import it by name
    for name in table.ITERATIVE:
        yield torch, name, rules.float_region
    for name in table.NORMS_WITH_STATISTICS:
        yield torch, name, rules.float_after_first
    # These lack 16-bit kernels on a CPU only.
    yield F, "avg_pool3d", rules.computed_in_float_on_cpu
    yield torch, "rrelu", rules.computed_in_float_on_cpu
    yield from ((owner, "rrelu_", rules.float_then_written) for owner in (torch, F))
    # A parametrization is checked to keep its weight's dtype, and a matrix that is orthogonal in 16 bits is not.
    for name in ("__init__", "right_inverse"):
        yield parametrize.ParametrizationList, name, rules.uncast
    yield parametrize, "register_parametrization", rules.uncast
    yield parametrizations._Orthogonal, "forward", rules.float_region
    yield parametrizations._SpectralNorm, "__init__", rules.uncast
    checkpoint = importlib.import_module("torch.utils.checkpoint")  # most of a second on some torches
    yield checkpoint.CheckpointFunction, "forward", _REMEMBER_SECOND
    for suffix in ("", "_generator", "_generator_impl"):
        yield checkpoint, "_checkpoint_without_reentrant" + suffix, _REMEMBER_FIRST


def _avoid_fused_transformers(undo: ExitStack) -> None:
    """In evaluation, torch may run a whole attention or encoder layer as one operator, out of the wrappers' reach."""
    settings = getattr(torch.backends, "mha", None)
    if settings is not None:
        undo.callback(settings.set_fastpath_enabled, settings.get_fastpath_enabled())
        settings.set_fastpath_enabled(False)
    elif hasattr(torch, "_transformer_encoder_layer_fwd"):
        wrap(undo, torch, "_transformer_encoder_layer_fwd", rules.float_function)
        wrap(undo, torch, "_nested_tensor_from_mask", rules.float_function)  # before 2.0, its result cannot be cast
        wrap(undo, torch, "_native_multi_head_attention", rules.half_kernel)
