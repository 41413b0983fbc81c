"""Private. What the classes and Apex's extension modules call: validation, and dispatch to a backend."""
