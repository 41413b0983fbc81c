from apex.contrib.multihead_attn._functions import FastEncdecAttnFunc

fast_encdec_attn_func = FastEncdecAttnFunc.apply
