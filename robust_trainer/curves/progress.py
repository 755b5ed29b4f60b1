"""What a run achieved: each measure from start to end, and whether any of them shows that it learned."""

from typing import NamedTuple

from .curve import Curve, curve_of, nonzero_losses
from .log import Log, Series
from .metrics import direction, evaluation_losses, task_metrics
from .rewards import reward_functions

_OPENING = 0.05  # of the steps
_ENDING = 0.1
_LEAST_GAIN = 0.01  # of an evaluation's first value


class Change(NamedTuple):
    """How one metric moved. `improved` is `None` for a single value. `best` and `best_step` are for evaluations."""

    metric: str
    start: float
    end: float
    improved: bool | None
    best: float | None = None
    best_step: int | None = None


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
        *(_of_evaluations(key, series, log.best_metric) for key, series in evaluations if series),
        *(_of_training(key, curve) for key, curve in curves.items() if curve),
    ]


def evidence(changes: list[Change]) -> Change | None:
    """The measure that shows that the run learned. One reward function of several, or one side of them, does not.

    Evaluations overrule the training curves, and a metric may move by chance while no loss does.
    """
    judged = [change for change in changes if change.improved is not None and not change.metric.startswith("rewards/")]
    losses = [change for change in judged if change.metric.endswith("loss")]
    if losses and not any(loss.improved for loss in losses):
        return None
    evaluations = [change for change in judged if change.best is not None]
    return next((change for change in evaluations or judged if change.improved), None)


def _of_evaluations(key: str, series: Series, best_metric: float | None) -> Change:
    sign = direction(key) or -1
    start = series[0][1]
    end = series[-1][1]
    best_step, best = max(series, key=lambda point: sign * point[1])
    improved = None
    if len(series) > 1:
        of_kept_model = best if best == best_metric else end
        improved = sign * (of_kept_model - start) > _LEAST_GAIN * abs(start)
    return Change(metric=key, start=start, end=end, improved=improved, best=best, best_step=best_step)


def _of_training(key: str, curve: Curve) -> Change:
    improved = None
    if len(curve) > 1:
        good_trend = -1 if key == "loss" else 1
        improved = curve.trend() == good_trend
    return Change(metric=key, start=curve.first(_OPENING).mean, end=curve.last(_ENDING).mean, improved=improved)
