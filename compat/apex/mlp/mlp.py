from apogee.nn.mlp import MLP
from apogee.ops.mlp import MlpFunction, mlp_function
