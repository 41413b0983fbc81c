"""What programs do on their own as soon as `apex` imports. The real programs are in clients/."""

import importlib.util
import inspect
from unittest import mock

import pytest
import torch
from torch import nn

import apex.normalization
from apex import amp
from apex.contrib.layer_norm.layer_norm import FastLayerNorm, FastLayerNormFN
from apex.multi_tensor_apply import multi_tensor_applier
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.normalization.fused_layer_norm import FusedLayerNormAffineFunction, fused_layer_norm_affine
from apex.optimizers import FusedAdam
from apogee.cli.compatibility import ABSENT
from support.amp_runs import Weights, backward, start, values
from support.compare import BF16, F16, F32, assert_rounded, assert_same, exact
from support.machine import needs_half_on_this_device, run_python
from support.norms import KINDS, assert_norm, filled, formula

WITHOUT_TRITON_OR_A_COMPILER = """
import sys
sys.modules["triton"] = None
import torch, apex
norm = apex.normalization.FusedLayerNorm(2)
norm(torch.tensor([0.0, 1.0])).sum().backward()
apex.optimizers.FusedSGD(norm.parameters(), 0.5).step()
print(norm.bias.tolist())
"""
ABSENT_SUBPACKAGES = [
    (parent, member)
    for parent, _, member in (name.rpartition(".") for entry in ABSENT for name in entry.names)
    if parent in ("apex", "apex.contrib", "apex.contrib.optimizers", "apex.transformer")
]


def test_a_step_needs_neither_triton_nor_a_compiler():
    result = run_python("-c", WITHOUT_TRITON_OR_A_COMPILER, PATH="", CC="", CXX="")
    assert (result.stdout, result.stderr) == ("[-0.5, -0.5]\n", "")


@pytest.mark.parametrize("parent, member", ABSENT_SUBPACKAGES)
def test_importing_an_absent_subpackage_from_its_parent_raises_what_clients_catch(parent, member):
    with pytest.raises(ModuleNotFoundError, match=member):
        exec(f"from {parent} import {member}")
    assert not hasattr(importlib.import_module(parent), member)


@pytest.mark.parametrize(
    "name", ["apex", "apex.amp", "apex.contrib", "apex.normalization", "apex.transformer", "amp_C"]
)
def test_an_unknown_name_gets_no_placeholder(name):
    assert not hasattr(importlib.import_module(name), "InstanceNorm2dNVFuser")


@pytest.mark.parametrize("name", ["apex.contrib.peer_memory", "apex.contrib.nccl_allocator"])
def test_modules_that_would_lead_a_client_onto_a_missing_path_stay_absent(name):
    assert importlib.util.find_spec(name) is None


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_t5s_float32_activations_come_out_in_the_weights_dtype(device, dtype):
    layer = filled(FusedRMSNorm(8, eps=1e-6), device, dtype)
    x = 1e5 * torch.randn(3, 8, device=device)  # beyond float16, which is why T5 keeps them in float32
    assert assert_norm(layer, x).dtype is dtype


@KINDS
def test_a_norm_has_the_name_and_attributes_that_clients_test(kind):
    layer = kind(8, 1e-6)
    assert getattr(apex.normalization, type(layer).__name__) is kind
    assert (layer.eps, layer.normalized_shape, layer.elementwise_affine) == (1e-6, (8,), True)


def test_timms_permuted_images_come_out_in_the_dtype_of_cpu_autocast():
    layer, x = filled(FusedLayerNorm(8), "cpu", BF16).float(), torch.randn(2, 8, 3, 5).bfloat16().float()
    with torch.autocast("cpu", dtype=BF16):
        y = fused_layer_norm_affine(x.permute(0, 2, 3, 1), layer.weight, layer.bias, (8,), 1e-5)
    assert y.dtype is BF16
    assert_rounded(y, formula(layer, exact(x).permute(0, 2, 3, 1), exact(layer.weight), exact(layer.bias)))


@pytest.mark.parametrize("kind", [FusedLayerNorm, FusedRMSNorm, FastLayerNorm])
def test_parameters_assigned_after_the_first_call_are_used(device, kind):
    layer, x = kind(8).to(device), torch.randn(3, 8, device=device)
    layer(x)
    for name, parameter in filled(kind(8), device).named_parameters():
        setattr(layer, name, parameter)
    assert_norm(layer, x)


def test_fast_layer_norm_exchanges_its_state_strictly_with_torchs_norm():
    layer, x = filled(FastLayerNorm(8, eps=0.5), "cpu"), torch.randn(3, 8)
    exported = nn.LayerNorm(layer.weight.shape, eps=layer.epsilon)
    exported.load_state_dict(layer.state_dict(), strict=True)
    assert_rounded(layer(x), exported.double()(exact(x)).detach())


@pytest.mark.parametrize("function, shape", [(FusedLayerNormAffineFunction, [(8,)]), (FastLayerNormFN, [])])
@pytest.mark.parametrize("trailing", [(), (False,), (True,)], ids=str)
def test_megatrons_calls_with_and_without_memory_efficient(device, function, shape, trailing):
    signature = inspect.getfullargspec(function.forward)
    assert (signature.args[-1], signature.defaults[-1]) == ("memory_efficient", False)
    layer, x = filled(FusedLayerNorm(8), device), torch.randn(2, 3, 8, device=device)
    y = assert_norm(layer, x, function=lambda x: function.apply(x, *layer.parameters(), *shape, 1e-5, *trailing))
    assert y._base is None


def test_adam_keeps_the_layout_that_megatron_reads(device):
    param = nn.Parameter(torch.ones(3, device=device))
    optimizer, param.grad = FusedAdam([{"params": []}, {"params": [param]}]), torch.ones_like(param)
    optimizer.step()
    assert list(optimizer.state[param]) == ["exp_avg", "exp_avg_sq", "step"]
    assert (optimizer.param_groups[1]["step"], type(optimizer.param_groups[1]["step"])) == (1, int)


class OwnStep(FusedAdam):
    """As in fairseq and NeMo, the step goes straight to the extension."""

    def step(self):
        params = self.param_groups[0]["params"]
        lists = [[p.grad for p in params], params, *([torch.zeros_like(p) for p in params] for _ in range(2))]
        options = 0.25, 0.5, 0.5, 0.0, 1, self.adam_w_mode, 1, 0.0
        multi_tensor_applier(self.multi_tensor_adam, self._dummy_overflow_buf, lists, *options)


def test_a_subclasses_own_step_reaches_the_model_under_o2(device):
    model, optimizer = start(device, "O2", OwnStep)
    backward(model(2.0, -2.0), optimizer)
    optimizer.step()
    assert values(model.parameters()) == values(amp.master_params(optimizer)) == [0.75, 1.25]


class EntersElsewhere(nn.Linear):
    def training_step(self, x):
        return self(x)


@needs_half_on_this_device
def test_a_model_works_when_the_returned_one_is_discarded_and_forward_is_not_the_entry(device):
    model, x = EntersElsewhere(2, 2).to(device), torch.randn(3, 2, device=device)
    amp.initialize(model, opt_level="O2", verbosity=0)
    y = model.training_step(x)
    assert y.dtype is F32
    assert_same(y, nn.functional.linear(x.half(), model.weight, model.bias).float())


def test_the_stash_tells_whether_an_optimizer_was_initialized():
    model = Weights()
    optimizer, other = FusedAdam(model.parameters()), FusedAdam(model.parameters())
    assert not hasattr(optimizer, "_amp_stash")
    amp.initialize(model, optimizer, opt_level="O1", verbosity=0)
    assert hasattr(optimizer, "_amp_stash") and not hasattr(other, "_amp_stash")


def test_the_backend_follows_an_environment_that_was_replaced():
    from apogee._runtime.backend import requested

    with mock.patch("os.environ", {"APOGEE_BACKEND": "portable"}):
        assert requested() == "portable"
    assert requested() == "auto"
