from apogee.amp._scaler import LossScaler
