"""Private. What every op stands on: torch's versions, the backend choice, launches and tensor tables."""
