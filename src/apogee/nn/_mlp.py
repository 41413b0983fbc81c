"""A multilayer perceptron that is one node of the autograd graph."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from apogee._ops.dense import mlp_function
from apogee._ops.dense.reference import NONE, RELU, SIGMOID

_ACTIVATIONS = {"none": NONE, "relu": RELU, "sigmoid": SIGMOID}


class MLP(nn.Module):
    """Dense layers, each `activation(x @ weight.T + bias)`. The activation follows every layer, **the last one too**.

    Unlike a stack of `torch.nn.Linear`, it is one node of the autograd graph. The bias and ReLU are part of the matrix
    product, and the activation's backward makes the bias's gradient too. Unlike Apex's, it takes any leading
    dimensions, and `weights` and `biases` are read-only lists of the registered parameters.

    Args:
        mlp_sizes: the input's width, and then that of each layer.
        bias: whether the layers have biases.
        activation: "relu", "sigmoid" or "none".

    Example:
        >>> MLP([4, 8, 2], bias=False, activation="sigmoid")(torch.zeros(1, 4)).shape
        torch.Size([1, 2])
    """

    def __init__(self, mlp_sizes: Sequence[int], bias: bool = True, activation: str = "relu") -> None:
        super().__init__()
        if not isinstance(activation, str) or activation not in _ACTIVATIONS:
            raise TypeError(f"activation is {activation!r}; it must be 'none', 'relu' or 'sigmoid'.")
        if len(mlp_sizes) < 2:
            raise ValueError(f"mlp_sizes is {mlp_sizes!r}; it needs the input's width and at least one more.")
        self.mlp_sizes = list(mlp_sizes)
        self.num_layers = len(mlp_sizes) - 1
        self.bias = 1 if bias else 0
        self.activation = _ACTIVATIONS[activation]
        for index, (width, height) in enumerate(zip(self.mlp_sizes, self.mlp_sizes[1:])):
            self.register_parameter(f"weight_{index}", nn.Parameter(torch.empty(height, width)))
            if bias:
                self.register_parameter(f"bias_{index}", nn.Parameter(torch.empty(height)))
        self.reset_parameters()

    @property
    def weights(self) -> list[Tensor]:
        return self._each_layer("weight")

    @property
    def biases(self) -> list[Tensor]:
        return self._each_layer("bias") if self.bias else []

    def _each_layer(self, kind: str) -> list[Any]:
        # getattr is slow, but alone finds what pruning, parametrizations and DataParallel put in a parameter's place.
        names, registered = [f"{kind}_{index}" for index in range(self.num_layers)], self._parameters
        return [registered[name] if name in registered else getattr(self, name) for name in names]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Apex's pickles hold the two lists, which would keep replaced parameters alive.
        super().__setstate__({key: value for key, value in state.items() if key not in ("weights", "biases")})

    def reset_parameters(self) -> None:
        for weight in self.weights:
            nn.init.normal_(weight, std=math.sqrt(2 / sum(weight.shape)))
        for bias in self.biases:
            nn.init.normal_(bias, std=math.sqrt(1 / len(bias)))

    def forward(self, input: Tensor) -> Tensor:
        return mlp_function(self.bias, self.activation, input, *self.weights, *self.biases)

    def extra_repr(self) -> str:
        return f"MLP sizes: {self.mlp_sizes}, Bias={self.bias}, activation={self.activation}"
