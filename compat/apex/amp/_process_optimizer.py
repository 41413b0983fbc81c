from apogee.amp._stash import AmpOptimizerState
