import pickle

import pytest
import torch
from torch import nn

from apex import fp16_utils as utils

HALVES = [torch.float16, torch.bfloat16]


def test_star_import_gives_apex_names_only():
    names = {}
    exec("from apex.fp16_utils import *", names)
    expected = """BN_convert_float DynamicLossScaler FP16Model FP16_Optimizer LossScaler clip_grad_norm convert_module
        convert_network fp16_optimizer fp16util loss_scaler master_params_to_model_params model_grads_to_master_grads
        network_to_half prep_param_lists to_python_float tofp16"""
    assert set(names) - {"__builtins__"} == set(expected.split())


@pytest.mark.parametrize("dtype", HALVES)
def test_convert_network_spares_affine_batch_norms(device, dtype):
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.BatchNorm1d(2, affine=False), nn.GRU(2, 2)).to(device)
    weight = net[0].weight
    weight.grad = torch.full_like(weight, 3)
    assert utils.convert_network(net, dtype) is net
    assert net[0].weight is weight and weight.grad.tolist() == [[3, 3], [3, 3]]
    assert {t.dtype for t in (weight, weight.grad, net[2].running_var, net[3].weight_hh_l0)} == {dtype}
    assert net[1].weight.dtype == net[1].running_var.dtype == torch.float32
    assert net[2].num_batches_tracked.dtype == torch.int64


def test_convert_module_does_not_recurse():
    net = nn.Sequential(nn.Linear(2, 2))
    net.register_buffer("own", torch.ones(1))
    utils.convert_module(net, torch.float16)
    assert (net.own.dtype, net[0].weight.dtype) == (torch.float16, torch.float32)


def test_network_to_half_keeps_batch_norm_values():
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.BatchNorm1d(2).half())
    net[1].running_var.fill_(100001)
    nn.init.constant_(net[1].weight, 1 + 2**-20)
    half = utils.network_to_half(net)
    saved = half.state_dict()
    assert saved["1.1.running_var"].tolist() == [100001] * 2 and saved["1.1.weight"].tolist() == [1 + 2**-20] * 2
    assert saved["1.0.weight"].dtype == half[0](torch.ones(1)).dtype == torch.float16
    assert saved["1.2.weight"].dtype == torch.float32


def test_fp16_model_casts_floating_inputs_only():
    class Echo(nn.Module):
        def forward(self, *inputs):
            return inputs

    x, ids, nothing = utils.FP16Model(Echo())(torch.ones(1), torch.tensor([2049]), None)
    assert (x.dtype, ids.dtype, ids.item(), nothing) == (torch.float16, torch.int64, 2049, None)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("dtype", HALVES)
def test_copies_between_model_and_masters(device, dtype, flat):
    net = utils.convert_network(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to(device), dtype)
    net[0].bias.requires_grad_(False)

    def joined(tensors):
        return torch.cat([t.detach().float().flatten() for t in tensors])

    params, masters = utils.prep_param_lists(net, flat)
    assert len(params) == 3 and all(m.dtype == torch.float32 and m.requires_grad and m.is_leaf for m in masters)
    assert torch.equal(joined(masters), joined(params))
    assert not flat or masters[0].grad.tolist() == [0] * 15
    for param in params:
        param.grad = torch.randn_like(param)
    utils.model_grads_to_master_grads(params, masters, flat)
    assert torch.equal(joined(m.grad for m in masters), joined(p.grad for p in params))
    params[-1].grad = None
    utils.model_grads_to_master_grads(params, masters, flat)
    assert masters[0].grad[-3:].tolist() == [0] * 3 if flat else masters[-1].grad is None

    expected = joined((p.detach().float() + 0.3).to(p.dtype) for p in params)
    for master in masters:
        master.detach().add_(0.3)
    version = params[0]._version
    utils.master_params_to_model_params(params, masters, flat)
    assert torch.equal(joined(params), expected) and params[0]._version > version


def test_lists_that_do_not_match_are_refused():
    params, masters = utils.prep_param_lists(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="has 1 tensors"):
        utils.master_params_to_model_params(params, masters[:1])
    with pytest.raises(ValueError, match="has shape"):
        utils.model_grads_to_master_grads(params, masters[::-1])


@pytest.mark.parametrize("value", [60000.0, float("inf"), -float("inf"), float("nan")])
def test_overflow_check_looks_at_elements_not_sums(device, value):
    params = [nn.Parameter(torch.zeros(4, dtype=dtype, device=device)) for dtype in (*HALVES, torch.float32)]
    params[0].grad = torch.tensor([60000, 60000, 1, value], dtype=torch.float16, device=device)
    params[2].grad = torch.full_like(params[2], 3e38)
    assert utils.DynamicLossScaler().has_overflow(params) is (value != 60000)
    assert utils.DynamicLossScaler._has_inf_or_nan(params[0].grad) is (value != 60000)
    assert params[0].grad[:3].tolist() == [60000, 60000, 1]
    assert utils.LossScaler().has_overflow(params) is False and utils.DynamicLossScaler().has_overflow([]) is False


def test_dynamic_scale_schedule():
    scaler, seen = utils.DynamicLossScaler(4, 4.0, 2), []
    for overflow in (False, False, True, False, True, True, False, False):
        scaler.update_scale(overflow)
        seen.append(scaler.loss_scale)
    assert seen == [4, 16, 4, 4, 1, 1, 1, 4]


def test_static_scaler_scales():
    scaler, x = utils.LossScaler(8), torch.ones(1, requires_grad=True)
    scaler.update_scale(True)
    scaler.backward(3 * x.sum())
    assert utils.to_python_float(x.grad) == 24 and utils.to_python_float([2.5]) == 2.5
    assert scaler.scale_gradient(None, (x.grad, None), None) == (192, None)


@pytest.mark.parametrize("path", ["fp16util.tofp16", "fp16util.FP16Model", "loss_scaler.DynamicLossScaler"])
def test_pickles_find_classes_at_apex_paths(path):
    module, name = path.split(".")
    assert pickle.loads(f"capex.fp16_utils.{module}\n{name}\n.".encode()) is getattr(utils, name)
