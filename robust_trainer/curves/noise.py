"""How much a series varies by chance, and whether a difference is more than that. All rules over curves share this.

Noise is measured on the gaps between neighbours, so that a trend or a change of level is not taken for it.

The largest gap is left out, since it may be the change in question. The measure is a root mean square, which is not
near 0 where most values are equal, as with a sparse reward. It is also taken on the means of blocks of rows, and the
worst counts, because neighbours share their noise under reused rollouts or sorted data. The bound widens for few rows,
as Student's t does, and for a rule that takes the most extreme of several stretches.

The price is that noise can hide a fault, above all in a log of under 20 rows, or with one or two rows a step.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from math import expm1, hypot, log, sqrt
from statistics import linear_regression

SURE = 3.5  # standard errors, for one look at a series whose noise is well known
RARE = 2e-4  # the chance of going that far, for a rule that can count its odds exactly
_FEWEST_TO_TRIM = 5  # gaps
_FEWEST_BLOCKS = 7  # for the noise of a block's mean to be measured
_LEAST_INDEPENDENT = 1 / 3  # of the values
_PRIOR_DEGREES = 2  # of freedom, which keep the bound finite for a series of very few values


def chance_bound(values: float, looks: float = 1, sure: float = SURE) -> float:
    """How many standard errors chance explains, in the most extreme of so many `looks` at a series.

    Noise that was measured on few `values` is itself uncertain, which widens the bound as Student's t does.
    """
    degrees = values + _PRIOR_DEGREES
    return sqrt(degrees * expm1((sure**2 + 2 * log(looks)) / degrees))


class Noise:
    """The noise of a series of values, around a straight trend.

    With a `bend`, which is a position strictly between the first value and the last, the trend may turn there.
    """

    def __init__(self, values: Sequence[float], bend: float | None = None) -> None:
        self._values = values
        self._straightened = values if bend is None else _without_bend(values, bend)

    @cached_property
    def deviation(self) -> float:
        """The standard deviation of one value around the trend."""
        rounding = self._resolution() / sqrt(12)  # the deviation of a uniform error
        return max(self._of_blocks(1), rounding)

    def error(self, count: float) -> float:
        """The standard error of a mean over `count` neighbouring values.

        Neighbours may share their noise, as with reused rollouts or sorted data, and then it averages out more
        slowly. So the noise is also measured on the means of longer and longer blocks, and the worst counts.
        """
        return max(deviation * sqrt(min(size / count, 1)) for size, deviation in self._by_block_size.items())

    def bound(self, looks: float = 1, sure: float = SURE) -> float:
        """The `chance_bound` of this series, whose values count for less if they share their noise."""
        count = max(len(self._values), 1)
        error = self.error(count)
        independent = (self.deviation / error) ** 2 if error else count
        return chance_bound(max(independent, _LEAST_INDEPENDENT * count), looks, sure)

    @cached_property
    def _by_block_size(self) -> dict[int, float]:
        """The deviation of a block's mean. What goes beyond that of a single value is the curve's shape."""
        deviations = {1: self.deviation}
        size = 2
        while size * _FEWEST_BLOCKS <= len(self._values):
            deviations[size] = min(self._of_blocks(size), self.deviation)
            size *= 2
        return deviations

    def _of_blocks(self, size: int) -> float:
        """The standard deviation of the mean of `size` neighbours.

        It is a root mean square, because a median or a mean gap is near 0 for a sparse reward, and overlooks a heavy
        tail. The place of the largest gap is left out, since it may be the very change that a rule asks about.
        """
        sums = [0.0, *accumulate(self._straightened)]
        gaps = [(sums[at + size] - 2 * sums[at] + sums[at - size]) / size for at in range(size, len(sums) - size)]
        if len(gaps) < 2:
            return sum(map(abs, gaps)) / sqrt(2)
        if len(gaps) >= _FEWEST_TO_TRIM:
            largest = gaps.index(max(gaps, key=abs))
            del gaps[max(largest - size + 1, 0) : largest + size]
        slope = sum(gaps) / len(gaps)
        return hypot(*(gap - slope for gap in gaps)) / sqrt(2 * len(gaps) - 2)

    def _resolution(self) -> float:
        """The step between the values of a series that takes only a few. Such values often repeat by chance."""
        gaps = {abs(after - before) for before, after in pairwise(self._values)}
        if 0 not in gaps:
            return 0.0
        return min(gaps - {0}, default=0.0)


def _without_bend(values: Sequence[float], bend: float) -> list[float]:
    """The values less the change of slope at `bend` that fits them best, by least squares."""
    positions = range(len(values))
    corner = [abs(at - bend) for at in positions]
    line = linear_regression(positions, corner)
    beyond_line = [corner[at] - line.slope * at for at in positions]  # the part that no straight trend explains
    size = linear_regression(beyond_line, values).slope
    return [values[at] - size * corner[at] for at in positions]
