"""Private. What every op stands on: torch's versions, the backend choice, NVRTC, the driver and the shared header."""
