from apogee.nn.layer_norm import FastLayerNorm
from apogee.nn.layer_norm_functions import FastLayerNormFN
from apogee.nn.layer_norm_functions import fast_layer_norm as _fast_layer_norm

__all__ = ["FastLayerNorm", "FastLayerNormFN", "_fast_layer_norm"]
