"""Whether a run's latest steps are so far beyond all its earlier ones that the weights must be ruined.

A divergence takes some twenty steps to be sure of, and a user who sees the loss explode stops the run sooner. This rule
answers at once. It measures against the largest earlier value, so the noisier a run is, the more it takes.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

_FEWEST_EARLIER = 3
# Multiples of the largest earlier value plus 1. A single step may only have had a bad batch, so it takes more.
_LOSS, _LOSS_OF_ONE_STEP = 2, 5
_NORM, _NORM_OF_ONE_STEP = 100, 1e6


def onset(detector_state: dict[str, Any]) -> int | None:
    """The step from which on every loss, or every gradient norm, has been far too high; `None` if there is none."""
    onsets = (
        _onset(detector_state["loss"], _LOSS, _LOSS_OF_ONE_STEP),
        _onset(detector_state["grad_norm"], _NORM, _NORM_OF_ONE_STEP),
    )
    return min(filter(None, onsets), default=None)


def _onset(series: dict[str, Sequence[Any]], factor: float, factor_of_one_step: float) -> int | None:
    values = series["values"]
    largest_until = list(accumulate(map(abs, values), max))
    smallest_from = list(accumulate(reversed(values), min))[::-1]
    for index in range(_FEWEST_EARLIER, len(values)):
        needed = factor_of_one_step if index == len(values) - 1 else factor
        if smallest_from[index] > needed * (largest_until[index - 1] + 1):
            return int(series["steps"][index])
    return None
