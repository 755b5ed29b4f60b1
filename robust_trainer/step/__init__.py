"""One optimizer step under the guard. `step.py` tells it from top to bottom, and the other modules are its parts."""
