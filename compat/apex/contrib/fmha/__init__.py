from apex.contrib.fmha.fmha import FMHAFun
