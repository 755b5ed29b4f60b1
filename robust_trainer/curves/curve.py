"""One metric over the steps, with its noise. A log row that covers many steps weighs as much as those steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from .log import Log, Row
from .noise import SURE, Noise

HUGE = 1e100  # a value of this size counts as non-finite

_Entry = TypeVar("_Entry", bound=tuple[Any, ...])
_LEAST_CHANGE = 0.02  # of a level
_LIKELY = 3.0  # standard errors. A trend only ever speaks for a run, so it needs less evidence than a warning.
_STRETCH_SHARES = (0.1, 0.2, 0.4)  # of the steps


class Point(NamedTuple):
    """A logged value, and the number of steps that its row covers."""

    step: int
    value: float
    steps: int


class Curve:
    """The finite values of a metric, in order. A part of a curve keeps the `noise` of the whole.

    Where a method takes a `share`, that is a share of the steps, and `fewest` is the least number of points.
    """

    def __init__(self, points: list[Point], noise: Noise | None = None) -> None:
        self.points = points
        self.noise = noise or Noise([point.value for point in points])

    def __len__(self) -> int:
        return len(self.points)

    @cached_property
    def steps(self) -> int:
        """The number of steps that it covers."""
        return sum(point.steps for point in self.points)

    @cached_property
    def mean(self) -> float:
        """The mean over the steps."""
        return sum(point.value * point.steps for point in self.points) / self.steps

    @property
    def median(self) -> float:
        """The median over the steps."""
        return self.quantile(0.5)

    def quantile(self, share: float) -> float:
        """The value that this share of the steps does not exceed."""
        steps_left = share * self.steps
        for point in sorted(self.points, key=lambda point: point.value):
            steps_left -= point.steps
            if steps_left <= 0:
                break
        return point.value

    @cached_property
    def error(self) -> float:
        """The standard error of `mean`. Where this part is noisier than the whole curve, its own noise counts."""
        count = self.steps**2 / sum(point.steps**2 for point in self.points)
        own_error = self.alone().noise.deviation / math.sqrt(count)
        return max(self.noise.error(count), own_error)

    def alone(self) -> Curve:
        """The same points, with the noise measured on them alone."""
        return Curve(self.points)

    def noise_if_bent(self, turn: Curve) -> Noise:
        """Its noise around a trend that may turn in the middle of the part `turn`, which has two points or more."""
        middle = self.points.index(turn.points[0]) + (len(turn) - 1) / 2
        return Noise([point.value for point in self.points], bend=middle)

    def logarithmic(self) -> Curve:
        """The logarithms, for a curve whose noise grows with its level. One that is not positive is returned as is."""
        if any(point.value <= 0 for point in self.points):
            return self
        return Curve([point._replace(value=math.log(point.value)) for point in self.points])

    def between(self, first: int, last: int) -> Curve:
        """The points of these steps, both included."""
        return Curve([point for point in self.points if first <= point.step <= last], self.noise)

    def first(self, share: float, fewest: int = 1) -> Curve:
        """The points at the start that cover this share of the steps."""
        return Curve(_covering(self.points, share * self.steps, fewest), self.noise)

    def last(self, share: float, fewest: int = 1) -> Curve:
        """The points at the end that cover this share of the steps."""
        return Curve(_covering(self.points[::-1], share * self.steps, fewest)[::-1], self.noise)

    def trailing_zeros(self) -> Curve:
        """The points at the end that are exactly 0."""
        return Curve(tail(self.points, lambda value: value == 0), self.noise)

    def stretches(self, share: float, fewest: int) -> list[Curve]:
        """Consecutive parts of this share of the steps each, counted from the end."""
        rest = self.points[::-1]
        stretches = []
        while len(rest) >= fewest:
            part = _covering(rest, share * self.steps, fewest)
            stretches.append(Curve(part[::-1], self.noise))
            rest = rest[len(part) :]
        return stretches[::-1]

    def parts(self, fewest: int) -> list[Curve]:
        """Stretches of several lengths. A short one shows a brief level, and a long one a level under much noise."""
        return [part for share in _STRETCH_SHARES for part in self.stretches(share, fewest)]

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
        settled_noise = self.last(3 / 4, fewest=2).alone().noise  # a steep start is no noise
        end = Curve(self.last(1 / 3).points, settled_noise)
        for share in (1 / 3, 1 / 10, 1 / 30):
            start = Curve(self.first(share).points, settled_noise)
            if abs(end.mean - start.mean) <= _LEAST_CHANGE * abs(start.mean):
                continue
            if end.exceeds(start, sure=_LIKELY):
                return 1
            if start.exceeds(end, sure=_LIKELY):
                return -1
        return 0


def curve_of(log: Log, read: str | Callable[[Row], float | None]) -> Curve:
    """A metric of the training rows, or what `read` makes of each. Huge values are left out like non-finite ones."""
    points = []
    previous = 0
    for step, row in log.training():
        value = row.get(read) if isinstance(read, str) else read(row)
        if value is not None and abs(value) < HUGE:
            points.append(Point(step=step, value=value, steps=max(step - previous, 1)))
        previous = step
    return Curve(points)


def nonzero_losses(log: Log) -> Curve:
    """The training loss without its exact zeros, which stand for a hidden NaN or for nothing to learn from."""
    return curve_of(log, lambda row: row.get("loss") or None)


def tail(entries: list[_Entry], holds: Callable[[Any], bool]) -> list[_Entry]:
    """The entries at the end for whose value `holds` does. Each begins with a step and its value."""
    return list(takewhile(lambda entry: holds(entry[1]), reversed(entries)))[::-1]


def _covering(points: list[Point], steps: float, fewest: int) -> list[Point]:
    """The leading points that cover so many steps."""
    for count, point in enumerate(points, 1):
        steps -= point.steps
        if steps <= 0 and count >= fewest:
            return points[:count]
    return points
