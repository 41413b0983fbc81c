"""One step of each kind of layer, with torch's formulas and order of gates."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from apex.RNN.RNNBackend import RNNCell


def _preactivation(
    input: Tensor, hidden: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> Tensor:
    return functional.linear(input, w_ih, b_ih) + functional.linear(hidden, w_hh, b_hh)


def RNNReLUCell(*operands: Any, **biases: Any) -> Tensor:
    return _preactivation(*operands, **biases).relu()


def RNNTanhCell(*operands: Any, **biases: Any) -> Tensor:
    return _preactivation(*operands, **biases).tanh()


def GRUCell(*operands: Any, **biases: Any) -> Tensor:
    return torch._VF.gru_cell(*operands, **biases)  # type: ignore[attr-defined]


def LSTMCell(input: Tensor, hidden: Sequence[Tensor], *weights: Any, **biases: Any) -> tuple[Tensor, Tensor]:
    """Unlike torch's, it takes a projected first state."""
    admit, keep, candidate, show = _preactivation(input, hidden[0], *weights, **biases).chunk(4, 1)
    memory = keep.sigmoid() * hidden[1] + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * memory.tanh(), memory


def mLSTMCell(
    input: Tensor, hidden: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, w_mih: Tensor, w_mhh: Tensor,
    b_ih: Tensor | None = None, b_hh: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    product = functional.linear(input, w_mih) * functional.linear(hidden[0], w_mhh)
    return LSTMCell(input, (product, hidden[1]), w_ih, w_hh, b_ih, b_hh)


class mLSTMRNNCell(RNNCell):
    """The multiplicative LSTM, whose recurrent input is (x @ w_mih^T) * (h @ w_mhh^T)."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = False, output_size: int | None = None) -> None:
        super().__init__(4, input_size, hidden_size, mLSTMCell, 2, bias, output_size)
        self.w_mih = nn.Parameter(torch.empty(self.output_size, input_size))
        self.w_mhh = nn.Parameter(torch.empty(self.output_size, self.output_size))
        self.reset_parameters()

    def new_like(self, new_input_size: int | None = None) -> RNNCell:
        return type(self)(new_input_size or self.input_size, self.hidden_size, self.bias, self.output_size)

    def _advance(self, input: Tensor, hidden: Any) -> Any:
        return self.cell(input, hidden, self.w_ih, self.w_hh, self.w_mih, self.w_mhh, b_ih=self.b_ih, b_hh=self.b_hh)
