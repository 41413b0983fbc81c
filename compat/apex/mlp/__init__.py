from apex.mlp.mlp import MLP, MlpFunction, mlp_function
