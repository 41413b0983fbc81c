from torch.nn.utils import clip_grad_norm_ as clip_grad_norm

from apogee.amp._convert import convert_module, convert_network
from apogee.amp._fp16.copies import master_params_to_model_params, model_grads_to_master_grads, prep_param_lists
from apogee.amp._fp16.models import BN_convert_float, FP16Model, network_to_half, tofp16
from apogee.amp._fp16.scalers import to_python_float
