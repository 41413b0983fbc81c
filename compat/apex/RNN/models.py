"""The five kinds of recurrent network. They take the same arguments."""

from __future__ import annotations

from typing import Any, Callable, Union

from apex.RNN import cells
from apex.RNN.RNNBackend import RNNCell, bidirectionalRNN, stackedRNN

Network = Union[stackedRNN, bidirectionalRNN]


def _factory(name: str, make_cell: Callable[[int, int, bool, Any], RNNCell]) -> Callable[..., Network]:
    def build(
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
        output_size: int | None = None,
    ) -> Network:
        """Layers that keep their state between calls. With an `output_size`, each projects its output to that."""
        kind = bidirectionalRNN if bidirectional else stackedRNN
        return kind(make_cell(input_size, hidden_size, bias, output_size), num_layers, dropout, batch_first=batch_first)

    build.__name__ = build.__qualname__ = name
    return build


def _cell(gates: int, step: Callable[..., Any], states: int) -> Callable[[int, int, bool, Any], RNNCell]:
    def make(input_size: int, hidden_size: int, bias: bool, output_size: int | None) -> RNNCell:
        if step is cells.GRUCell and output_size not in (None, hidden_size):
            raise ValueError(f"A GRU mixes its output into its state, so output_size must be {hidden_size}.")
        return RNNCell(gates, input_size, hidden_size, step, states, bias, output_size)

    return make


LSTM = _factory("LSTM", _cell(4, cells.LSTMCell, 2))
GRU = _factory("GRU", _cell(3, cells.GRUCell, 1))
ReLU = _factory("ReLU", _cell(1, cells.RNNReLUCell, 1))
Tanh = _factory("Tanh", _cell(1, cells.RNNTanhCell, 1))
mLSTM = _factory("mLSTM", cells.mLSTMRNNCell)
