"""Measures whether a loss uses the `num_items_in_batch` that it is given."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..messages.check_skipped import CannotCheck, step_aside_on_error
from ..runtime.randomness import undisturbed
from .excerpts import Inputs, twice

_SUM = 1.5  # with each row twice, a mean stays as it is and a sum doubles


def is_own_mean(loss: Callable[[Inputs, Tensor], Tensor], inputs: Inputs, device: torch.device) -> bool:
    """Whether `loss` is the mean over its own rows, whatever the count is. `inputs` are a batch of one.

    A loss that ignores the count may also be a plain sum, which adds up rightly over micro-batches.
    """

    def measure(rows: Inputs, count: int) -> float:
        with undisturbed(device), step_aside_on_error("no loss could be computed for the probe's row"):
            value = float(loss(dict(rows), torch.tensor(count, device=device)))
        if not 0 < abs(value) < math.inf:
            raise CannotCheck("the loss of the probe's row is 0 or not finite")
        return value

    first = measure(inputs, 1)
    if not math.isclose(first, measure(inputs, 64), rel_tol=1e-2):
        return False
    return measure(twice(inputs), 64) / first < _SUM
