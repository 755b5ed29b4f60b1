"""The self-check, which compares what a device computes with known results.

The short form runs before every training, where a false alarm stops a run, so it takes only a gross error for a
fault. The long form is asked for by someone who already has doubts, so it holds the device to rounding error and
repeats each computation to catch faults that come and go. Neither touches a global generator or setting.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from .computations import COMPUTATIONS, Computation, tolerance

# Above what rounding explains even where float32 products are computed in bfloat16.
GROSS_ERROR = 0.1

# With the widths below, these keep every count exact in bfloat16 and every sum inside float16's range.
BATCH_SIZES = (7, 64, 1024, 2048)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_FULL_WIDTH = 128

_QUICK_BATCH_SIZES = (64, 1024)
_QUICK_WIDTH = 16
_QUICK_REPEATS = 2


class Deviation(NamedTuple):
    """The element of a result that is farthest from the reference. Deviations are ordered by their `error`.

    Attributes:
        error: The distance, as a share of the reference's largest element or of 1; infinite for a NaN.
        quantity: `"value"` or `"gradient"`.
        found: What the device gave.
        expected: What the reference gave.
    """

    error: float
    quantity: str
    found: float
    expected: float

    def __str__(self) -> str:
        return f"a {self.quantity} of {self.found:.6g} where {self.expected:.6g} is right"


class Measurement(NamedTuple):
    """How a device did on one operation, in one dtype, at one batch size. `wrong` counts the runs that were."""

    batch_size: int
    tolerance: float
    wrong: int
    worst: Deviation


class Failure(NamedTuple):
    """An operation that the short form found grossly wrong."""

    operation: str
    batch_size: int
    worst: Deviation


def quick_check(device: torch.device, *, seed: int = 0) -> list[Failure]:
    """The short form, which finds nothing on a sound device."""
    failures = []
    for operation, size in product(COMPUTATIONS, _QUICK_BATCH_SIZES):
        computation = COMPUTATIONS[operation](np.random.default_rng(seed), torch.float32, size, _QUICK_WIDTH)
        worst = max(_deviation(computation, device) for _ in range(_QUICK_REPEATS))
        if worst.error > GROSS_ERROR:
            failures.append(Failure(operation=operation, batch_size=size, worst=worst))
    return failures


def full_check(
    operation: str, device: torch.device, dtype: torch.dtype, *, repeats: int, seed: int = 0
) -> list[Measurement]:
    """The long form for one of `COMPUTATIONS`: a measurement for each of `BATCH_SIZES`."""
    measurements = []
    for size in BATCH_SIZES:
        computation = COMPUTATIONS[operation](np.random.default_rng(seed), dtype, size, _FULL_WIDTH)
        limit = tolerance(operation, device, dtype, computation.terms)
        runs = [_deviation(computation, device) for _ in range(repeats)]
        wrong = sum(run.error > limit for run in runs)
        measurements.append(Measurement(batch_size=size, tolerance=limit, wrong=wrong, worst=max(runs)))
    return measurements


def _deviation(computation: Computation, device: torch.device) -> Deviation:
    """The worst in one run of the computation, over its value and its gradients."""
    deviations = []
    for position, (result, reference) in enumerate(zip(computation.run(device), computation.expected, strict=True)):
        worst = np.abs(result - reference).argmax()  # a NaN wins
        found = float(result.flat[worst])
        expected = float(reference.flat[worst])
        error = abs(found - expected) / max(float(np.abs(reference).max()), 1.0)
        if math.isnan(error):
            error = math.inf
        quantity = "gradient" if position else "value"
        deviations.append(Deviation(error=error, quantity=quantity, found=found, expected=expected))
    return max(deviations)
