from apogee.amp._fp16 import FP16_Optimizer
