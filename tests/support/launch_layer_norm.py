"""Each regime of the LayerNorm kernels."""

import torch


def launch(device):
    from apogee.kernels import layer_norm

    for width, rms, from_output, dtype in [
        (1000, False, False, torch.bfloat16),
        (128, True, True, torch.float32),
        (8192, False, True, torch.bfloat16),
        (8192, False, True, torch.float32),
        (16384, False, False, torch.float16),
        (12288, False, False, torch.bfloat16),
        (20000, True, False, torch.bfloat16),
        (20000, False, False, torch.float64),
    ]:
        x = torch.randn(3, width, dtype=dtype, device=device)
        weight, bias = x[0].clone(), None if rms else x[1].clone()
        y, mean, invvar = layer_norm.forward(x, weight, bias, 1e-5, rms, dtype, width)
        layer_norm.backward(
            x, y if from_output else x, mean, invvar, weight, bias, 1e-5, rms, from_output, dtype, width
        )
