"""One metric over the steps. A log row that covers many steps weighs as much as those steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from .log import Log, Row
from .noise import SURE, Noise

_Entry = TypeVar("_Entry", bound=tuple[Any, ...])
_HUGE = 1e100
_LEAST_CHANGE = 0.02  # of a level
_LIKELY = 3.0  # standard errors. A trend only ever speaks for a run, so it needs less evidence than a warning.
_STRETCHES = (0.1, 0.2, 0.4)  # shares of the steps


class Point(NamedTuple):
    """A logged value, and the number of steps that its row covers."""

    step: int
    value: float
    steps: int


class Curve:
    """Finite values in order. A part of a curve keeps the `noise` of the whole."""

    def __init__(self, points: list[Point], noise: Noise | None = None) -> None:
        self.points = points
        self.noise = noise or Noise([each.value for each in points])

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def steps(self) -> int:
        return sum(each.steps for each in self.points)

    @cached_property
    def mean(self) -> float:
        return sum(each.value * each.steps for each in self.points) / self.steps

    @cached_property
    def error(self) -> float:
        """The standard error of `mean`. Where this part is noisier than the whole curve, its own noise counts."""
        count = self.steps**2 / sum(each.steps**2 for each in self.points)
        own = Curve(self.points).noise.deviation / math.sqrt(count)
        return max(self.noise.error(count), own)

    def logarithmic(self) -> Curve:
        """For a curve whose noise grows with its level, as that of a loss does. One that is not positive stays."""
        if any(each.value <= 0 for each in self.points):
            return self
        return Curve([each._replace(value=math.log(each.value)) for each in self.points])

    def between(self, first: int, last: int) -> Curve:
        """The points of these steps, both included."""
        return Curve([each for each in self.points if first <= each.step <= last], self.noise)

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

    def parts(self, fewest: int) -> list[Curve]:
        """Stretches of several lengths. A short one shows a brief level, and a long one a level under much noise."""
        return [part for share in _STRETCHES for part in self.stretches(share, fewest)]

    def exceeds(self, other: Curve, by: float = 0.0, looks: float = 1, sure: float = SURE) -> bool:
        """Whether its mean is over `by` above the other's, even after all that chance explains in so many `looks`."""
        chance = self.noise.bound(looks, sure) * math.hypot(self.error, other.error)
        return self.mean - other.mean > by + chance

    def margin(self, looks: float = 1) -> float:
        """How far chance may have moved `mean`."""
        return self.noise.bound(looks) * self.error

    def trend(self) -> int:
        """1 if it clearly rose over the run, -1 if it fell, and else 0. Much of a change may come in the first rows."""
        if len(self) < 2:
            return 0
        settled = Curve(self.last(3 / 4, 2).points).noise  # a steep start is no noise
        end = Curve(self.last(1 / 3).points, settled)
        for share in (1 / 3, 1 / 10, 1 / 30):
            start = Curve(self.first(share).points, settled)
            if abs(end.mean - start.mean) <= _LEAST_CHANGE * abs(start.mean):
                continue
            if end.exceeds(start, sure=_LIKELY):
                return 1
            if start.exceeds(end, sure=_LIKELY):
                return -1
        return 0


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
    return [(step, value) for step, value in log.series(key) if math.isfinite(value)]
