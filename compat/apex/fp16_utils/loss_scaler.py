from apogee.amp._fp16.scalers import DynamicLossScaler, LossScaler, to_python_float
