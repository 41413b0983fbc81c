"""Tensor, sequence and pipeline parallelism, and the layers that go with them."""

from apex._probing import importing_getattr
from apex.transformer.enums import AttnMaskType, AttnType, LayerType

_SUBMODULES = ["amp", "functional", "parallel_state", "pipeline_parallel", "tensor_parallel", "utils"]
__all__ = [*_SUBMODULES, "AttnMaskType", "AttnType", "LayerType"]
__getattr__ = importing_getattr(__name__, [*_SUBMODULES, "layers", "log_util", "microbatches"])
