"""Importing, and the small modules of Apex."""

import collections
import json

import pytest
import torch

import apex
import apex_C
from apex import _autocast_utils
from apex.multi_tensor_apply import MultiTensorApply, multi_tensor_applier
from support.compare import assert_same
from support.machine import ROOT, run_python

IMPORT_EVERYTHING = """
import importlib, json, logging, os, sys, warnings, torch
watched = [
    torch, torch.Tensor, torch.nn, torch.nn.functional, torch.nn.utils, torch.nn.Module, torch.nn.LayerNorm,
    torch.optim, torch.optim.Optimizer, torch.autograd, torch.cuda, torch.distributed,
]
settings = lambda: (
    dict(os.environ), list(warnings.filters), list(sys.meta_path), list(logging.root.handlers),
    torch.get_rng_state().tolist(), torch.get_num_threads(), torch.backends.cuda.matmul.allow_tf32,
)
before, members, settings_before = set(sys.modules), [dict(vars(owner)) for owner in watched], settings()
for name in json.loads(sys.argv[1]):
    importlib.import_module(name)
heavy = {"triton", "torch._dynamo"} & (set(sys.modules) - before)
assert not heavy and not torch.cuda.is_initialized(), heavy
for owner, old in zip(watched, members):
    patched = [k for k, v in vars(owner).items() if v is not old.get(k, v if type(v) is type(sys) else None)]
    assert not patched, (owner, patched)
assert settings() == settings_before
"""


def test_every_apex_module_imports_silently_and_starts_and_patches_nothing():
    paths = [path.relative_to(ROOT / "compat").with_suffix("") for path in (ROOT / "compat").rglob("*.py")]
    names = sorted(".".join(part for part in path.parts if part != "__init__") for path in paths)
    names = [name for name in names if not name.endswith("distributed_test_base")]  # imports torch's test framework
    result = run_python("-c", IMPORT_EVERYTHING, json.dumps(names))
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_extension_names_are_packages_so_that_they_beat_stale_binaries():
    assert [path.name for path in (ROOT / "compat").glob("*.py")] == []


BARE_IMPORT = """
import sys, apex
assert "apogee" not in sys.modules and "amp" in dir(apex) and not hasattr(apex, "RNN")
apex.parallel.LARC.LARC, apex.optimizers.fused_adam.FusedAdam, apex.multi_tensor_apply.multi_tensor_applier
apex.amp.initialize, apex.fp16_utils.FP16_Optimizer, apex.normalization.FusedRMSNorm, apex.transformer.functional
"""


def test_a_bare_import_loads_nothing_yet_reaches_the_subpackages():
    result = run_python("-c", BARE_IMPORT)
    assert result.returncode == 0, result.stderr


def test_the_applier_passes_everything_through():
    assert MultiTensorApply(333)(lambda *args: args, "flag", "lists", 1, None) == (333, "flag", "lists", 1, None)
    assert (multi_tensor_applier.chunk_size, multi_tensor_applier.available) == (65536, True)


def test_flatten_and_unflatten():
    tensors = [torch.arange(6.0).view(2, 3).t(), torch.zeros(0), torch.tensor(9.0)]
    flat = apex_C.flatten(tensors)
    assert flat.tolist() == [0, 3, 1, 4, 2, 5, 9]
    views = apex_C.unflatten(flat, tensors)
    flat *= 2
    assert isinstance(views, list)
    assert_same(views, [tensor * 2 for tensor in tensors])


def test_autocast_helpers_while_autocast_is_off():
    x = torch.ones(1)
    assert _autocast_utils._cast_if_autocast_enabled(x, 2)[0] is x
    assert [_autocast_utils._get_current_dtype(d) for d in (None, torch.half)] == [torch.float, torch.half]
    assert torch.half in _autocast_utils._get_autocast_dtypes()


def test_autocast_helpers_while_it_is_on(gpu):
    x = torch.ones(1, device=gpu)
    with torch.autocast("cuda", dtype=torch.bfloat16):
        cast, nested = _autocast_utils._cast_if_autocast_enabled(x, {"k": [x, x.double(), x.cpu(), x.int()]})
        assert _autocast_utils._get_current_dtype(torch.half) is cast.dtype is torch.bfloat16
    assert [tensor.dtype for tensor in nested["k"]] == [torch.bfloat16, torch.float64, torch.float32, torch.int32]


def test_containers_keep_their_types_when_cast():
    pair = collections.namedtuple("Pair", "first second")
    given = collections.OrderedDict(a=pair(torch.ones(1), "text"), b=range(3))
    cast = _autocast_utils._map_leaves(lambda x: x.half() if torch.is_tensor(x) else x, given)
    assert (type(cast), type(cast["a"]), cast["a"].second, cast["b"]) == (type(given), pair, "text", range(3))
    assert (cast["a"].first.dtype, given["a"].first.dtype) == (torch.half, torch.float)


def test_a_clients_own_deprecation_warning():
    with pytest.warns(apex.DeprecatedFeatureWarning, match="old"):
        apex.deprecated_warning("old")
