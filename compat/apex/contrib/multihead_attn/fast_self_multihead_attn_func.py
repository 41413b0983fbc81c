from apex.contrib.multihead_attn._functions import FastSelfAttnFunc

fast_self_attn_func = FastSelfAttnFunc.apply
