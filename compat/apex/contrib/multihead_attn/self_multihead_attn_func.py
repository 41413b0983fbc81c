from apex.contrib.multihead_attn._functions import SelfAttnFunc

self_attn_func = SelfAttnFunc.apply
