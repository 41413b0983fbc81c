from apogee.amp import initialize, load_state_dict, state_dict
from apogee.amp._options import Properties, opt_levels
