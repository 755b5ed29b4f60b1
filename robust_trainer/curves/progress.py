"""What a run achieved: each measure from start to end, and whether any of them shows that it learned."""

from typing import NamedTuple

from .curve import Curve, curve_of, finite_series
from .evaluations import evaluation_losses, task_metrics
from .log import Log
from .meanings import direction
from .rewards import reward_functions

_OPENING, _ENDING = 0.05, 0.1
_LEAST_GAIN = 0.01  # of an evaluation's first value


class Change(NamedTuple):
    """`improved` is `None` for a single value. `best` and `best_step` are for evaluations."""

    metric: str
    start: float
    end: float
    improved: bool | None
    best: float | None = None
    best_step: int | None = None


def changes(log: Log) -> list[Change]:
    """The evaluations first, since they say the most."""
    is_rl = log.is_rl()
    evaluated = task_metrics(log) + ([] if is_rl else evaluation_losses(log))
    trained = ["reward", *reward_functions(log).values()] if is_rl else ["loss", "rewards/accuracies"]
    curves = {key: curve_of(log, (lambda row: row.get("loss") or None) if key == "loss" else key) for key in trained}
    return [
        *(_of_evaluations(key, series, log.best_metric) for key in evaluated if (series := finite_series(log, key))),
        *(_of_training(key, curve) for key, curve in curves.items() if curve),
    ]


def evidence(found: list[Change]) -> Change | None:
    """The measure that shows that the run learned. One reward function of several, or one side of them, does not.

    Evaluations overrule the training curves, and a metric may move by chance while no loss does.
    """
    judged = [each for each in found if each.improved is not None and not each.metric.startswith("rewards/")]
    losses = [each.improved for each in judged if each.metric.endswith("loss")]
    deciding = [each for each in judged if each.best is not None] or judged
    return next((each for each in deciding if each.improved), None) if any(losses or [True]) else None


def _of_evaluations(key: str, series: list[tuple[int, float]], best_metric: float | None) -> Change:
    way, (_, start), (_, end) = direction(key) or -1, series[0], series[-1]
    step, best = max(series, key=lambda point: way * point[1])
    kept = best if best == best_metric else end
    return Change(key, start, end, way * (kept - start) > _LEAST_GAIN * abs(start) if series[1:] else None, best, step)


def _of_training(key: str, curve: Curve) -> Change:
    improved = curve.trend() == (-1 if key == "loss" else 1) if len(curve) > 1 else None
    return Change(key, curve.first(_OPENING).mean, curve.last(_ENDING).mean, improved)
