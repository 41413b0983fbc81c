"""The parts of `apex.transformer` that Apogee serves."""

from apex._probing import importing_getattr
from apex.transformer.enums import AttnMaskType, AttnType, LayerType

__getattr__ = importing_getattr(__name__, ["functional", "layers"])
