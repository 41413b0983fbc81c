import copy
import io
import pickle

import pytest
import torch
from torch import nn

from apex import amp
from apex.fp16_utils import FP16_Optimizer
from apex.optimizers import FusedAdam

INF = float("inf")


def make(device, dtype=torch.float16, inner=torch.optim.SGD, lr=0.5, scale=8.0, **dynamic):
    """A 16-bit and a float32 parameter of ones. Any further option makes the scale dynamic."""
    params = nn.ParameterList(nn.Parameter(torch.ones(2, dtype=d, device=device)) for d in (dtype, torch.float32))
    arguments = dict(init_scale=scale, **dynamic)
    return params, FP16_Optimizer(inner(params.parameters(), lr=lr), scale, bool(dynamic), arguments, verbose=False)


def loss_of(params, slope=1.0):
    return sum(param.float().sum() for param in params) * slope


def firsts(tensors):
    return [None if tensor is None else tensor[0].item() for tensor in tensors]


def grads(optimizer):
    return firsts(optimizer.inspect_master_grad_data()[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_masters_gather_steps_too_small_for_the_model(device, dtype, capsys):
    params, optimizer = make(device, dtype, lr=2**-13)
    for _ in range(32):
        optimizer.zero_grad()
        optimizer.backward(loss_of(params))
        optimizer.step()
    assert firsts(params) == [1 - 2**-8] * 2 and params[0].dtype == dtype
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("update", [True, False])
@pytest.mark.parametrize("dynamic", [{}, {"scale_window": 1}])
def test_repeated_backward_divides_each_gradient_once(device, dynamic, update):
    params, optimizer = make(device, **dynamic)
    optimizer.backward(loss_of(params, 1), update)
    optimizer.backward(loss_of(params, 2), update)
    optimizer.backward(loss_of(params, 4))
    assert grads(optimizer) == [7, 7]


def test_scaling_the_loss_by_hand(device):
    params, optimizer = make(device)
    loss_of(params, 3 * optimizer.loss_scale).backward()
    optimizer.update_master_grads()
    assert grads(optimizer) == [3, 3]


@pytest.mark.parametrize("used", [0, 1])
def test_a_kind_of_parameter_without_gradients_stays(device, used):
    params, optimizer = make(device, scale_window=9)
    optimizer.backward(loss_of(params))
    optimizer.step()
    for param in params:
        param.grad = None
    optimizer.backward(loss_of([params[used]]))
    optimizer.step()
    assert grads(optimizer)[1 - used] is None
    assert (params[used][0].item(), params[1 - used][0].item()) == (0, 0.5)


@pytest.mark.parametrize("bad", [0, 1])
def test_overflow_skips_one_step(device, bad, capsys):
    params, optimizer = make(device, scale_window=9)
    optimizer.backward(loss_of(params) + loss_of([params[bad]], INF))
    assert optimizer.clip_master_grads(1) == -1 and optimizer.inspect_master_grad_data() is None
    assert optimizer.step() is None and firsts(params) == [1, 1]
    assert "Gradient overflow.  Skipping step, reducing loss scale to 4.0\n" in capsys.readouterr().out
    optimizer.zero_grad()
    optimizer.backward(loss_of(params))
    optimizer.step()
    assert firsts(params) == [0.5, 0.5]


def test_clipping_and_zeroing(device):
    params, optimizer = make(device)
    optimizer.backward(loss_of(params, 3))
    assert float(optimizer.clip_master_grads(1)) == pytest.approx(6)
    assert grads(optimizer) == pytest.approx([0.5, 0.5])
    optimizer.zero_grad()
    assert grads(optimizer) == firsts(p.grad for p in params) == [0, 0]
    optimizer.zero_grad(set_to_none=True)
    assert grads(optimizer) == [p.grad for p in params] == [None, None]


def closure_for(optimizer, loss):
    def closure():
        optimizer.zero_grad()
        value = loss()
        optimizer.backward(value)
        return value.detach()

    return closure


def test_closure_sees_fresh_weights_and_repeats_on_overflow(device, capsys):
    params, optimizer = make(device, inner=torch.optim.LBFGS, lr=1, scale=2.0**15, scale_window=99)
    first = optimizer.step(closure_for(optimizer, lambda: sum((p.float() - 3).square().sum() for p in params)))
    assert first.item() == 16 and firsts(params) == [3, 3]
    assert "OVERFLOW within closure! Skipping step, reducing loss scale to 8192.0\n" in capsys.readouterr().out


def test_closure_that_always_overflows_raises(device):
    params, optimizer = make(device, min_loss_scale=2)
    with pytest.warns(RuntimeWarning, match="not the cause"), pytest.raises(RuntimeError, match="no further"):
        optimizer.step(closure_for(optimizer, lambda: loss_of(params, INF)))
    assert firsts(params) == [1, 1] and optimizer.loss_scale == 2
    optimizer.step(closure_for(optimizer, lambda: loss_of(params)))
    assert firsts(params) == [0.5, 0.5]


def test_unfrozen_and_added_parameters_get_masters(device):
    params = [nn.Parameter(torch.ones(2, dtype=torch.float16, device=device), i > 0) for i in range(3)]
    optimizer = FP16_Optimizer(torch.optim.SGD(params[:2], 0.5), 8.0, verbose=False)
    params[0].requires_grad_()
    optimizer.optimizer.add_param_group({"params": params[2:]})
    optimizer.backward(loss_of(params))
    optimizer.step()
    assert firsts(params) == [0.5] * 3
    assert list(map(id, optimizer.all_fp16_params)) == list(map(id, params))


def test_sparse_gradients_stay_sparse(device, mixed_paths):
    weight = nn.Parameter(torch.ones(3, 1, dtype=torch.float16, device=device))
    optimizer = FP16_Optimizer(torch.optim.SGD([weight], 0.5), 8.0, verbose=False)
    for row in (0, 2):
        optimizer.zero_grad()
        weight.grad = torch.sparse_coo_tensor([[row]], [[8.0]], (3, 1)).to(device, torch.float16)
        optimizer.update_master_grads()
        assert optimizer.all_fp32_from_fp16_params[0].grad.is_sparse
        optimizer.step()
    assert weight.flatten().tolist() == [0.5, 1, 0.5]


def test_existing_state_moves_to_the_master(device, capsys):
    weight = nn.Parameter(torch.ones(2, dtype=torch.float16, device=device))
    optimizer = FP16_Optimizer(torch.optim.Adagrad([weight], initial_accumulator_value=3))
    total = optimizer.state[optimizer.param_groups[0]["params"][0]]["sum"]
    assert (len(optimizer.state), total.dtype, total.tolist()) == (1, torch.float32, [3, 3])
    assert len(capsys.readouterr().out.splitlines()) == 2


def test_weights_loaded_into_the_model_replace_the_masters(device):
    params, optimizer = make(device)
    params.load_state_dict({key: torch.full((2,), 5.0) for key in "01"})
    optimizer.backward(loss_of(params))
    optimizer.step()
    assert firsts(params) == [4.5, 4.5]


@pytest.mark.parametrize("inner", [torch.optim.Adam, FusedAdam])
@pytest.mark.parametrize("model_first", [True, False])
def test_resumed_run_equals_one_that_never_stopped(device, inner, model_first):
    def train(params, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            optimizer.backward(sum(p.float().square().sum() for p in params) * 1e-4)  # exp_avg_sq is 0 in float16
            optimizer.step()
        return [t.tolist() for t in (*params, *optimizer.all_fp32_from_fp16_params)], optimizer.loss_scale

    run, resumed = (make(device, inner=inner, lr=0.013, scale_window=2) for _ in range(2))
    train(*run)
    file = io.BytesIO()
    torch.save([part.state_dict() for part in run], file)
    options = dict(weights_only=False) if "weights_only" in torch.load.__code__.co_varnames else {}
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", **options)
    for part, state in list(zip(resumed, saved))[:: 1 if model_first else -1]:
        part.load_state_dict(state)
    assert train(*resumed) == train(*run)


def test_loads_a_scaler_pickled_by_apex(device):
    params, optimizer = make(device)
    scaler = pickle.loads(b"\x80\x02capex.amp.scaler\nLossScaler\n)\x81.")
    vars(scaler).update(dynamic=True, _loss_scale=64.0, _unskipped=1, _scale_seq_len=2, _has_overflow=False)
    vars(scaler).update(_min_loss_scale=None, _max_loss_scale=2.0**24, _overflow_buf=torch.zeros(1, dtype=torch.int32))
    optimizer.load_state_dict({**optimizer.state_dict(), "loss_scaler": scaler, "dynamic_loss_scale": True})
    optimizer.backward(loss_of(params))
    assert (firsts([params[0].grad]), grads(optimizer), optimizer.loss_scale) == ([1], [1, 1], 128)


def test_the_model_sees_the_masters_gradients(device):
    params, optimizer = make(device)
    optimizer.backward(loss_of(params, 5))
    params.zero_grad()
    optimizer.backward(loss_of(params, 3))
    optimizer.update_master_grads()  # for the second time
    assert nn.utils.clip_grad_norm_(params, 3).item() == pytest.approx(6)
    optimizer.step()
    assert firsts(params) == pytest.approx([0.25, 0.25], rel=1e-5)


def test_scaled_gradients_are_not_added_to_unscaled_ones():
    params, optimizer = make("cpu")
    optimizer.backward(loss_of(params))
    loss_of(params, optimizer.loss_scale).backward()
    with pytest.raises(RuntimeError, match="unscaled once"):
        optimizer.update_master_grads()


@pytest.mark.parametrize("which", ["FP16_Optimizer", "wrap_optimizer"])
def test_schedulers_take_the_wrappers(which, recwarn):
    params, optimizer = make("cpu")
    if which == "wrap_optimizer":
        optimizer = amp.init().wrap_optimizer(torch.optim.SGD(params.parameters(), 0.5))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    optimizer.step()
    scheduler.step()
    assert (optimizer.param_groups[0]["lr"], list(recwarn)) == (0.25, [])


def test_bad_input_changes_nothing():
    params = [nn.Parameter(torch.ones(1, dtype=dtype)) for dtype in (torch.float16, torch.float64)]
    inner = torch.optim.SGD(params, 0.1)
    with pytest.raises(TypeError, match="DoubleTensor"):
        FP16_Optimizer(inner)
    with pytest.raises(ValueError, match="positive"):
        FP16_Optimizer(inner, 0)
    assert inner.param_groups[0]["params"][0] is params[0]

    optimizer, saved = make("cpu")[1], make("cpu", lr=9)[1].state_dict()
    for masters in ([[]], [[torch.ones(1)]]):
        with pytest.raises(ValueError, match="fp32_from_fp16"):
            optimizer.load_state_dict({**saved, "fp32_from_fp16": masters})
    assert optimizer.param_groups[0]["lr"] == 0.5
    with pytest.raises(RuntimeError, match="state_dict"):
        copy.deepcopy(optimizer)
