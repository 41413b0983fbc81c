from apogee.nn.dense import FusedDense, FusedDenseGeluDense
from apogee.ops import dense as _ops
from apogee.ops.dense import DenseNoBiasFunc, FusedDenseFunc, FusedDenseGeluDenseFunc

_fused_dense = _dense_no_bias = _ops.checked_dense
_fused_dense_gelu_dense = _ops.checked_dense_gelu_dense
