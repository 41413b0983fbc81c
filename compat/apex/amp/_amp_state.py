from apogee.amp import master_params
from apogee.amp._state import AmpState, _amp_state, maybe_print, warn_or_err
