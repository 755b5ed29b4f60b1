"""The sliding window over one quantity, the loss or the gradient norm, on which the `Detector` decides."""

from bisect import bisect_left, insort
from collections import deque
from itertools import accumulate, pairwise
from math import hypot, log
from statistics import median
from typing import Any, NamedTuple

from .curve import tail
from .log import Series, require_finite
from .noise import Noise, chance_bound

RECENT_STEPS = 24
RANGE_FOR_LEVELS = 8  # values, from which on the range's median counts as a level

_RANGE_SIZE = 96
_RANGE_FOR_RECORDS = 32
_WIDEST_NOISE = 5.0  # the ratio of the range's median to its bottom
_SIGNED_NOISE = 4  # times the distance between the two, where values may be negative
_FEWEST_BEFORE_EXPLOSION = 3


class Record(NamedTuple):
    """A level, and the step by which it was reached."""

    level: float
    step: int


class Window:
    """The latest values of one quantity: the `recent` ones, and the `range` of those before them.

    Attributes:
        points: All of them with their steps, in order.
        range: The earlier values, sorted.
        recent: The recent values, sorted.
        opening: The size of the run's first values.
        highest: The highest `level` since the last divergence.
        lowest: The lowest `level` since the last divergence.
    """

    def __init__(self, fewest_recent: int) -> None:
        self.fewest_recent = fewest_recent
        self.points: deque[tuple[int, float]] = deque()
        self.range: list[float] = []
        self.recent: list[float] = []
        self.opening = 0.0
        self.highest = 0.0
        self.lowest: Record | None = None

    def add(self, step: int, value: float) -> None:
        """Adds a value, and moves those that are no longer recent to the range."""
        self.points.append((step, value))
        insort(self.recent, value)
        while len(self.recent) > self.fewest_recent:
            oldest_step, oldest = self.points[len(self.range)]
            if step - oldest_step < RECENT_STEPS and len(self.recent) <= RECENT_STEPS:
                break
            del self.recent[bisect_left(self.recent, oldest)]
            self._add_to_range(oldest_step, oldest)

    def _add_to_range(self, step: int, value: float) -> None:
        insort(self.range, value)
        if len(self.range) > _RANGE_SIZE:
            _, dropped = self.points.popleft()
            del self.range[bisect_left(self.range, dropped)]
        level = self.level
        if len(self.range) < RANGE_FOR_LEVELS:
            self.opening = max(self.opening, abs(level))
            return
        self.highest = max(self.highest, level)
        if len(self.range) >= _RANGE_FOR_RECORDS and (self.lowest is None or level < self.lowest.level):
            self.lowest = Record(level=level, step=step)

    @property
    def level(self) -> float:
        """The median of the range."""
        return self.range[(len(self.range) - 1) // 2]

    @property
    def top(self) -> float:
        """The 95th percentile of the range."""
        return self.range[-1 - len(self.range) // 20]

    @property
    def held(self) -> float:
        """The value that three quarters of the recent ones reach."""
        return self.recent[(len(self.recent) - 1) // 4]

    @property
    def now(self) -> float:
        """The median of the recent values."""
        return self.recent[len(self.recent) // 2]

    @property
    def last_value(self) -> float | None:
        """The newest value, if there is one."""
        return self.points[-1][1] if self.points else None

    def upper(self) -> float:
        """What is high but usual. It follows a change of level once that fills a quarter of the recent steps."""
        return max(self.top, self.recent[-2 - len(self.recent) // 4])

    def usual_rise(self, base: float) -> float:
        """A rise above `base` that the range's own width explains.

        Neither an early fall nor a new climb widens the lower half much, so that half is the measure.
        """
        bottom = self.range[len(self.range) // 10]
        if base > 0 and bottom > 0:
            return base * (min(self.level / bottom, _WIDEST_NOISE) ** 2 - 1)
        return _SIGNED_NOISE * (self.level - bottom)

    def jitter(self) -> float:
        """The usual change from one recent value to the next."""
        return median(abs(after - before) for (_, before), (_, after) in pairwise(self.recent_points()))

    def recent_points(self) -> Series:
        """The recent values with their steps, in order."""
        return list(self.points)[len(self.range) :]

    def has_clearly_risen(self, onset: int, usual: float) -> bool:
        """Whether the recent values lie above those before the `onset` by more than chance explains."""
        before = [value for step, value in list(self.points)[: len(self.range)] if step < onset]
        recent = self.recent_points()
        last_step = recent[-1][0]
        looks = last_step / max(last_step - recent[0][0] + 1, RECENT_STEPS)
        return is_clear_rise(before or [usual], [value for _, value in recent], looks)

    def onset(self, bound: float) -> int:
        """The step from which on the values lie above `bound` most consistently."""
        onset = self.points[-1][0]
        balance = 0
        best_balance = 0
        for step, value in reversed(self.points):
            balance += 1 if value > bound else -1
            if balance > best_balance:
                onset = step
                best_balance = balance
        if onset == self.points[0][0] and self.lowest:  # a creep that is older than the window
            return min(onset, self.lowest.step)
        return onset

    def blown_since(self, factor: float, offset: float) -> int | None:
        """The step from which on every value has been far above the median of the older half."""
        if not self.points:
            return None
        values = [value for _, value in self.points]
        bound = factor * (abs(median(values[: (len(values) + 1) // 2])) + offset)
        blown = tail(list(self.points), lambda value: value > bound)
        return blown[0][0] if blown else None

    def exploded_since(self, factor: float, factor_of_one_step: float) -> int | None:
        """The step from which on every value has been far above the largest earlier one plus 1."""
        values = [value for _, value in self.points]
        largest_until = list(accumulate(map(abs, values), max))
        smallest_from = list(accumulate(reversed(values), min))[::-1]
        for index in range(_FEWEST_BEFORE_EXPLOSION, len(values)):
            needed = factor_of_one_step if index == len(values) - 1 else factor
            if smallest_from[index] > needed * (largest_until[index - 1] + 1):
                return self.points[index][0]
        return None

    def state(self) -> dict[str, Any]:
        """What `restore` needs, in the types of JSON."""
        return {
            "steps": [step for step, _ in self.points],
            "values": [value for _, value in self.points],
            "range": len(self.range),
            "opening": self.opening,
            "highest": self.highest,
            "lowest": list(self.lowest) if self.lowest else None,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Goes on from a `state`. Raises an exception for one that `state` cannot have returned."""
        values = [require_finite(value) for value in state["values"]]
        size = int(require_finite(state["range"]))
        if (size and not 0 < size <= len(values) - self.fewest_recent) or not all(values):
            raise ValueError("the detector's history does not add up")
        steps = [int(require_finite(step)) for step in state["steps"]]
        self.points = deque(zip(steps, values, strict=True))
        self.range = sorted(values[:size])
        self.recent = sorted(values[size:])
        self.opening = require_finite(state["opening"])
        self.highest = require_finite(state["highest"])
        self.lowest = None
        if lowest := state["lowest"]:
            self.lowest = Record(level=require_finite(lowest[0]), step=int(require_finite(lowest[1])))


def is_clear_rise(before: list[float], after: list[float], looks: float = 1) -> bool:
    """Whether the values `after` lie above the later half of those `before` by more than chance explains.

    This takes means, since a quantile leaps where batches are of two kinds, such as with a wrong answer and without.
    The noise of a loss or a norm grows with its level, so where all values are positive, their ratios are compared.
    """
    if min(*before, *after) > 0:
        before = [log(value) for value in before]
        after = [log(value) for value in after]
    earlier = Noise(before if len(before) > 2 else [])  # one gap may as well be the start of the rise
    later = Noise(after)
    settled = before[-max(len(before) // 2, RANGE_FOR_LEVELS) :]
    rise = sum(after) / len(after) - sum(settled) / len(settled)
    error = hypot(_error(len(settled), earlier, later), _error(len(after), later, earlier))
    return rise > chance_bound(len(before) + len(after), max(looks, 1)) * error


def _error(count: int, own: Noise, other: Noise) -> float:
    """The standard error of one side's mean. A few values may be calm by chance, so then the other's noise counts."""
    if count < RANGE_FOR_LEVELS:
        return max(own.error(count), other.error(count))
    return own.error(count)
