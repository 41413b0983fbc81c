from apogee.amp._model import O2StateDictHook, applier, to_type
