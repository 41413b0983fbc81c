from apex.contrib.multihead_attn._functions import EncdecAttnFunc

encdec_attn_func = EncdecAttnFunc.apply
