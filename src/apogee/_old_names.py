"""The names in the pickles of earlier releases, and what each stands for today."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any

_RECORD = "types:SimpleNamespace"  # for an object of which a migration only reads the attributes
_IDLE = f"{__name__}:idle"  # for a hook that has no job any more

# old module: {old name: "module:name"}
MOVED: dict[str, dict[str, str]] = {
    "apogee.nn.dense": {name: f"apex.fused_dense:{name}" for name in ("FusedDense", "FusedDenseGeluDense")},
    "apogee.nn.group_norm": {"GroupNorm": "apex.contrib.group_norm:GroupNorm"},
    "apogee.nn.mlp": {"MLP": "apogee.nn:MLP"},
    "apogee.ops": {},
    "apogee.ops.dense": {"dense_gelu_dense": "apogee._ops.dense:dense_gelu_dense"},
    "apogee.ops.group_norm": {"group_norm": "apogee._ops.group_norm:normalize"},
    "apogee.ops.mlp": {"mlp_function": "apogee._ops.dense:mlp_function"},
    "apogee.distributed.reducer": {"Reducer": "apex.parallel.distributed:Reducer"},
    "apogee.nn.layer_norm": {
        **{name: f"apogee.nn:{name}" for name in ("FusedLayerNorm", "FusedRMSNorm")},
        **{name: f"apex.normalization:{name}" for name in ("MixedFusedLayerNorm", "MixedFusedRMSNorm")},
        "FastLayerNorm": "apex.contrib.layer_norm:FastLayerNorm",
    },
    "apogee.nn.softmax": {
        name: f"apex.transformer.functional.fused_softmax:{name}"
        for name in (
            "AttnMaskType",
            "FusedScaleMaskSoftmax",
            "GenericFusedScaleMaskSoftmax",
            "ScaledSoftmax",
            "ScaledMaskedSoftmax",
            "GenericScaledMaskedSoftmax",
            "ScaledUpperTriangMaskedSoftmax",
            "scaled_masked_softmax",
            "generic_scaled_masked_softmax",
            "scaled_upper_triang_masked_softmax",
        )
    },
    "apogee.nn.transducer": {name: f"apex.contrib.transducer:{name}" for name in ("TransducerJoint", "TransducerLoss")},
    "apogee.ops.focal_loss": {
        name: f"apex.contrib.focal_loss.focal_loss:{name}" for name in ("FocalLoss", "focal_loss")
    },
    "apogee.ops.layer_norm": {
        "normalize": "apogee.nn._norms:normalize",
        "normalize_by_weight": "apex.contrib.layer_norm.layer_norm:normalize_by_weight",
    },
    "apogee.optim._masters": {"MasterWeights": _RECORD, "WriteWatch": _RECORD},
    "apogee.amp._model": {
        "_forward": "apogee.amp._models:_forward",
        "_replicate": "apogee.amp._models:_replicate",
        "O2StateDictHook": "apogee.amp._models:SaveMasters",
        **dict.fromkeys(["_to_float32", "_share_tied_weights", "_after_load"], _IDLE),
    },
    "apogee.amp._handle": {name: f"apex.amp.handle:{name}" for name in ("AmpHandle", "NoOpHandle")},
    "apogee.amp._fp16": {},
    "apogee.amp._fp16.models": {name: f"apex.fp16_utils:{name}" for name in ("tofp16", "FP16Model")},
    "apogee.amp._fp16.scalers": {name: f"apex.fp16_utils:{name}" for name in ("LossScaler", "DynamicLossScaler")},
}


def idle(*_: Any) -> None:
    return None


def _resolve(module: str, name: str) -> Any:
    if name not in MOVED[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, new_name = MOVED[module][name].partition(":")
    return getattr(importlib.import_module(home), new_name)


def register() -> None:
    """Pickle imports a module by its name, and looks in `sys.modules` again once the packages above it have loaded."""
    for name in MOVED:
        stand_in = sys.modules[name] = types.ModuleType(name, __doc__)
        vars(stand_in)["__getattr__"] = functools.partial(_resolve, name)
