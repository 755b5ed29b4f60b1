"""What the evaluations say about a run: that it overfits, keeps the wrong checkpoint, or scales its loss wrongly."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import combinations
from math import hypot, isclose, sqrt
from statistics import median

from ..incidents import Incident, finding
from ..messages import training as messages
from .curve import Curve, curve_of, finite_series
from .log import Facts, Log
from .meanings import direction
from .noise import Noise, chance_bound

Series = list[tuple[int, float]]

_NO_MEASURE = re.compile(r".*_(runtime|per_second|time|num_tokens|frac_non_finite_\w+)")
_RISE, _RISE_OF_FIRST = 0.15, 0.05  # of the best evaluation loss, and of the first
_FEWEST_EVALUATIONS = 3
_EVALUATIONS_TO_SMOOTH = 8
_UNSEEN_WOBBLE = 0.6  # of the best loss, divided by the evaluations since: a rise that may look smooth by chance
_GAIN = 0.002  # of a task metric's value
_LEAST_FACTOR, _SMALL_FACTOR = 2, 3
_FACTOR_TOLERANCE, _SMALL_FACTOR_TOLERANCE = 0.2, 0.07  # dropout and augmentation can double a training loss too
_CLEAR_CHANGE, _AGREEMENT = 0.05, 0.9


def is_measure(key: str) -> bool:
    """Whether this key of an evaluation says something about the model."""
    return key != "epoch" and not _NO_MEASURE.fullmatch(key)


def evaluation_losses(log: Log) -> list[str]:
    return list(filter(is_measure, log.keys("eval_(.*_)?loss")))


def task_metrics(log: Log) -> list[str]:
    """The metrics other than losses of which the name says which way is better."""
    keys = filter(is_measure, log.keys("eval_.*"))
    return [key for key in keys if direction(key) and not re.search(r"loss|perplexity|ppl|nll|rewards/(?!acc)", key)]


def overfitting(log: Log, facts: Facts) -> Iterator[Incident]:
    keys = evaluation_losses(log)
    sets = {key: finite_series(log, key) for key in (["eval_loss"] if "eval_loss" in keys else keys)}
    explained = any(code in facts.said for code in ("diverged", "non_finite_weights"))
    if not sets or log.is_rl() or explained or not all(_has_risen(log, each) for each in sets.values()):
        return
    key, losses = next(iter(sets.items()))
    (best_step, best), (step, last) = min(losses, key=lambda point: point[1]), losses[-1]
    improving = next((name for name in task_metrics(log) if _improved_after(log, name, best_step)), None)
    if facts.keeps_best:
        harmless = "The best checkpoint is the one that is kept."
    elif improving:
        harmless = f"But {improving} has improved since, so the model may only have grown more sure of itself."
    elif len(sets) > 1 and any(each[-1][1] < each[0][1] for each in sets.values()):
        harmless = "Sets with names often probe other data, and one of them still ends better than it began."
    else:
        harmless = ""
    remedy = (
        f"The last model is the one that is kept. Use a checkpoint from about step {best_step}, or set "
        "load_best_model_at_end=True, train for fewer steps, or add data."
    )
    yield finding(
        "overfitting",
        f"{key} has risen to {last:.4g}, from its best of {best:.4g} at step {best_step}.\n{harmless or remedy}",
        severity="info" if harmless else None,
        step=step,
        metric=key,
        value=last,
        best=best,
        best_step=best_step,
    )


def _has_risen(log: Log, losses: Series) -> bool:
    """The last value is far above the best, the one before it is on its way, and neither is a wobble."""
    values = [value for _, value in losses]
    if len(values) < _FEWEST_EVALUATIONS:
        return False
    best = min(values)
    turn = values.index(best)
    after = values[turn:]
    rise = after[-1] - best
    least = max(_RISE * abs(best), _RISE_OF_FIRST * abs(values[0]))
    if len(after) < _FEWEST_EVALUATIONS or rise <= least or after[-2] - best <= least / 3:
        return False
    reach = int(len(values) >= _EVALUATIONS_TO_SMOOTH)  # the best of many is a lucky one, so its neighbours count too
    steady_rise = median(values[-1 - reach :]) - median(values[max(turn - reach, 0) : turn + reach + 1])
    if steady_rise <= _wobble(values, turn) * chance_bound(len(values), looks=len(values)):
        return False
    # A few evaluations say little about their own noise, so a small rise counts only if the training loss fell.
    if rise > _UNSEEN_WOBBLE * abs(best) / (len(after) - 1):
        return True
    training = curve_of(log, "loss").between(losses[turn][0], losses[-1][0])
    return Curve(training.points).trend() < 0


def _wobble(values: list[float], turn: int) -> float:
    """The noise of a gap between two evaluations, at the level of the best one, which stands at `turn`.

    So few values bend too much for `Noise`. What counts here is each move against the shape of a U, after the first
    quarter: a rise before the best, or a fall after it.
    """
    moves = []
    for at in range(min(len(values) // 4, turn), len(values) - 1):
        before, after = values[at : at + 2]
        if (after > before) == (at < turn):
            level = max(abs(before), abs(after))
            moves.append((after - before) * abs(values[turn]) / level if level else 0.0)
    return hypot(*moves) / sqrt(max(len(moves), 1))


def _improved_after(log: Log, key: str, step: int) -> bool:
    values = [(at, direction(key) * value) for at, value in finite_series(log, key)]
    then = [value for at, value in values if at <= step]
    return bool(then) and values[-1][1] > then[-1] + _GAIN * abs(then[-1])


def misscaled(log: Log, facts: Facts) -> Iterator[Incident]:
    """Evaluation has no accumulation, so a training loss that is summed over it stays a whole multiple."""
    evaluations = [(step, loss) for step, loss in finite_series(log, "eval_loss") if loss > 0]
    if len(evaluations) < _FEWEST_EVALUATIONS or log.is_rl() or "loss_misscaled" in facts.said:
        return
    points, ratios = curve_of(log, "loss").points, []
    reach = max(len(points) // (4 * len(evaluations)), 1)
    for step, loss in evaluations:
        at = bisect_left(points, (step,))
        if step and (near := points[max(at - reach + 1, 0) : at + reach + 1]) and near[0].step <= step:
            ratios.append(median(each.value for each in near) / loss)
    factor = round(min(max(0, median(ratios)), 2**20)) if len(ratios) >= _FEWEST_EVALUATIONS else 0
    tolerance = _SMALL_FACTOR_TOLERANCE if factor <= _SMALL_FACTOR else _FACTOR_TOLERANCE
    near_it = sum(isclose(each, factor, rel_tol=tolerance) for each in ratios)
    if factor >= _LEAST_FACTOR and near_it >= max(0.8 * len(ratios), _FEWEST_EVALUATIONS):
        possible = facts.factors is None or any(isclose(each, factor, rel_tol=tolerance) for each in facts.factors)
        yield messages.loss_is_multiple_of_evaluation(factor, len(ratios), evaluations[-1][0], fits_batching=possible)


def against_the_loss(log: Log, metric: str, greater_is_better: bool) -> Iterator[Incident]:
    """For a metric of unknown meaning: it has got steadily worse, as declared, while the evaluation loss fell."""
    way, losses = 1 if greater_is_better else -1, evaluation_losses(log)
    beside = max((key for key in losses if metric.startswith(key.removesuffix("loss"))), key=len, default="")
    scores = dict(finite_series(log, metric))
    pairs = [(loss, way * scores[step]) for step, loss in finite_series(log, beside) if step in scores][:64]
    if len(pairs) < _FEWEST_EVALUATIONS:
        return
    falls = [
        1 - last / first if first > 0 else last / first - 1 if first else 0
        for first, last in zip(pairs[0], pairs[-1], strict=True)
    ]
    both = [a[0] > b[0] and a[1] > b[1] for a, b in combinations(pairs, 2)]
    noise = Noise([score for _, score in pairs])
    is_clear = pairs[0][1] - pairs[-1][1] > noise.bound() * noise.deviation * sqrt(2)
    is_long = len(pairs) > _FEWEST_EVALUATIONS + 1
    is_sure = (min(falls) > _CLEAR_CHANGE and is_clear) or (min(falls) > 0 and is_long)
    if is_sure and sum(both) >= _AGREEMENT * len(both):
        change = f"from {way * pairs[0][1]:.4g} to {way * pairs[-1][1]:.4g}"
        yield messages.best_metric_backwards(
            metric, greater_is_better, f"it went steadily {change} while {beside} fell"
        )


def wrong_best(log: Log) -> Iterator[Incident]:
    """A file does not name the metric, but its best value is one of that metric's."""
    if log.best_metric is None:
        return
    series = {key: [value for _, value in finite_series(log, key)] for key in filter(is_measure, log.keys("eval_.*"))}
    named = {key: values for key, values in series.items() if log.best_metric in values}
    worst = [
        key
        for key, values in named.items()
        if direction(key)
        and 0 <= min(values) < max(values)
        and log.best_metric == (min, max)[direction(key) < 0](values)
    ]
    if worst and len(worst) == len(named):
        yield messages.best_metric_backwards(worst[0], direction(worst[0]) < 0)
