"""One detector for spikes and divergence, fed live by the guard and from logs by the report.

It compares quantiles of the last few steps with quantiles of the steps before them. Means and standard deviations
would be cheaper to explain, but gradient norms are so heavy-tailed that healthy runs pass any number of sigmas. The
price is patience: a divergence is reported some twenty steps after it began, once it has proved to last.

The recent values are those of the last 24 steps, and the range is up to 96 values before them. A spike is one value far
above the range's 95th percentile. A run has diverged when three quarters of the recent values lie far above the range's
median: for the loss 1.5 times with a spike in the norm and else 2 to 3 times, and for the norm 8 times. RL is judged by
the norm alone.

So a loss that wobbles near 0, a norm that grows slowly and a return to data as hard as the first stay quiet. An
instability of 20 steps that would have healed by itself is reported, and a milder rise is missed.
"""

import copy
from bisect import bisect_left
from dataclasses import replace
from math import inf, isfinite, sqrt
from typing import Any, NamedTuple

from ..incidents import Incident, finding
from .log import require_finite
from .window import RANGE_FOR_LEVELS, RECENT_STEPS, Window, is_clear_rise

# Between RL steps that carry a reward signal, the norm is that of the KL term or of rounding, a thousand times lower.
# Signal that sets in is no fault, so there a norm that default clipping would let through is never far out.
ORDINARY_RL_NORM = 1.0
_ORDINARY_NORM = 2  # times the highest level that the run has held

# A spike. Norms are measured against the top of their range, and losses by their rise above it.
_RANGE_FOR_SPIKES = 12  # values
_NORM_SPIKE = 4.0
_WIDEST_NORM_SPIKE = 20.0
_LOSS_SPIKE = 1.5
_LOSS_SPIKE_IN_WIDTHS = 6
_LOSS_SPIKE_IN_LEAST_RISES = 5
_LONGEST_BURST = 8  # spikes in a row
_DETECTION_STEPS = 40  # a spike this recent may yet prove to be the onset of a divergence

# A diverged loss, by its rise as a multiple of its best level.
_SUDDEN_RISE = 0.5
_DOUBLED = 1
_TRIPLED = 2
_EARLY_SUDDEN_RISE = 1.5
_EARLY_RISE = 2.5
_ABOVE_OPENING = 1.25  # times the opening loss, which a doubled loss must also pass
_JITTERS = 2
_ONSET_SHARE = 0.2  # of the rise
_LEAST_RISE_SHARE = 0.2  # of the opening loss
_LEAST_RISE = 0.5  # whatever the opening loss

# A diverged norm, as a multiple of its level.
_NORM_RISE = 8
_NORM_RISE_WHILE_LEARNING = 100
_NORM_ONSET = 3
_NORM_RISE_OVER_QUARTILE = 3  # times the range's upper quartile

_CLEAR_CHANGE = 0.1  # of a level
_BACK_SHARE = 0.25  # of its rise may remain when a run is back

# A run that ends before a divergence is certain: the steps that count, and their least multiple of the usual loss.
_CUT_SHORT_STEPS = 10
_FAILING_STEPS = 3
_CUT_SHORT_RISE = 4

# A blow-up, which explains the non-finite values after it: a multiple of the earlier norm, or of the earlier loss + 1.
_BLOWN_NORM = 20
_BLOWN_LOSS = 2

# An explosion: a multiple of the largest earlier value + 1. One step may only have had a bad batch, so it takes more.
_EXPLODED_LOSS = 2
_EXPLODED_LOSS_OF_ONE_STEP = 5
_EXPLODED_NORM = 100
_EXPLODED_NORM_OF_ONE_STEP = 1e6

_NAMES = {"grad_norm": "gradient norm", "loss": "loss"}


class _Divergence(NamedTuple):
    """A divergence that has been reported. The fields' names are those of the stored state."""

    signal: str  # "loss" or "grad_norm"
    usual: float
    value: float
    step: int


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
        self._norms = Window(fewest_recent=4)
        self._losses = Window(fewest_recent=3)  # a logged loss is a mean, and so says more than a logged norm
        self._burst = 0
        self._last_spike = -inf
        self._current: _Divergence | None = None  # while it lasts, no other is reported
        self._unhealed: list[_Divergence] = []  # unlike the current one, these do not end by settling at a bad level

    def observe(self, step: int, grad_norm: float | None, loss: float | None) -> Incident | None:
        """Judges one step. Values that are missing, non-finite or exactly 0 (nothing to learn from) are left out."""
        if not (grad_norm and 0 < grad_norm < inf):
            grad_norm = None
        if not (loss and self.judge_loss and isfinite(loss)):
            loss = None
        if grad_norm is None and loss is None:
            self.outlier = False
            return None

        spike = self._norm_spike(step, grad_norm) or self._loss_spike(step, loss)
        self._burst = self._burst + 1 if spike else 0
        self.outlier = 0 < self._burst <= _LONGEST_BURST
        if grad_norm is not None:
            self._norms.add(step, grad_norm)
        if loss is not None:
            self._losses.add(step, loss)

        self._unhealed = [divergence for divergence in self._unhealed if not self._is_back(divergence)]
        if self._current is not None:
            self._end_if_over(self._current)
        elif diverged := self._loss_diverged(step, loss) or self._norm_diverged(step, grad_norm):
            return diverged
        if not self.outlier:
            return None
        self._last_spike = step
        return spike

    @property
    def unhealed(self) -> bool:
        """Whether the run has diverged, and has not come back."""
        return bool(self._unhealed)

    def is_calm(self, step: int) -> bool:
        """Whether nothing suggests that a divergence has begun."""
        if self._unhealed or step - self._last_spike < _DETECTION_STEPS:
            return False
        return self._if_it_lasted(self._norms.last_value, self._losses.last_value) is None

    def is_failing(self) -> bool:
        """Whether the run has diverged, or its last few losses leave little doubt that it is about to."""
        return self.unhealed or self.cut_short(_FAILING_STEPS) is not None

    def cut_short(self, steps: int = _CUT_SHORT_STEPS) -> Incident | None:
        """`diverged` for a run that ends before the detector is sure, as one that explodes is often made to."""
        losses = list(self._losses.points)
        if not losses:
            return None
        end = losses[-1][0]
        first = min(len(losses) - 2, bisect_left(losses, (end + 1 - steps,)))  # two values at the least
        if first <= 0:
            return None
        lowest = min(loss for _, loss in losses[first:])
        diverged = self._if_it_lasted(None, lowest)
        if diverged is None or lowest <= _CUT_SHORT_RISE * abs(diverged.details["usual"]):
            return None
        before = [loss for step, loss in losses if step < diverged.details["onset"]]
        after = [lowest] * max(len(losses) - len(before), 2)  # an explosion's own swings are not the run's noise
        if not is_clear_rise(before or [diverged.details["usual"]], after):
            return None
        return replace(diverged, step=end)

    def blow_up(self) -> int | None:
        """The step at which the loss or the gradient norm shot up, if it has stayed up since."""
        onsets = (
            self._norms.blown_since(_BLOWN_NORM, offset=0 if self.judge_loss else 1),
            self._losses.blown_since(_BLOWN_LOSS, offset=1),
        )
        return min((onset for onset in onsets if onset is not None), default=None)

    def explosion(self) -> int | None:
        """The step from which on every loss, or every norm, has been so high that the weights must be ruined.

        A divergence takes some twenty steps to be sure of, and a user who sees the loss explode stops the run sooner.
        This answers at once. It measures against the largest earlier value, so a noisier run takes more.
        """
        onsets = (
            self._losses.exploded_since(_EXPLODED_LOSS, _EXPLODED_LOSS_OF_ONE_STEP),
            self._norms.exploded_since(_EXPLODED_NORM, _EXPLODED_NORM_OF_ONE_STEP),
        )
        return min(filter(None, onsets), default=None)

    def state(self) -> dict[str, Any]:
        """What `restore` needs to go on exactly as this detector would."""
        return {
            "grad_norm": self._norms.state(),
            "loss": self._losses.state(),
            "burst": self._burst,
            "out": self._current._asdict() if self._current else None,
            "unhealed": [divergence._asdict() for divergence in self._unhealed],
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Goes on from a `state`. Raises an exception for one that `state` cannot have returned."""
        self._norms.restore(state["grad_norm"])
        self._losses.restore(state["loss"])
        self._burst = int(require_finite(state["burst"]))
        self.outlier = 0 < self._burst <= _LONGEST_BURST
        self._current = None
        self._unhealed = []
        if state["out"]:
            self._current = self._restored(state["out"])
            self._unhealed = [self._current]  # for a state that is older than the list
        if "unhealed" in state:
            self._unhealed = [self._restored(stored) for stored in state["unhealed"]]

    def _restored(self, stored: dict[str, Any]) -> _Divergence:
        if not self._window(stored["signal"]).range:
            raise ValueError("the detector's divergence has no history")
        return _Divergence(
            signal=stored["signal"],
            usual=require_finite(stored["usual"]),
            value=require_finite(stored["value"]),
            step=require_finite(stored["step"]),
        )

    def _window(self, signal: str) -> Window:
        return {"loss": self._losses, "grad_norm": self._norms}[signal]

    def _if_it_lasted(self, norm: float | None, loss: float | None) -> Incident | None:
        """The divergence that would be reported if the run went on with these values."""
        trial = copy.deepcopy(self)
        end = max((window.points[-1][0] for window in (self._norms, self._losses) if window.points), default=0)
        for step in range(end + 1, end + 1 + RECENT_STEPS):
            incident = trial.observe(step, norm, loss)
            if incident and incident.is_a("diverged"):
                return incident
        return None

    def _norm_spike(self, step: int, norm: float | None) -> Incident | None:
        norms = self._norms
        if norm is None or len(norms.range) < _RANGE_FOR_SPIKES or norm <= _NORM_SPIKE * norms.top:
            return None
        margin = min(max(_NORM_SPIKE, norms.top / norms.level), _WIDEST_NORM_SPIKE)  # a wide range has a heavy tail
        if norm > max(margin * norms.upper(), self._ordinary_norm()):
            return _spike_finding(step, "grad_norm", norm, norms.level)
        return None

    def _loss_spike(self, step: int, loss: float | None) -> Incident | None:
        losses = self._losses
        if loss is None or len(losses.range) < _RANGE_FOR_SPIKES or loss <= losses.top:
            return None
        upper = losses.upper()
        margin = max(
            _LOSS_SPIKE * abs(upper),
            _LOSS_SPIKE_IN_WIDTHS * (upper - losses.level),
            _LOSS_SPIKE_IN_LEAST_RISES * self._least_rise(),
        )
        if loss > upper + margin:
            return _spike_finding(step, "loss", loss, losses.level)
        return None

    def _ordinary_norm(self) -> float:
        """A norm that is never far out, however small the recent ones were."""
        floor = 0.0 if self.judge_loss else ORDINARY_RL_NORM
        return max(_ORDINARY_NORM * self._norms.highest, floor)

    def _least_rise(self) -> float:
        """The least rise of the loss that matters beside the loss at the start. A loss near 0 multiplies at no cost."""
        return min(_LEAST_RISE_SHARE * self._losses.opening, _LEAST_RISE)

    def _loss_diverged(self, step: int, loss: float | None) -> Incident | None:
        losses = self._losses
        if loss is None or not losses.range:
            return None
        level = losses.level
        held = min(losses.held, loss)
        best = min(level, losses.lowest.level) if losses.lowest else level
        rise = held - best
        if rise <= _SUDDEN_RISE * abs(best) or rise <= self._least_rise() or rise <= losses.usual_rise(best):
            return None
        norm_spikes = self._recent_norm_spikes()
        if not self._is_loss_far_out(held, best, has_norm_spiked=bool(norm_spikes)):
            return None
        if rise <= _JITTERS * losses.jitter() / sqrt(len(losses.range)):
            return None
        usual = level if held - level > _SUDDEN_RISE * abs(level) else best
        onset = losses.onset(usual + _ONSET_SHARE * (held - usual))
        if not losses.has_clearly_risen(onset, usual):
            return None
        return self._report(step, "loss", onset=min([onset, *norm_spikes[:1]]), usual=usual)

    def _recent_norm_spikes(self) -> list[int]:
        """The recent steps whose norm was far above the range."""
        norms = self._norms
        if not norms.range:
            return []
        return [step for step, norm in norms.recent_points() if norm > _NORM_SPIKE * norms.top]

    def _is_loss_far_out(self, held: float, best: float, has_norm_spiked: bool) -> bool:
        """Whether a loss that has `held` is too far above its `best` level.

        Harder data raises the loss too, but leaves the gradients calm. So the calmer they are, the more it takes.
        """
        losses = self._losses
        rise = held - best
        if len(losses.range) < RANGE_FOR_LEVELS:  # the first few values may be low by chance
            factor = _EARLY_SUDDEN_RISE if has_norm_spiked else _EARLY_RISE
            return rise > factor * abs(best)
        if has_norm_spiked and held - losses.level > max(_SUDDEN_RISE * abs(losses.level), self._least_rise()):
            return True
        if not self._norms.range or held > _ABOVE_OPENING * losses.opening:
            return rise > _DOUBLED * abs(best)
        return rise > _TRIPLED * abs(best)

    def _norm_diverged(self, step: int, norm: float | None) -> Incident | None:
        norms = self._norms
        if norm is None or len(norms.range) < RANGE_FOR_LEVELS:
            return None
        level = norms.level
        held = min(norms.held, norm)
        quartile = norms.range[len(norms.range) * 3 // 4]
        if held <= max(_NORM_RISE * level, _NORM_RISE_OVER_QUARTILE * quartile, self._ordinary_norm()):
            return None
        if self._is_loss_falling() and held < _NORM_RISE_WHILE_LEARNING * level:
            return None  # the model has found its way off a plateau
        onset = norms.onset(min(sqrt(level * held), _NORM_ONSET * level))
        if not norms.has_clearly_risen(onset, level):
            return None
        return self._report(step, "grad_norm", onset=onset, usual=level)

    def _is_loss_falling(self) -> bool:
        losses = self._losses
        return bool(losses.range) and losses.now < losses.level - _CLEAR_CHANGE * abs(losses.level)

    def _report(self, step: int, signal: str, onset: int, usual: float) -> Incident:
        """Remembers a divergence, and returns its incident."""
        value = self._window(signal).now
        self._current = _Divergence(signal=signal, usual=usual, value=value, step=step)
        self._unhealed.append(self._current)
        message = (
            f"the {_NAMES[signal]} left its range at step {onset} and stayed out: about {value:.3g}, "
            f"from {usual:.3g}.\nUnless the data changed there, start a new run from weights saved before that step, "
            "with a lower learning_rate or a longer warmup."
        )
        return finding("diverged", message, step=step, signal=signal, onset=onset, value=value, usual=usual)

    def _end_if_over(self, current: _Divergence) -> None:
        """Ends the current divergence once the run is back, or has settled at a level that now fills the window."""
        window = self._window(current.signal)
        fills_window = window.points[0][0] > current.step
        is_level = window.now - window.level < _CLEAR_CHANGE * abs(window.level)
        if self._is_back(current) or (fills_window and is_level):
            self._current = None
            self._losses.lowest = None
            self._norms.highest = 0.0

    def _is_back(self, divergence: _Divergence) -> bool:
        """Whether the recent values all came after the divergence, and their median is near the usual level."""
        window = self._window(divergence.signal)
        usual = divergence.usual
        allowed = min(_BACK_SHARE * (divergence.value - usual), max(abs(usual), self._least_rise()))
        first_recent_step = window.points[len(window.range)][0]
        return window.now < usual + allowed and first_recent_step > divergence.step


def _spike_finding(step: int, signal: str, value: float, usual: float) -> Incident:
    message = f"the {_NAMES[signal]} was {value:.3g}, where {usual:.3g} is usual. That matters only if it lasts."
    return finding("spike", message, step=step, signal=signal, value=value, usual=usual)
