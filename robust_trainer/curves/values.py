"""Values that come back from a saved state."""

from math import isfinite
from typing import Any


def finite(value: Any) -> Any:
    """`value` itself. Raises `ValueError` unless it is a finite number."""
    if not isinstance(value, int | float) or not isfinite(value):
        raise ValueError(f"{value!r:.40} stands where a finite number belongs")
    return value
