"""The parameter shapes of well-known models."""

from __future__ import annotations

from typing import List, Tuple

Shapes = List[Tuple[int, ...]]


def resnet50() -> Shapes:
    def convolution(inputs: int, outputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]  # with its batch norm

    shapes, inputs = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(inputs, width, 1) + convolution(width, width, 3) + convolution(width, 4 * width, 1)
            shapes += convolution(inputs, 4 * width, 1) if block == 0 else []
            inputs = 4 * width
    return [*shapes, (1000, inputs), (1000,)]


def gpt2(width: int, layers: int) -> Shapes:
    def linear(inputs: int, outputs: int) -> Shapes:
        return [(inputs, outputs), (outputs,)]

    norm: Shapes = [(width,), (width,)]
    attention = norm + linear(width, 3 * width) + linear(width, width)
    mlp = norm + linear(width, 4 * width) + linear(4 * width, width)
    return [(50257, width), (1024, width), *(attention + mlp) * layers, *norm]


PARAMETER_LISTS: dict[str, Shapes] = {
    "resnet50": resnet50(),
    "gpt2-124M": gpt2(768, 12),
    "gpt2-1.5B": gpt2(1600, 48),
    "2000-small": [(8, 1024)] * 2000,
}
