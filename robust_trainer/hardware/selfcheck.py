"""Does this device compute what it is asked to?

The short form runs before every training, where a false alarm stops a run, so it takes only a gross error for a
fault. The long form is asked for by someone who already has doubts, so it holds the device to rounding error and
repeats each computation to catch faults that come and go. Neither touches a global generator or setting.
"""

import math
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from operator import attrgetter

import numpy as np
import torch

from ..incidents import Incident, check_skipped, finding
from .probes import PROBES, Array, tolerance

# Above what rounding explains even where float32 products are computed in bfloat16.
GROSS_ERROR = 0.1

# With the sizes of the probes, these keep every count exact in bfloat16 and every sum inside float16's range.
BATCH_SIZES = (7, 64, 1024, 2048)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Deviation:
    """The element of a result that is farthest from the reference.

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


@dataclass(frozen=True)
class Measurement:
    """How a device did on one operation, in one dtype, at one batch size."""

    operation: str
    batch_size: int
    tolerance: float
    runs: int
    wrong: int
    worst: Deviation


def quick_check(device: torch.device, rank: int = 0, *, seed: int = 0) -> list[Incident]:
    """The short form: nothing for a sound device, else one `device_mismatch` or `check_skipped`. It never raises."""
    try:
        measurements = [
            _measure(operation, device, torch.float32, batch_size, 16, repeats=2, seed=seed, limit=GROSS_ERROR)
            for operation, batch_size in product(PROBES, (64, 1024))
        ]
    except Exception as error:
        return [check_skipped(f"The self-check of {device}", error)]
    failures = [each for each in measurements if each.wrong]
    return [_mismatch(failures, device, rank)] if failures else []


def full_check(
    operation: str, device: torch.device, dtype: torch.dtype, *, repeats: int, seed: int = 0
) -> list[Measurement]:
    """The long form for one of `PROBES`: a measurement for each of `BATCH_SIZES`. Errors of the device propagate."""
    return [_measure(operation, device, dtype, size, 128, repeats=repeats, seed=seed) for size in BATCH_SIZES]


def _measure(
    operation: str,
    device: torch.device,
    dtype: torch.dtype,
    batch_size: int,
    width: int,
    *,
    repeats: int,
    seed: int,
    limit: float | None = None,
) -> Measurement:
    probe = PROBES[operation](np.random.default_rng(seed), dtype, batch_size, width)
    limit = limit or tolerance(operation, device, dtype, probe.terms)
    runs = [max(_deviations(probe.run(device), probe.expected), key=attrgetter("error")) for _ in range(repeats)]
    wrong = sum(run.error > limit for run in runs)
    return Measurement(operation, batch_size, limit, repeats, wrong, max(runs, key=attrgetter("error")))


def _deviations(results: list[Array], references: tuple[Array, ...]) -> Iterator[Deviation]:
    for position, (result, reference) in enumerate(zip(results, references, strict=True)):
        worst = np.abs(result - reference).argmax()  # a NaN wins
        found, expected = float(result.flat[worst]), float(reference.flat[worst])
        error = abs(found - expected) / max(float(np.abs(reference).max()), 1.0)
        yield Deviation(math.inf if math.isnan(error) else error, "gradient" if position else "value", found, expected)


def _mismatch(failures: list[Measurement], device: torch.device, rank: int) -> Incident:
    first, host = failures[0], socket.gethostname()
    return finding(
        "device_mismatch",
        f"{device} on host {host} (rank {rank}) computes wrong results: {first.operation} at batch size "
        f"{first.batch_size} gave {first.worst}.\n"
        "The inputs were the check's own, so the cause is the device, its driver or a patch to torch, not your data.\n"
        "Run `robust-trainer doctor` on that host, and train on another device until it passes.",
        severity=None if device.type in ("cpu", "cuda") else "warning",
        host=host,
        rank=rank,
        device=str(device),
        operations=list(dict.fromkeys(each.operation for each in failures)),
        batch_size=first.batch_size,
        quantity=first.worst.quantity,
        found=first.worst.found if math.isfinite(first.worst.found) else str(first.worst.found),
        expected=first.worst.expected,
    )
