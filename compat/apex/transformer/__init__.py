"""The parts of `apex.transformer` that Apogee serves."""

from apex._probing import importing_getattr
from apex.transformer.enums import AttnMaskType, AttnType, LayerType

__getattr__ = importing_getattr(
    __name__,
    "amp functional layers log_util microbatches parallel_state pipeline_parallel tensor_parallel testing utils",
)
