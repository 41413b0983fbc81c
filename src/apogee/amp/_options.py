"""The four levels, and the overrides on top of them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from apogee.amp._state import warn_or_err

_DISABLED = {
    "enabled": False,
    "opt_level": None,
    "cast_model_type": None,
    "patch_torch_functions": False,
    "keep_batchnorm_fp32": None,
    "master_weights": None,
    "loss_scale": 1.0,
}


class Properties:
    """The options in force, as attributes and in `options`. Assigning one checks it against the level."""

    options: dict[str, Any]

    def __init__(self) -> None:
        vars(self)["options"] = dict(_DISABLED)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("options", ()):
            return self.options[name]
        raise AttributeError(f"'Properties' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _DISABLED:
            vars(self)[name] = value
            return
        value = _parse(name, value)
        if _conflicts(self.opt_level, name, value):
            reason = "O1 casts functions and leaves the model in float32"
            reason = "only O1 casts functions" if name == "patch_torch_functions" else reason
            warn_or_err(f"{name}={value} does not go with opt_level='{self.opt_level}': {reason}.")
        self.options[name] = value

    def lines(self) -> list[str]:
        return [f"{name:22} : {value}" for name, value in self.options.items()]


def _parse(name: str, value: Any) -> Any:
    if name == "keep_batchnorm_fp32":
        if value not in (None, True, False, "True", "False"):
            raise AssertionError(f"keep_batchnorm_fp32 must be a bool, 'True', 'False' or None, not {value!r}.")
        return value == "True" if isinstance(value, str) else value
    if name == "loss_scale" and value != "dynamic":
        if not 0 < float(value) < math.inf:
            raise ValueError(f"loss_scale must be 'dynamic' or a positive finite number, not {value!r}.")
        return float(value)
    if name == "cast_model_type" and value is not False:
        require_float_dtype(name, value)
    return value


def require_float_dtype(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, torch.dtype) and value.is_floating_point):
        raise TypeError(f"{name} must be a floating torch.dtype, not {value!r}.")


def _conflicts(level: str | None, name: str, value: Any) -> bool:
    if name == "patch_torch_functions":
        return bool(value) and level != "O1"
    if level != "O1" or value is None:
        return False
    if name == "cast_model_type":
        return value not in (False, torch.float32)
    return name in ("keep_batchnorm_fp32", "master_weights")


class Level(NamedTuple):
    opt_level: str
    cast_model_type: torch.dtype | None
    patch_torch_functions: bool
    keep_batchnorm_fp32: bool | None
    master_weights: bool | None
    loss_scale: float | str
    brief: str

    def __call__(self, properties: Properties, half_dtype: torch.dtype = torch.float16) -> Properties:
        """Give `properties` this level's defaults."""
        properties.options.update({name: getattr(self, name, True) for name in _DISABLED})
        if half_dtype is torch.bfloat16:  # it has float32's range, so gradients need no scaling
            properties.loss_scale = 1.0
            if self.cast_model_type is torch.float16:
                properties.cast_model_type = half_dtype
        return properties


_BRIEFS = (
    "O0:  Pure FP32 training.\n",
    "O1:  Insert automatic casts around Pytorch functions and Tensor methods.\n",
    "O2:  FP16 training with FP32 batchnorm and FP32 master weights.\n",
    "O3:  Pure FP16 training.",
)
opt_levels = {
    "O0": Level("O0", torch.float32, False, None, False, 1.0, _BRIEFS[0]),
    "O1": Level("O1", None, True, None, None, "dynamic", _BRIEFS[1]),
    "O2": Level("O2", torch.float16, False, True, True, "dynamic", _BRIEFS[2]),
    "O3": Level("O3", torch.float16, False, False, False, 1.0, _BRIEFS[3]),
}


def resolve(opt_level: str, half_dtype: torch.dtype, overrides: dict[str, Any]) -> tuple[Properties, str]:
    """The options of a level with the overrides that are not None, and the report that Apex prints about them."""
    if opt_level not in opt_levels:
        raise RuntimeError(
            f"Unexpected optimization level {opt_level}. The levels are 'O0', 'O1', 'O2' and 'O3', "
            "which begin with the letter O and not with a zero."
        )
    if half_dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"half_dtype must be torch.float16 or torch.bfloat16, not {half_dtype!r}.")
    level = opt_levels[opt_level]
    properties = level(Properties(), half_dtype)
    report = [f"Selected optimization level {level.brief}", "Defaults for this optimization level are:"]
    report += [*properties.lines(), "Processing user overrides (additional kwargs that are not None)..."]
    for name, value in overrides.items():
        if value is not None:
            setattr(properties, name, value)
    report += ["After processing overrides, optimization options are:", *properties.lines()]
    return properties, "\n".join(report)
