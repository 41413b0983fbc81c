"""Recurrent layers that keep their hidden state from one call to the next."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


def _require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be at least 1, not {size}.")


class RNNCell(nn.Module):
    """One layer's weights and state.

    Args:
        cell: `cell(input, hidden, w_ih, w_hh, b_ih=, b_hh=)` gives the next `hidden`: a tensor, or several.
        output_size: if it differs from `hidden_size`, `w_ho` projects the first state to it.
    """

    def __init__(
        self,
        gate_multiplier: int,
        input_size: int,
        hidden_size: int,
        cell: Callable[..., Any],
        n_hidden_states: int = 2,
        bias: bool = False,
        output_size: int | None = None,
    ) -> None:
        super().__init__()
        output_size = hidden_size if output_size is None else output_size
        _require_positive(input_size=input_size, hidden_size=hidden_size, output_size=output_size)
        self.gate_multiplier, self.gate_size, self.cell = gate_multiplier, gate_multiplier * hidden_size, cell
        self.input_size, self.hidden_size, self.output_size = input_size, hidden_size, output_size
        self.n_hidden_states, self.bias = n_hidden_states, bias
        self.w_ih = nn.Parameter(torch.empty(self.gate_size, input_size))
        self.w_hh = nn.Parameter(torch.empty(self.gate_size, output_size))
        if output_size != hidden_size:
            self.w_ho = nn.Parameter(torch.empty(output_size, hidden_size))
        self.b_ih, self.b_hh = (nn.Parameter(torch.empty(self.gate_size)) if bias else None for _ in range(2))
        self.hidden: list[Any] = [None] * n_hidden_states
        self.reset_parameters()

    def new_like(self, new_input_size: int | None = None) -> RNNCell:
        sizes = (self.gate_multiplier, new_input_size or self.input_size, self.hidden_size)
        return type(self)(*sizes, self.cell, self.n_hidden_states, self.bias, self.output_size)

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for param in self.parameters():
            nn.init.uniform_(param, -bound, bound)

    def init_hidden(self, bsz: int) -> None:
        """Start from zeros, unless there is a state for this batch size."""
        like = next(self.parameters())
        for index, state in enumerate(self.hidden):
            if state is None or len(state) != bsz:
                self.hidden[index] = like.new_zeros(bsz, self.hidden_size if index else self.output_size)
            else:  # the layer may have moved
                self.hidden[index] = state.to(like.device, like.dtype)

    def reset_hidden(self, bsz: int) -> None:
        self.hidden = [None] * self.n_hidden_states
        self.init_hidden(bsz)

    init_inference = reset_hidden

    def detach_hidden(self) -> None:
        if any(state is None for state in self.hidden):
            raise RuntimeError("There is no hidden state to detach before the first call, or init_hidden.")
        self.hidden = [state.detach() for state in self.hidden]

    def _advance(self, input: Tensor, hidden: Any) -> Any:
        return self.cell(input, hidden, self.w_ih, self.w_hh, b_ih=self.b_ih, b_hh=self.b_hh)

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        """One step on [batch, feature]. Returns the states, of which the first is the output."""
        self.init_hidden(len(input))
        is_single = self.n_hidden_states == 1
        result = self._advance(input, self.hidden[0] if is_single else self.hidden)
        self.hidden = [result] if is_single else list(result)
        if self.output_size != self.hidden_size:
            self.hidden[0] = functional.linear(self.hidden[0], self.w_ho)
        return tuple(self.hidden)


class _Layers(nn.Module):
    """It passes the calls that concern the state or the weights on to its parts."""

    rnns: Any

    def init_hidden(self, bsz: int) -> None:
        for rnn in self.rnns:
            rnn.init_hidden(bsz)

    def reset_hidden(self, bsz: int) -> None:
        for rnn in self.rnns:
            rnn.reset_hidden(bsz)

    init_inference = reset_hidden

    def detach_hidden(self) -> None:
        for rnn in self.rnns:
            rnn.detach_hidden()

    def reset_parameters(self) -> None:
        for rnn in self.rnns:
            rnn.reset_parameters()


class stackedRNN(_Layers):
    """`inputRNN` and more layers like it, or a list of all the layers. Dropout falls between them."""

    batch_first = False

    def __init__(
        self,
        inputRNN: RNNCell | Sequence[RNNCell],
        num_layers: int = 1,
        dropout: float = 0,
        *,
        batch_first: bool = False,
    ) -> None:
        super().__init__()
        _require_positive(num_layers=num_layers)
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be between 0 and 1, not {dropout}.")
        if isinstance(inputRNN, RNNCell):
            inputRNN = [inputRNN, *(inputRNN.new_like(inputRNN.output_size) for _ in range(num_layers - 1))]
        if len(inputRNN) != num_layers:
            raise ValueError(f"num_layers is {num_layers}, but the list has {len(inputRNN)} cells.")
        self.rnns, self.nLayers = nn.ModuleList(inputRNN), num_layers
        self.dropout, self.batch_first = dropout, batch_first

    def forward(
        self, input: Tensor, collect_hidden: bool = False, reverse: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """The output, and each state as [layer, batch, feature]. `collect_hidden` puts the steps before those."""
        time, width = int(self.batch_first), self.rnns[0].input_size
        if input.dim() != 3 or input.shape[2] != width or input.shape[time] == 0:
            form = "batch, step" if self.batch_first else "step, batch"
            raise RuntimeError(f"The input must be [{form}, {width}] with at least one step, not {list(input.shape)}.")
        inputs, direction = input.unbind(time), -1 if reverse else 1
        outputs, collected = [], []
        for x in inputs[::direction]:
            layers = []
            for index, rnn in enumerate(self.rnns):
                layers.append(rnn(functional.dropout(x, self.dropout, self.training) if index and self.dropout else x))
                x = layers[-1][0]
            outputs.append(x)
            if collect_hidden or len(outputs) == len(inputs):
                collected.append([torch.stack(state) for state in zip(*layers)])
        hiddens = [torch.stack(state) for state in zip(*collected[::direction])] if collect_hidden else collected[0]
        return torch.stack(outputs[::direction], time), hiddens


class bidirectionalRNN(_Layers):
    """Two independent stacks, one for each direction, whose results are joined along the features."""

    def __init__(
        self, inputRNN: RNNCell, num_layers: int = 1, dropout: float = 0, *, batch_first: bool = False
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.fwd = stackedRNN(inputRNN, num_layers, dropout, batch_first=batch_first)
        self.bckwrd = stackedRNN(inputRNN.new_like(), num_layers, dropout, batch_first=batch_first)
        self.rnns = nn.ModuleList([self.fwd, self.bckwrd])

    def forward(self, input: Tensor, collect_hidden: bool = False) -> tuple[Tensor, list[Tensor]]:
        ahead, ahead_hiddens = self.fwd(input, collect_hidden)
        back, back_hiddens = self.bckwrd(input, collect_hidden, reverse=True)
        return torch.cat([ahead, back], -1), [torch.cat(pair, -1) for pair in zip(ahead_hiddens, back_hiddens)]
