from apogee.amp import disable_casts, scale_loss
from apogee.amp._handle import AmpHandle, NoOpHandle
