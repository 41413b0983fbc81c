"""Levels, overrides, errors, and the models that `initialize` leaves."""

import collections
import collections.abc
import copy
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

from apex import amp, fp16_utils
from apex.amp._amp_state import _amp_state
from apogee._runtime.versions import TORCH
from support.amp_runs import Weights, backward, scales, start
from support.compare import BF16, F16, F32, assert_same
from support.machine import needs_half_on_this_device, needs_torch, needs_torchscript


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.LayerNorm(3))


def casts_are_on(device="cpu"):
    return torch.mm(*torch.ones(2, 1, 1, device=device)).dtype is not F32


@needs_half_on_this_device
@pytest.mark.parametrize(
    "level, options, linear, batch_norm, master, inside, output, scale",
    [
        ("O0", {}, F32, F32, F32, F32, F32, 1),
        ("O1", {}, F32, F32, F32, F16, F32, 65536),
        ("O2", {}, F16, F32, F32, F16, F32, 65536),
        ("O3", {}, F16, F16, F16, F16, F32, 1),
        ("O1", dict(half_dtype=BF16, cast_model_outputs=BF16), F32, F32, F32, BF16, BF16, 1),
        ("O2", dict(half_dtype=BF16), BF16, F32, F32, BF16, F32, 1),
        ("O2", dict(cast_model_type=BF16, cast_model_outputs=BF16), BF16, F32, F32, BF16, BF16, 65536),
        ("O2", dict(cast_model_type=False, loss_scale="4"), F32, F32, F32, F32, F32, 4),
        ("O2", dict(keep_batchnorm_fp32="False", master_weights=False), F16, F16, F16, F16, F32, 65536),
        ("O3", dict(keep_batchnorm_fp32=True, master_weights=True), F16, F32, F32, F16, F32, 1),
    ],
)
def test_dtypes_of_each_level(device, level, options, linear, batch_norm, master, inside, output, scale):
    reference, x, seen = network().to(device), torch.randn(8, 2, device=device), []
    want = copy.deepcopy(reference).double()(x.double())
    model, optimizer = start(device, level, model=reference, max_loss_scale=2.0**24, **options)
    model[0].register_forward_hook(lambda module, args, result: seen.append(result.dtype))
    result = model(x)
    optimizer._amp_lazy_init()
    assert model is reference and scales() == [scale]
    assert (model[0].weight.dtype, model[1].weight.dtype, model[2].weight.dtype) == (linear, batch_norm, linear)
    assert (next(amp.master_params(optimizer)).dtype, seen[0], result.dtype) == (master, inside, output)
    assert (result - want).norm() / want.norm() < 8 * torch.finfo(inside).eps
    assert model.state_dict()["0.weight"].dtype is master


@pytest.mark.parametrize("enabled", [True, False])
def test_it_returns_what_it_was_given(enabled):
    def call(models, optimizers=None):
        return amp.initialize(models, optimizers, enabled, "O0", verbosity=0)

    model = Weights()
    first, second = (torch.optim.SGD(model.parameters(), 1) for _ in range(2))
    assert [call(model), call([model]), call((model,), [])] == [model, [model], ((model,), [])]
    assert [call(model, first), call([model], [second])] == [(model, first), ([model], [second])]
    assert hasattr(first, "_amp_stash") == enabled


def test_disabled_amp_passes_everything_through(capsys):
    start("cpu", "O1")
    model, optimizer = start("cpu", "nonsense", enabled=False, verbosity=1)
    loss = model(1.0)
    with amp.scale_loss(loss, optimizer) as scaled:
        assert scaled is loss
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0, "unskipped": 1}})
    assert (amp.state_dict(), casts_are_on(), capsys.readouterr().out) == ({}, False, "")


def test_the_report(capsys):
    start("cpu", "O2", loss_scale=2, verbosity=1)
    lines = capsys.readouterr().out.splitlines()
    assert lines[:4] == [
        "Selected optimization level O2:  FP16 training with FP32 batchnorm and FP32 master weights.",
        "",
        "Defaults for this optimization level are:",
        "enabled                : True",
    ]
    assert (len(lines), lines[9], lines[-1]) == (19, "loss_scale             : dynamic", "loss_scale             : 2.0")


@pytest.mark.parametrize(
    "change, error, message",
    [
        (lambda m, o: dict(opt_level="01"), RuntimeError, "Unexpected optimization level 01"),
        (lambda m, o: dict(opt_level="O1", cast_model_type=F16), RuntimeError, "cast_model_type"),
        (lambda m, o: dict(opt_level="O1", master_weights=False), RuntimeError, "master_weights"),
        (lambda m, o: dict(opt_level="O1", keep_batchnorm_fp32=True), RuntimeError, "keep_batchnorm_fp32"),
        (lambda m, o: dict(patch_torch_functions=True), RuntimeError, "patch_torch_functions"),
        (lambda m, o: dict(keep_batchnorm_fp32="yes"), AssertionError, "keep_batchnorm_fp32"),
        (lambda m, o: dict(loss_scale=0), ValueError, "loss_scale"),
        (lambda m, o: dict(half_dtype=F32), ValueError, "half_dtype"),
        (lambda m, o: dict(cast_model_outputs="half"), TypeError, "cast_model_outputs"),
        (lambda m, o: dict(models=[m, "model"]), TypeError, "models must be"),
        (lambda m, o: dict(models=[m, nn.DataParallel(Weights())]), RuntimeError, "Incoming model is an instance of"),
        (lambda m, o: dict(models=[m, Weights().half()]), RuntimeError, "Found param first with type torch.HalfTensor"),
        (lambda m, o: dict(optimizers=[o, 3]), TypeError, "optimizers must be"),
        (lambda m, o: dict(optimizers=[o, o]), RuntimeError, "only be passed through amp.initialize once"),
        (lambda m, o: dict(optimizers=fp16_utils.FP16_Optimizer(o, verbose=False)), RuntimeError, "FP16_Optimizer"),
    ],
)
def test_a_refused_call_changes_nothing(change, error, message):
    start("cpu", "O1")
    properties, model = _amp_state.opt_properties, Weights()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    with pytest.raises(error, match=message):
        amp.initialize(**{"models": model, "optimizers": optimizer, "opt_level": "O2", **change(model, optimizer)})
    assert model.first.dtype is F32 and "forward" not in vars(model) and not hasattr(optimizer, "_amp_stash")
    assert _amp_state.opt_properties is properties and casts_are_on()


def test_hard_override_turns_errors_into_warnings(capsys):
    _amp_state.hard_override = True
    start("cpu", "O1", master_weights=True)
    assert capsys.readouterr().out.startswith("Warning:  ") and _amp_state.opt_properties.master_weights


def test_a_second_call_replaces_the_first_and_deinitialize_restores_torch():
    owners = (torch, torch.Tensor, nn.functional, nn.LSTM, nn.RNNBase)
    model, optimizer = start("cpu", "O0")
    before = [dict(vars(owner)) for owner in owners]
    for level, expected in [("O1", True), ("O1", True), ("O2", False), ("O1", True)]:
        start("cpu", level)
        assert casts_are_on() == expected
    with pytest.raises(RuntimeError, match="only be passed through amp.initialize once"):
        amp.initialize(model, optimizer)
    amp.initialize(model, opt_level="O1", verbosity=0)
    assert "forward" not in vars(model)
    amp.deinitialize()
    assert [dict(vars(owner)) for owner in owners] == before and not hasattr(amp._amp_state, "opt_properties")


def test_allow_banned_reaches_the_casts():
    start("cpu", "O1", allow_banned=True)
    half = torch.full((1,), 0.5, dtype=F16)
    assert_same(nn.functional.binary_cross_entropy(half, half), -torch.tensor(0.5).log())


@needs_torchscript
def test_a_scripted_model_gets_its_casts():
    model = amp.initialize(torch.jit.script(nn.Linear(1, 1)), opt_level="O2", half_dtype=BF16, verbosity=0)
    assert (model.weight.dtype, model(torch.ones(1, 1)).dtype) == (BF16, F32)


def test_a_gpu_run_leaves_cpu_tensors_alone(gpu):
    start(gpu, "O1")
    assert casts_are_on(gpu) and not casts_are_on("cpu")


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_old_models_and_optimizers_are_freed_at_once(level):
    start("cpu", level)  # the first optimizer of a process is held by torch's lazy imports
    gc.disable()
    try:
        model, optimizer = start("cpu", level)
        backward(model(1.0), optimizer)
        optimizer.step()
        watched = [weakref.ref(x) for x in (model, optimizer, model.first, next(amp.master_params(optimizer)))]
        del model, optimizer
        assert [reference() for reference in watched] == [None] * 4
    finally:
        gc.enable()


class Echo(nn.Module):
    def forward(self, value, *, keyword=None):
        self.seen = (value, keyword)
        return value


class Images:
    def __init__(self, dtype=F32):
        self.dtype = dtype

    def to(self, dtype):
        return Images(dtype)


def test_only_floating_tensors_and_batch_objects_are_cast():
    pair, model = collections.namedtuple("Pair", "x rest"), amp.initialize(Echo(), opt_level="O2", verbosity=0)
    rest = ["text", range(3), torch.ones(1, dtype=torch.int64), None, Weights()]
    result = model.forward(collections.OrderedDict(k=pair(torch.ones(1), rest)), keyword=Images())
    assert (model.seen[0]["k"].x.dtype, model.seen[1].dtype, rest[-1].first.dtype) == (F16, F16, F32)
    assert (type(result), type(result["k"]), result["k"].x.dtype) == (collections.OrderedDict, pair, F32)
    assert result["k"].rest is rest
    assert list(inspect.signature(model.forward).parameters) == ["value", "keyword"]


def replicate(model):
    """As DataParallel does for each GPU."""
    replica = model._replicate_for_data_parallel()
    replica.first, replica.second = model.first.detach().clone(), model.second.detach().clone()
    return replica


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), replicate])
def test_copies_run_their_own_weights(clone):
    model, _ = start("cpu", "O2")
    twin = clone(model)
    twin.first.data.zero_()
    assert model(1.0).item() == 2
    del model
    result = twin(torch.tensor(1 + 2.0**-20), torch.tensor(1 + 2.0**-20))  # still cast to float16 on the way in
    assert_same(result, torch.tensor(2.0))


@needs_torch(2, 0)
def test_an_o2_model_compiles():
    model, _ = start("cpu", "O2", model=network(), half_dtype=F16 if TORCH >= (2, 3) else BF16)
    x = torch.randn(4, 2)
    assert_same(torch.compile(model, backend="eager", fullgraph=TORCH >= (2, 5))(x), model(x))


class Extra(Weights):
    def get_extra_state(self):
        return {"note": 1}

    def set_extra_state(self, state):
        assert state == {"note": 1}


def test_the_state_dict_holds_masters_and_else_the_weights_themselves():
    inner, sibling = Extra(), Weights().half()
    inner.tied, inner.second.requires_grad = inner.first, False
    _, optimizer = start("cpu", "O2", model=inner)
    saved = nn.ModuleDict({"a": sibling, "b": inner, "c": copy.deepcopy(inner)}).state_dict()
    optimizer.zero_grad()
    addresses = {"a.first": sibling.first, "b.second": inner.second, "b.first": next(amp.master_params(optimizer))}
    assert {key: saved[key].data_ptr() for key in addresses} == {key: t.data_ptr() for key, t in addresses.items()}
    assert (saved["b.tied"].data_ptr(), saved["c.first"].dtype) == (saved["b.first"].data_ptr(), F16)
    assert saved["b._extra_state"] == {"note": 1} and inner.state_dict(keep_vars=True)["first"] is inner.first
    torch.save(inner, io.BytesIO())


def test_casts_spare_complex_weights_and_running_statistics():
    model = nn.Sequential(nn.BatchNorm1d(1, affine=False), nn.InstanceNorm1d(1, track_running_stats=True))
    model.gain = nn.Parameter(torch.tensor([1 + 2j]))
    for level in ("O0", "O3", "O2"):
        assert amp.initialize(model, opt_level=level, verbosity=0).gain.item() == 1 + 2j
    assert model[0].running_var.dtype is model[1].running_var.dtype is F32


class Record(collections.abc.MutableMapping):
    def __init__(self, **fields):
        self.fields = fields

    __getitem__, __setitem__, __delitem__, __iter__, __len__ = (
        lambda self, *args, name=name: getattr(self.fields, f"__{name}__")(*args)
        for name in ("getitem", "setitem", "delitem", "iter", "len")
    )


class Labelled(list):
    def to(self, dtype):
        return Labelled([self[0].to(dtype), self[1]])


def test_the_walk_changes_nothing_of_the_callers():
    model, x = amp.initialize(Echo(), opt_level="O2", verbosity=0), torch.tensor([1e5])
    record, tree = Record(x=x), {"x": x, "children": []}
    tree["children"].append({"parent": tree})
    model((record, tree, Labelled([x, x]), nn.utils.rnn.pack_sequence([torch.arange(2)])))
    (seen_record, seen_tree, labelled, packed), _ = model.seen
    assert record["x"] is tree["x"] is x and tree["children"][0]["parent"] is tree
    assert (type(seen_record), seen_record["x"].dtype, seen_tree["x"].dtype) == (Record, F16, F16)
    assert seen_tree["children"][0]["parent"] is seen_tree
    assert [tensor.dtype for tensor in (*labelled, packed.data)] == [F16, F32, torch.int64]


def test_private_names_that_clients_use():
    model, optimizer = start("cpu", "O2", model=network())
    stash, weight = optimizer._amp_stash, model[0].weight
    assert not stash.lazy_init_called and next(amp.master_params(optimizer)) is weight
    optimizer._amp_lazy_init()
    master = next(amp.master_params(optimizer))
    assert stash.fp16_groups[0][0] is stash.all_fp16_params[0] is weight
    assert stash.fp32_from_fp16_groups[0][0] is stash.all_fp32_from_fp16_params[0] is master
    assert stash.fp32_from_fp32_groups[0][0] is stash.all_fp32_from_fp32_params[0] is model[1].weight
    optimizer._prepare_amp_backward()
    assert stash.all_fp16_grad_stash == [None] * 4
    weight.grad = torch.full_like(weight, 2048.0)
    optimizer._post_amp_backward(amp._amp_state.loss_scalers[0])
    master.data.fill_(3.0)
    optimizer._master_params_to_model_params()
    assert (master.grad[0, 0].item(), weight[0, 0].item()) == (2, 3)
    assert not hasattr(start("cpu", "O1")[1]._amp_stash, "fp32_from_fp16_groups")
    assert {"state_dict", "load_state_dict"} <= set(vars(amp)) and amp.__path__
