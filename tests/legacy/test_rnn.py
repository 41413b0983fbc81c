"""`apex.RNN` against torch's recurrent layers in float64."""

import functools
import pickle

import pytest
import torch
from torch import nn

from apex import RNN
from support.compare import F64, assert_rounded, exact
from support.machine import DEVICES

TORCHS = dict(LSTM=nn.LSTM, GRU=nn.GRU, Tanh=nn.RNN, ReLU=functools.partial(nn.RNN, nonlinearity="relu"))
NAMES = dict(w_ih="weight_ih", w_hh="weight_hh", b_ih="bias_ih", b_hh="bias_hh", w_ho="weight_hr")


def twin_of(stack, name, **options):
    twin = TORCHS[name](3, 4, 2, **options).double()
    parts = [(key.split("."), value) for key, value in stack.state_dict().items()]
    twin.load_state_dict({f"{NAMES[kind]}_l{layer}": value for (_, layer, kind), value in parts})
    return twin


def as_list(states):
    return list(states) if isinstance(states, tuple) else [states]


@DEVICES
@pytest.mark.parametrize("name, size", [*((name, None) for name in TORCHS), ("LSTM", 2)])
def test_two_calls_are_one_call_of_torchs_layer(place, name, size):
    model = getattr(RNN, name)(3, 4, 2, batch_first=True, output_size=size).to(place, F64)
    twin = twin_of(model, name, batch_first=True, **({"proj_size": size} if size else {}))
    x = torch.randn(2, 5, 3, dtype=F64)
    (head, _), (tail, states) = model(x[:, :2].to(place)), model(x[:, 2:].to(place))
    y, (wanted, wanted_states) = torch.cat([head, tail], 1), twin(x)
    for each in (y, wanted):
        each.square().sum().backward()
    pairs = [(y, wanted), *zip(states, as_list(wanted_states)), (model.rnns[0].w_hh.grad, twin.weight_hh_l0.grad)]
    for got, want in pairs:
        assert_rounded(got, exact(want))


def test_the_two_directions_with_each_steps_states():
    model, x = RNN.GRU(3, 4, 2, bidirectional=True).double(), torch.randn(5, 2, 3, dtype=F64)
    ahead, back = twin_of(model.fwd, "GRU"), twin_of(model.bckwrd, "GRU")
    y, (last,) = model(x)
    assert_rounded(y, exact(torch.cat([ahead(x)[0], back(x.flip(0))[0].flip(0)], 2)))
    assert_rounded(last, exact(torch.cat([ahead(x)[1], back(x.flip(0))[1]], 2)))
    model.detach_hidden()
    model.init_inference(2)
    _, (steps,) = pickle.loads(pickle.dumps(model))(x, collect_hidden=True)
    assert_rounded(steps[1], exact(torch.cat([ahead(x[:2])[1], back(x[1:].flip(0))[1]], 2)))


def test_the_multiplicative_lstm():
    model, x = RNN.mLSTM(3, 4, 1).double(), torch.randn(3, 2, 3, dtype=F64)
    cell, twin = model.rnns[0], nn.LSTMCell(3, 4).double()
    twin.load_state_dict({NAMES[key]: value for key, value in cell.state_dict().items() if key in NAMES})
    h = c = torch.zeros(2, 4, dtype=F64)
    for step in x:
        h, c = twin(step, ((step @ cell.w_mih.t()) * (h @ cell.w_mhh.t()), c))
    assert_rounded(model(x)[0][-1], exact(h))


@torch.no_grad()
def test_dropout_falls_between_the_layers_in_training():
    model, x = RNN.Tanh(3, 4, 2, bias=False, dropout=1.0), torch.randn(2, 2, 3)
    y, (states,) = model(x)
    assert not y.any() and states[0].all() and model.eval()(x)[0].all()


def test_the_state_follows_a_model_that_moves():
    model, x = RNN.LSTM(3, 4, 1), torch.randn(2, 2, 3)
    model(x)
    assert model.double()(x.double())[0].dtype is F64


def test_bad_input():
    with pytest.raises(ValueError, match="output_size must be 4"):
        RNN.GRU(3, 4, 1, output_size=2)
    with pytest.raises(ValueError, match="num_layers"):
        RNN.LSTM(3, 4, 0)
    for shape in [(2, 3), (0, 2, 3), (2, 2, 5)]:
        with pytest.raises(RuntimeError, match=r"must be \[step, batch, 3\]"):
            RNN.LSTM(3, 4, 1)(torch.zeros(shape))
