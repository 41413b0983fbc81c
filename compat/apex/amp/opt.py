from apogee.amp._handle import OptimWrapper
