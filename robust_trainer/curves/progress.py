"""What a run achieved: each measure from its start to the model that is shipped, and whether it improved."""

from itertools import pairwise
from math import hypot, sqrt
from typing import NamedTuple

from .curve import Curve, curve_of, nonzero_losses
from .log import Log, Series
from .metrics import direction, evaluation_losses, task_metrics
from .rewards import reward_functions

_OPENING = 0.05  # of the steps
_ENDING = 0.1
_LEAST_GAIN = 0.05  # of an evaluation's first value
_LEAST_GAIN_OF_SHARE = 0.05  # for a metric between 0 and 1, which a few rows can move
_SETBACKS = 2  # how many times its usual setback an evaluation must have gained
_STEEP_FALL = 0.5  # what is left of a loss


class Change(NamedTuple):
    """How one metric moved. `improved` is `None` for a single value.

    `best`, `best_step` and `shipped` are for evaluations. `shipped` is the value of the model that is shipped.
    """

    metric: str
    start: float
    end: float
    improved: bool | None
    best: float | None = None
    best_step: int | None = None
    shipped: float | None = None


def changes(log: Log) -> list[Change]:
    """How each measure of the run moved. The evaluations come first, since they say the most."""
    evaluated = task_metrics(log)
    if log.is_rl():
        curves = {key: curve_of(log, key) for key in ("reward", *reward_functions(log).values())}
    else:
        evaluated += evaluation_losses(log)
        curves = {"loss": nonzero_losses(log), "rewards/accuracies": curve_of(log, "rewards/accuracies")}
    evaluations = [(key, log.finite_series(key)) for key in evaluated]
    return [
        *(of_evaluations(key, series, log.shipped_step) for key, series in evaluations if series),
        *(of_training(key, curve) for key, curve in curves.items() if curve),
    ]


def of_evaluations(key: str, series: Series, shipped_step: int) -> Change:
    """How an evaluation's measure moved. Whether it improved is judged for the model of `shipped_step`."""
    sign = direction(key) or -1
    best_step, best = max(series, key=lambda point: sign * point[1])
    until_shipped = [value for step, value in series if step <= shipped_step]
    improved = None
    if len(series) > 1:
        improved = _has_gained(key, [sign * value for value in until_shipped])
    return Change(
        metric=key,
        start=series[0][1],
        end=series[-1][1],
        improved=improved,
        best=best,
        best_step=best_step,
        shipped=until_shipped[-1] if until_shipped else None,
    )


def _has_gained(key: str, scores: list[float]) -> bool:
    """Whether the last score is clearly above the first. Evaluations are few, so their setbacks stand for the noise."""
    if len(scores) < 2:
        return False
    least = _LEAST_GAIN * abs(scores[0])
    if not key.endswith("loss") and max(map(abs, scores)) <= 1:
        least = _LEAST_GAIN_OF_SHARE
    setbacks = [before - after for before, after in pairwise(scores) if after < before]
    noise = hypot(*setbacks) / sqrt(max(len(setbacks), 1))
    return scores[-1] - scores[0] > max(least, _SETBACKS * noise)


def of_training(key: str, curve: Curve) -> Change:
    """How a training curve moved, which must not be empty."""
    improved = None
    if len(curve) > 1 and key == "loss":
        improved = curve.trend() < 0 or _has_fallen_steeply(curve)
    elif len(curve) > 1:
        improved = curve.trend() > 0
    return Change(metric=key, start=curve.first(_OPENING).mean, end=curve.last(_ENDING).mean, improved=improved)


def _has_fallen_steeply(loss: Curve) -> bool:
    """Whether the whole last third lies far below the opening. Over a few rows, `trend` takes such a fall for noise."""
    return loss.last(1 / 3).quantile(1) < _STEEP_FALL * loss.first(_OPENING).quantile(0)
