"""The mean of one difference for each row, with the range that chance leaves for it."""

from collections.abc import Sequence
from math import inf, sqrt
from statistics import fmean, stdev
from typing import NamedTuple

FEWEST_ROWS = 4
_NARROWER = 0.6  # of the margin, which chance then passes in about 1 of 40 samples


class Estimate(NamedTuple):
    """A mean, and the bounds that the true one passes in about 1 of 200 samples on either side."""

    mean: float
    low: float
    high: float

    def exceeds(self, amount: float) -> bool:
        """Whether it is surely positive, and at least `amount` by the best guess."""
        return self.low > 0 and self.mean >= amount

    def probably_exceeds(self, amount: float) -> bool:
        """As `exceeds`, with less certainty. That is enough for an amount so large that chance seldom gives it."""
        return self.mean > _NARROWER * (self.mean - self.low) and self.mean >= amount


def estimate(differences: Sequence[float]) -> Estimate:
    """The estimate from these rows."""
    mean = fmean(differences)
    count = len(differences)
    if count < FEWEST_ROWS:
        return Estimate(mean=mean, low=-inf, high=inf)
    student = 2.5 + 10 / (count - 1)  # close to the 99.5% point of his t distribution, from 4 rows on
    margin = student * stdev(differences) / sqrt(count)
    return Estimate(mean=mean, low=mean - margin, high=mean + margin)


def fall(before: Sequence[float], after: Sequence[float]) -> Estimate:
    """By how much the rows' values have fallen."""
    return estimate([start - end for start, end in zip(before, after, strict=True)])
