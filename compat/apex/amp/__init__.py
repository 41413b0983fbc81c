from apex.amp import amp, frontend, handle, lists, opt, scaler
from apex.amp.__version__ import VERSION, __version__

# As in Apex, the state object hides the module of the same name.
from apex.amp._amp_state import _amp_state
from apex.amp.handle import init
from apogee.amp import (
    deinitialize,
    disable_casts,
    float_function,
    half_function,
    initialize,
    load_state_dict,
    master_params,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
    scale_loss,
    state_dict,
)
