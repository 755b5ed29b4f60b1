"""One metric over the steps. A log row that covers many steps weighs as much as those steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise, takewhile
from math import isfinite, sqrt
from typing import Any, NamedTuple, TypeVar

from .log import Log, Row

_Entry = TypeVar("_Entry", bound=tuple[Any, ...])
_SURE = 3.5  # standard errors
_HUGE = 1e100
_LEAST_CHANGE = 0.02  # of a level
_GAP_TO_DEVIATION = 0.886  # the standard deviation of normal noise, over the mean gap between two draws of it


class Point(NamedTuple):
    """A logged value, and the number of steps that its row covers."""

    step: int
    value: float
    steps: int


class Curve:
    """Finite values in order. `noise` is the standard deviation of one of them around the trend."""

    def __init__(self, points: list[Point], noise: float | None = None) -> None:
        self.points = points
        gaps = [abs(b.value - a.value) for a, b in pairwise(points)] if noise is None else []
        self.noise = _GAP_TO_DEVIATION * sum(gaps) / len(gaps) if gaps else noise or 0.0

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def steps(self) -> int:
        return sum(each.steps for each in self.points)

    @cached_property
    def mean(self) -> float:
        return sum(each.value * each.steps for each in self.points) / self.steps

    @property
    def error(self) -> float:
        """The standard error of `mean`."""
        return self.noise * sqrt(sum(each.steps**2 for each in self.points)) / self.steps

    def quantile(self, share: float) -> float:
        left = share * self.steps
        for each in sorted(self.points, key=lambda point: point.value):
            if (left := left - each.steps) <= 0:
                break
        return each.value

    def first(self, share: float, fewest: int = 1) -> Curve:
        """The points that cover this share of the steps."""
        return Curve(_covering(self.points, share * self.steps, fewest), self.noise)

    def last(self, share: float, fewest: int = 1) -> Curve:
        return Curve(_covering(self.points[::-1], share * self.steps, fewest)[::-1], self.noise)

    def since(self, holds: Callable[[float], bool]) -> Curve:
        """The points at the end for which `holds` does."""
        return Curve(tail(self.points, holds), self.noise)

    def stretches(self, share: float, fewest: int) -> list[Curve]:
        """Consecutive parts of this share of the steps each, counted from the end."""
        rest, found = self.points[::-1], []
        while len(rest) >= fewest:
            part = _covering(rest, share * self.steps, fewest)
            found.append(Curve(part[::-1], self.noise))
            rest = rest[len(part) :]
        return found[::-1]

    def exceeds(self, other: Curve, by: float = 0.0) -> bool:
        """Whether its mean is higher than the other's, by this much and by more than chance explains."""
        chance = _SURE * sqrt(self.error**2 + other.error**2)
        return self.mean - other.mean > max(by, chance, _LEAST_CHANGE * abs(other.mean))

    def trend(self) -> int:
        """1 if it clearly rose over the run, -1 if it fell, and else 0. Much of a change may come in the first rows."""
        if len(self) < 2:
            return 0
        end = self.last(1 / 3)
        settled = Curve(self.last(3 / 4, 2).points).noise  # a steep start is no noise
        starts = (Curve(self.first(share).points, settled) for share in (1 / 3, 1 / 10, 1 / 30))
        end = Curve(end.points, settled)
        return next((way for start in starts if (way := end.exceeds(start) - start.exceeds(end))), 0)


def tail(entries: list[_Entry], holds: Callable[[Any], bool]) -> list[_Entry]:
    """The entries at the end for whose value `holds` does. Each begins with a step and its value."""
    return list(takewhile(lambda entry: holds(entry[1]), reversed(entries)))[::-1]


def _covering(points: list[Point], steps: float, fewest: int) -> list[Point]:
    for count, each in enumerate(points, 1):
        if (steps := steps - each.steps) <= 0 and count >= fewest:
            return points[:count]
    return points


def curve_of(log: Log, read: str | Callable[[Row], float | None]) -> Curve:
    """A metric of the training rows, or what `read` makes of each. Huge values are left out like non-finite ones."""
    points, previous = [], 0
    for step, row in log.training():
        value = row.get(read) if isinstance(read, str) else read(row)
        if value is not None and abs(value) < _HUGE:
            points.append(Point(step, value, max(step - previous, 1)))
        previous = step
    return Curve(points)


def finite_series(log: Log, key: str) -> list[tuple[int, float]]:
    return [(step, value) for step, value in log.series(key) if isfinite(value)]
