"""Keeping TorchScript and torch.compile right while torch's functions are wrapped."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from types import CodeType, ModuleType
from typing import Any, Callable, Iterator

import torch

from apogee._runtime.versions import TORCH

_TRACED_TENSORS = ("FakeTensor", "FunctionalTensor")
_LOWERING_MODULES = (
    "torch._decomp",
    "torch._refs",
    "torch._prims",
    "torch._meta_registrations",
    "torch._inductor.decomposition",
    "torch._inductor.fx_passes",
    "torch._inductor.pattern_matcher",
)


def is_lowering(kind: type) -> bool:
    """Whether a compiler is spelling out one operator in terms of others, which must not change its dtypes."""
    if kind.__name__ not in _TRACED_TENSORS:
        return False
    frame: Any = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if frame.f_code.co_name == "__torch_dispatch__" or module.startswith(_LOWERING_MODULES):
            return True
        frame = frame.f_back
    return False


def script_as(wrapper: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Have TorchScript compile `function` where it meets `wrapper`."""
    if TORCH < (2, 3):  # later, torch.compile would take these marks as leave to skip the wrapper
        original = getattr(function, "__original_fn", function)
        vars(wrapper).update({"__script_if_tracing_wrapper": True, "__original_fn": original})
    elif not hasattr(wrapper, "__prepare_scriptable__"):
        wrapper.__prepare_scriptable__ = lambda: function
    return wrapper


def compile_only_inlined(*modules: ModuleType) -> None:
    """Code that torch.compile has given up on calls the wrappers, and it would try each as a function of its own.

    All wrappers of a rule share their code, so that fills its cache, and some versions crash on the method inside.
    """
    if TORCH < (2, 0):
        return
    frames: Any = (
        importlib.import_module("torch._dynamo.eval_frame") if TORCH >= (2, 3) else torch._C._dynamo.eval_frame
    )
    for module in modules:
        functions = [inspect.unwrap(value) for value in vars(module).values() if callable(value)]
        codes = [each.__code__ for each in functions if getattr(each, "__globals__", None) is vars(module)]
        for code in codes:
            frames.skip_code(code)
            codes.extend(inner for inner in code.co_consts if isinstance(inner, CodeType))


def script_builtins() -> dict[int, str]:
    """TorchScript's map from a function's id to its operator."""
    return importlib.import_module("torch.jit._builtins")._get_builtin_table()


def index_originals() -> None:
    """Torch lists its functions on first use and for good. Those lists must hold the functions, not the wrappers."""
    script_builtins()
    torch.overrides.get_overridable_functions()
    torch.overrides.get_testing_overrides()
    if TORCH >= (2, 3):
        with _distinct_cuda_stubs():
            importlib.import_module("torch._dynamo.trace_rules").get_torch_obj_rule_map()


@contextlib.contextmanager
def _distinct_cuda_stubs() -> Iterator[None]:
    """Programs for a CPU put one stub in place of several `torch.cuda` functions, which that list would refuse."""
    own = vars(torch.cuda)
    stubs = {name: value for name, value in own.items() if _is_stub(name, value)}
    own.update({name: functools.partial(value) for name, value in stubs.items()})
    try:
        yield
    finally:
        own.update(stubs)


def _is_stub(name: str, value: Any) -> bool:
    is_function = callable(value) and not isinstance(value, type) and not name.startswith("_")
    return is_function and not (getattr(value, "__module__", None) or "").startswith(("torch.cuda", "typing"))


def cache_settings() -> Any:
    """The holder of `cache_key_tag`, which keeps graphs compiled under different casts apart on disk, or None."""
    settings = getattr(getattr(torch, "compiler", None), "config", None)
    return settings if hasattr(settings, "cache_key_tag") else None
