"""One detector for spikes and divergence, fed live by the guard and from logs by the report.

It compares quantiles of the last few steps with quantiles of the steps before them. Means and standard deviations
would be cheaper to explain, but gradient norms are so heavy-tailed that healthy runs pass any number of sigmas. The
price is patience: a divergence is reported some twenty steps after it began, once it has proved to last.
"""

import copy
from bisect import bisect_left, insort
from collections import deque
from dataclasses import replace
from itertools import pairwise, takewhile
from math import hypot, inf, isfinite, log, sqrt
from statistics import median
from typing import Any

from ..incidents import Incident, finding
from . import explosion
from .log import finite
from .noise import Noise, chance_bound

_RECENT_STEPS = 24
_RANGE_SIZE = 96
_RANGE_FOR_SPIKES = 12
_RANGE_FOR_LEVELS = 8
_RANGE_FOR_RECORDS = 32
_LONGEST_BURST = 8
_DETECTION_STEPS = 40  # a spike this recent may yet prove to be the onset of a divergence

# A spike. Norms are measured against the top of their range, and losses by their rise above it.
_NORM_SPIKE, _WIDEST_NORM_SPIKE = 4.0, 20.0
_LOSS_SPIKE, _LOSS_SPIKE_IN_WIDTHS, _LOSS_SPIKE_IN_LEAST_RISES = 1.5, 6, 5
_ORDINARY_NORM = 2  # times the highest level that the run has held
# A diverged loss, by its rise as a multiple of its best level.
_SUDDEN_RISE, _DOUBLED, _TRIPLED, _EARLY_SUDDEN_RISE, _EARLY_RISE = 0.5, 1, 2, 1.5, 2.5
_ABOVE_OPENING, _JITTERS, _ONSET_SHARE = 1.25, 2, 0.2
_LEAST_RISE_SHARE, _LEAST_RISE = 0.2, 0.5  # of the opening loss, and at most
_WIDEST_NOISE, _SIGNED_NOISE = 5.0, 4
# A diverged norm, as a multiple of its level; of its upper quartile; and of its level while the loss falls.
_NORM_RISE, _NORM_RISE_OVER_QUARTILE, _NORM_RISE_WHILE_LEARNING, _NORM_ONSET = 8, 3, 100, 3
_CLEAR_CHANGE = 0.1  # of a level
_BACK_SHARE = 0.25  # of its rise may remain when a run is back
# A run that ends before a divergence is certain: the steps that count, and their least multiple of the usual loss.
_CUT_SHORT_STEPS, _FAILING_STEPS, _CUT_SHORT_RISE = 10, 3, 4
# A blow-up, which explains the non-finite values after it: a multiple of the earlier norm, or of the earlier loss + 1.
_BLOWN_NORM, _BLOWN_LOSS = 20, 2

# Between RL steps that carry a reward signal, the norm is that of the KL term or of rounding, a thousand times lower.
# Signal that sets in is no fault, so there a norm that default clipping would let through is never far out.
ORDINARY_RL_NORM = 1.0
_NAMES = {"grad_norm": "gradient norm", "loss": "loss"}


class _Series:
    """One quantity's history: the `recent` values, and the `range` of those before them. Both are kept sorted."""

    def __init__(self, fewest_recent: int) -> None:
        self.fewest_recent = fewest_recent
        self.points: deque[tuple[int, float]] = deque()
        self.range: list[float] = []
        self.recent: list[float] = []
        self.opening = 0.0  # the size of the first values
        self.highest = 0.0  # the extremes of `level` since the last divergence
        self.lowest: tuple[float, int] | None = None

    def add(self, step: int, value: float) -> None:
        points, earlier, recent = self.points, self.range, self.recent
        points.append((step, value))
        insort(recent, value)
        while len(recent) > self.fewest_recent:
            oldest_step, oldest = points[len(earlier)]
            if step - oldest_step < _RECENT_STEPS and len(recent) <= _RECENT_STEPS:
                break
            del recent[bisect_left(recent, oldest)]
            insort(earlier, oldest)
            if len(earlier) > _RANGE_SIZE:
                del earlier[bisect_left(earlier, points.popleft()[1])]
            level = self.level
            if len(earlier) < _RANGE_FOR_LEVELS:
                self.opening = max(self.opening, abs(level))
                continue
            if level > self.highest:
                self.highest = level
            if len(earlier) >= _RANGE_FOR_RECORDS and (self.lowest is None or level < self.lowest[0]):
                self.lowest = (level, oldest_step)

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

    def upper(self) -> float:
        """What is high but usual. It follows a change of level once that fills a quarter of the recent steps."""
        return max(self.top, self.recent[-2 - len(self.recent) // 4])

    def noise(self, base: float) -> float:
        """A rise above `base` that the range's own width explains. Neither an early fall nor a new climb widens the
        lower half much, so that half is the measure."""
        level, bottom = self.level, self.range[len(self.range) // 10]
        if base > 0 < bottom:
            return base * (min(level / bottom, _WIDEST_NOISE) ** 2 - 1)
        return _SIGNED_NOISE * (level - bottom)

    def jitter(self) -> float:
        """The usual change from one recent value to the next."""
        return median(abs(b - a) for (_, a), (_, b) in pairwise(self.latest()))

    def latest(self) -> list[tuple[int, float]]:
        return list(self.points)[len(self.range) :]

    def has_clearly_risen(self, onset: int, usual: float) -> bool:
        """Whether the recent values lie above those before the `onset` by more than chance explains."""
        before = [value for step, value in list(self.points)[: len(self.range)] if step < onset]
        latest = self.latest()
        looks = latest[-1][0] / max(latest[-1][0] - latest[0][0] + 1, _RECENT_STEPS)
        return _is_clear_rise(before or [usual], [value for _, value in latest], looks)

    def onset(self, bound: float) -> int:
        """The step from which on the values lie above `bound` most consistently."""
        onset, balance, best = self.points[-1][0], 0, 0
        for step, value in reversed(self.points):
            balance += 1 if value > bound else -1
            if balance > best:
                onset, best = step, balance
        if onset == self.points[0][0] and self.lowest:  # a creep that is older than the history
            return min(onset, self.lowest[1])
        return onset

    def state(self) -> dict[str, Any]:
        return {
            "steps": [step for step, _ in self.points],
            "values": [value for _, value in self.points],
            "range": len(self.range),
            "opening": self.opening,
            "highest": self.highest,
            "lowest": self.lowest and list(self.lowest),
        }

    def restore(self, state: dict[str, Any]) -> None:
        values, size = list(map(finite, state["values"])), int(finite(state["range"]))
        if (size and not 0 < size <= len(values) - self.fewest_recent) or not all(values):
            raise ValueError("the detector's history does not add up")
        self.points = deque(zip(map(int, map(finite, state["steps"])), values, strict=True))
        self.range, self.recent = sorted(values[:size]), sorted(values[size:])
        self.opening, self.highest = finite(state["opening"]), finite(state["highest"])
        self.lowest = (finite(state["lowest"][0]), int(finite(state["lowest"][1]))) if state["lowest"] else None

    def blown_since(self, factor: float, offset: float) -> int | None:
        """The step from which on every value has been far above the median of the older half."""
        values = [value for _, value in self.points]
        bound = factor * (abs(median(values[: (len(values) + 1) // 2])) + offset) if values else inf
        blown = list(takewhile(lambda point: point[1] > bound, reversed(self.points)))
        return blown[-1][0] if blown else None


class Detector:
    """Finds `spike` and `diverged` in a run's gradient norms and losses, given per step or per log row.

    Args:
        judge_loss (`bool`):
            False for RL, whose loss says nothing about its health.

    Attributes:
        outlier: Whether the last step observed was a spike. Never true for more than eight steps in a row.
    """

    def __init__(self, judge_loss: bool) -> None:
        self.judge_loss = judge_loss
        self.outlier = False
        self._norm = _Series(fewest_recent=4)
        self._loss = _Series(fewest_recent=3)  # a logged loss is a mean, and so says more than a logged norm
        self._burst, self._last_spike = 0, -inf
        self._excursion: dict[str, Any] | None = None
        self._unhealed: list[dict[str, Any]] = []  # unlike the excursion, these do not end by settling at a bad level

    def observe(self, step: int, grad_norm: float | None, loss: float | None) -> Incident | None:
        """Judges one step. Values that are missing, non-finite or exactly 0 (nothing to learn from) are left out."""
        norm = grad_norm if grad_norm and 0 < grad_norm < inf else None
        loss = loss if loss and self.judge_loss and isfinite(loss) else None
        if norm is None and loss is None:
            self.outlier = False
            return None
        spike = self._spike(step, norm, loss)
        self._burst = self._burst + 1 if spike else 0
        self.outlier = 0 < self._burst <= _LONGEST_BURST
        if norm is not None:
            self._norm.add(step, norm)
        if loss is not None:
            self._loss.add(step, loss)
        if self._unhealed:
            self._unhealed = [each for each in self._unhealed if not self._is_back(each)]
        if self._excursion:
            self._follow(self._excursion)
        elif diverged := (loss and self._loss_diverged(step, loss)) or (norm and self._norm_diverged(step, norm)):
            return diverged
        self._last_spike = step if self.outlier else self._last_spike
        return spike if self.outlier else None

    @property
    def unhealed(self) -> bool:
        """Whether the run has diverged, and has not come back."""
        return bool(self._unhealed)

    def is_calm(self, step: int) -> bool:
        """Whether nothing suggests that a divergence has begun."""
        norm, loss = (series.points[-1][1] if series.points else None for series in (self._norm, self._loss))
        return not (self._unhealed or step - self._last_spike < _DETECTION_STEPS or self._if_it_lasted(norm, loss))

    def is_failing(self) -> bool:
        """Whether the run has diverged, or its last few losses leave little doubt that it is about to."""
        return self.unhealed or self.cut_short(_FAILING_STEPS) is not None

    def cut_short(self, steps: int = _CUT_SHORT_STEPS) -> Incident | None:
        """`diverged` for a run that ends before the detector is sure, as one that explodes is often made to."""
        losses = list(self._loss.points)
        end = losses[-1][0] if losses else 0
        if (first := min(len(losses) - 2, bisect_left(losses, (end + 1 - steps,)))) <= 0:  # two values at the least
            return None
        lowest = min(loss for _, loss in losses[first:])
        found = self._if_it_lasted(None, lowest)
        if found is None or lowest <= _CUT_SHORT_RISE * abs(found.details["usual"]):
            return None
        before = [loss for step, loss in losses if step < found.details["onset"]]
        after = [lowest] * max(len(losses) - len(before), 2)  # an explosion's own swings are not the run's noise
        is_clear = _is_clear_rise(before or [found.details["usual"]], after)
        return replace(found, step=end) if is_clear else None

    def explosion(self) -> int | None:
        return explosion.onset(self.state())

    def blow_up(self) -> int | None:
        """The step at which the loss or the gradient norm shot up, if it has stayed up since."""
        onsets = (
            self._norm.blown_since(_BLOWN_NORM, 0 if self.judge_loss else 1),
            self._loss.blown_since(_BLOWN_LOSS, 1),
        )
        return min((each for each in onsets if each is not None), default=None)

    def state(self) -> dict[str, Any]:
        """What `restore` needs to go on exactly as this detector would."""
        series = {"grad_norm": self._norm.state(), "loss": self._loss.state()}
        return series | copy.deepcopy({"burst": self._burst, "out": self._excursion, "unhealed": self._unhealed})

    def restore(self, state: dict[str, Any]) -> None:
        """Raises an exception for a state that `state` cannot have returned."""
        self._norm.restore(state["grad_norm"])
        self._loss.restore(state["loss"])
        self._burst = int(finite(state["burst"]))
        self._excursion = self._checked(state["out"]) if state["out"] else None
        self._unhealed = list(map(self._checked, state.get("unhealed", [state["out"]] if state["out"] else [])))
        self.outlier = 0 < self._burst <= _LONGEST_BURST

    def _checked(self, excursion: dict[str, Any]) -> dict[str, Any]:
        if not self._series(excursion).range:
            raise ValueError("the detector's divergence has no history")
        return {"signal": excursion["signal"]} | {key: finite(excursion[key]) for key in ("usual", "value", "step")}

    def _series(self, excursion: dict[str, Any]) -> _Series:
        return {"loss": self._loss, "grad_norm": self._norm}[excursion["signal"]]

    def _if_it_lasted(self, norm: float | None, loss: float | None) -> Incident | None:
        """The divergence that would be reported if the run went on with these values."""
        twin = copy.deepcopy(self)
        end = max((series.points[-1][0] for series in (self._norm, self._loss) if series.points), default=0)
        found = (twin.observe(step, norm, loss) for step in range(end + 1, end + 1 + _RECENT_STEPS))
        return next((each for each in found if each and each.is_a("diverged")), None)

    def _spike(self, step: int, norm: float | None, loss: float | None) -> Incident | None:
        norms, losses = self._norm, self._loss
        if norm and len(norms.range) >= _RANGE_FOR_SPIKES and norm > _NORM_SPIKE * norms.top:
            margin = min(max(_NORM_SPIKE, norms.top / norms.level), _WIDEST_NORM_SPIKE)  # a wide range has a heavy tail
            if norm > max(margin * norms.upper(), self._ordinary_norm()):
                return _spike_finding(step, "grad_norm", norm, norms.level)
        if loss and len(losses.range) >= _RANGE_FOR_SPIKES and loss > losses.top:
            upper = losses.upper()
            width = _LOSS_SPIKE_IN_WIDTHS * (upper - losses.level)
            if loss > upper + max(_LOSS_SPIKE * abs(upper), width, _LOSS_SPIKE_IN_LEAST_RISES * self._least_rise()):
                return _spike_finding(step, "loss", loss, losses.level)
        return None

    def _ordinary_norm(self) -> float:
        """A norm that is never far out, however small the recent ones were."""
        return max(_ORDINARY_NORM * self._norm.highest, 0.0 if self.judge_loss else ORDINARY_RL_NORM)

    def _least_rise(self) -> float:
        """A loss near 0 multiplies at no cost, so a rise also has to matter beside the loss at the start."""
        return min(_LEAST_RISE_SHARE * self._loss.opening, _LEAST_RISE)

    def _loss_diverged(self, step: int, loss: float) -> Incident | None:
        losses, norms = self._loss, self._norm
        if not losses.range:
            return None
        level, held = losses.level, min(losses.held, loss)
        best = min(level, losses.lowest[0]) if losses.lowest else level
        rise = held - best
        if rise <= _SUDDEN_RISE * abs(best) or rise <= self._least_rise() or rise <= losses.noise(best):
            return None
        # Harder data raises the loss too, but leaves the gradients calm. So the calmer they are, the more it takes.
        shocks = [at for at, norm in norms.latest() if norm > _NORM_SPIKE * norms.top] if norms.range else []
        if len(losses.range) < _RANGE_FOR_LEVELS:  # the first few values may be low by chance
            far = rise > (_EARLY_SUDDEN_RISE if shocks else _EARLY_RISE) * abs(best)
        else:
            sudden = bool(shocks) and held - level > max(_SUDDEN_RISE * abs(level), self._least_rise())
            doubled = rise > _DOUBLED * abs(best) and (not norms.range or held > _ABOVE_OPENING * losses.opening)
            far = sudden or doubled or rise > _TRIPLED * abs(best)
        if not far or rise <= _JITTERS * losses.jitter() / sqrt(len(losses.range)):
            return None
        usual = level if held - level > _SUDDEN_RISE * abs(level) else best
        onset = losses.onset(usual + _ONSET_SHARE * (held - usual))
        if not losses.has_clearly_risen(onset, usual):
            return None
        return self._diverged(step, "loss", min([onset, *shocks[:1]]), usual, losses.now)

    def _norm_diverged(self, step: int, norm: float) -> Incident | None:
        norms, losses = self._norm, self._loss
        if len(norms.range) < _RANGE_FOR_LEVELS:
            return None
        level, held = norms.level, min(norms.held, norm)
        quartile = norms.range[len(norms.range) * 3 // 4]
        if held <= max(_NORM_RISE * level, _NORM_RISE_OVER_QUARTILE * quartile, self._ordinary_norm()):
            return None
        learning = losses.range and losses.now < losses.level - _CLEAR_CHANGE * abs(losses.level)
        if learning and held < _NORM_RISE_WHILE_LEARNING * level:
            return None  # the model has found its way off a plateau
        onset = norms.onset(min(sqrt(level * held), _NORM_ONSET * level))
        if not norms.has_clearly_risen(onset, level):
            return None
        return self._diverged(step, "grad_norm", onset, level, norms.now)

    def _diverged(self, step: int, signal: str, onset: int, usual: float, value: float) -> Incident:
        self._excursion = {"signal": signal, "usual": usual, "value": value, "step": step}
        self._unhealed.append(self._excursion)
        message = (
            f"the {_NAMES[signal]} left its range at step {onset} and stayed out: about {value:.3g}, "
            f"from {usual:.3g}.\nUnless the data changed there, go back to a checkpoint from before that step, "
            "with a lower learning_rate or a longer warmup."
        )
        return finding("diverged", message, step=step, signal=signal, onset=onset, value=value, usual=usual)

    def _follow(self, excursion: dict[str, Any]) -> None:
        """Ends the excursion once the run is back, or has settled at a level that now fills the history."""
        series = self._series(excursion)
        level_held = series.now - series.level < _CLEAR_CHANGE * abs(series.level)
        if self._is_back(excursion) or (series.points[0][0] > excursion["step"] and level_held):
            self._excursion = self._loss.lowest = None
            self._norm.highest = 0.0

    def _is_back(self, excursion: dict[str, Any]) -> bool:
        series, usual = self._series(excursion), excursion["usual"]
        allowed = min(_BACK_SHARE * (excursion["value"] - usual), max(abs(usual), self._least_rise()))
        return bool(series.now < usual + allowed and series.points[len(series.range)][0] > excursion["step"])


def _is_clear_rise(before: list[float], after: list[float], looks: float = 1) -> bool:
    """Whether the values `after` lie above the later half of those `before` by more than chance explains.

    This takes means, since a quantile leaps where batches are of two kinds, such as with a wrong answer and without.
    The noise of a loss or a norm grows with its level, so where all values are positive, their ratios are compared.
    """
    if min(*before, *after) > 0:
        before = [log(each) for each in before]
        after = [log(each) for each in after]
    earlier = Noise(before if len(before) > 2 else [])  # one gap may as well be the start of the rise
    later = Noise(after)
    settled = before[-max(len(before) // 2, _RANGE_FOR_LEVELS) :]
    rise = sum(after) / len(after) - sum(settled) / len(settled)
    error = hypot(_error(len(settled), earlier, later), _error(len(after), later, earlier))
    return rise > chance_bound(len(before) + len(after), max(looks, 1)) * error


def _error(count: int, own: Noise, other: Noise) -> float:
    """The standard error of one side's mean. A few values may be calm by chance, so then the other's noise counts."""
    if count < _RANGE_FOR_LEVELS:
        return max(own.error(count), other.error(count))
    return own.error(count)


def _spike_finding(step: int, signal: str, value: float, usual: float) -> Incident:
    message = f"the {_NAMES[signal]} was {value:.3g}, where {usual:.3g} is usual. That matters only if it lasts."
    return finding("spike", message, step=step, signal=signal, value=value, usual=usual)
