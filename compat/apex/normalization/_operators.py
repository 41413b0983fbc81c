"""The signatures of `torch.ops.apex`. Each decomposes into our operators, which bring autograd and fake tensors."""

from __future__ import annotations

from typing import Any

import torch

from apex.normalization import _explicit as explicit
from apogee._runtime.versions import HAS_CUSTOM_OPS

_TYPES = {"normalized_shape": "SymInt[]", "eps": "float", "mean": "Tensor?"}


def _define(name: str, arguments: str, results: int) -> Any:
    names = [*arguments.split(), "memory_efficient"]
    rms = "rms" in name

    def run(*values: Any) -> Any:
        given: dict[str, Any] = {
            "weight": None,
            "bias": None,
            "mean": None,
            "memory_efficient": False,
            **dict(zip(names, values)),
        }
        parameters, shape = (given["weight"], given["bias"]), given["normalized_shape"]
        options = given["eps"], rms, given["memory_efficient"]
        if name.endswith("fwd"):
            return explicit.differentiable_forward(given["input"], *parameters, shape, *options)
        tensors = given["grad_output"], given["mean"], given["invvar"], given["input_or_output"]
        gradients = explicit.backward(*tensors, shape, *parameters, *options, registered=True)
        return tuple(gradients) if results > 1 else gradients[0]

    signature = ", ".join(f"{_TYPES.get(each, 'Tensor')} {each}" for each in names[:-1])
    _library.define(f"{name}({signature}, bool memory_efficient=False) -> ({', '.join(['Tensor'] * results)})")
    _library.impl(name, run, "CompositeImplicitAutograd")
    return getattr(torch.ops.apex, name).default


if HAS_CUSTOM_OPS:
    _library = torch.library.Library("apex", "FRAGMENT")
    fused_layer_norm_affine_fwd = _define("fused_layer_norm_affine_fwd", "input weight bias normalized_shape eps", 3)
    fused_layer_norm_affine_bwd = _define(
        "fused_layer_norm_affine_bwd", "grad_output mean invvar input_or_output normalized_shape weight bias eps", 3
    )
    fused_layer_norm_fwd = _define("fused_layer_norm_fwd", "input normalized_shape eps", 3)
    fused_layer_norm_bwd = _define(
        "fused_layer_norm_bwd", "grad_output mean invvar input_or_output normalized_shape eps", 1
    )
    fused_rms_norm_affine_fwd = _define("fused_rms_norm_affine_fwd", "input weight normalized_shape eps", 2)
    fused_rms_norm_affine_bwd = _define(
        "fused_rms_norm_affine_bwd", "grad_output invvar input_or_output normalized_shape weight eps", 2
    )
    fused_rms_norm_fwd = _define("fused_rms_norm_fwd", "input normalized_shape eps", 2)
    fused_rms_norm_bwd = _define("fused_rms_norm_bwd", "grad_output invvar input_or_output normalized_shape eps", 1)
