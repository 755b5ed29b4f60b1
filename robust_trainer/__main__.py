"""`python -m robust_trainer`, which is how launchers such as torchrun reach the command line."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
