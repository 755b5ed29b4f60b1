"""What the evaluations say about a run: that it overfits, keeps the wrong checkpoint, or scales its loss wrongly.

Overfitting needs the last two evaluations above the best, so that one bad one stays quiet, and with several named sets
all must have risen. Evaluations are few, so their noise is measured on the moves against the shape of a U. RL is not
judged, nor a run that another warning explains.

An evaluation does not accumulate, so a training loss that is summed over micro-batches stays a whole multiple of
`eval_loss`. In a guarded run that is only a note unless the factor fits the accumulation steps and the ranks.

Upstream keeps the first of the checkpoints that tie. That is wrong if a later one has a loss that is lower by over 10%
and by over 0.1, unless the metric is perfect.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import combinations
from math import hypot, isclose, sqrt
from statistics import median

from ..incidents import Incident, finding
from ..messages import loss as loss_messages
from ..messages import training as messages
from .curve import curve_of
from .log import Facts, Log, Series
from .metrics import direction, evaluation_losses, evaluation_measures, is_perfect, task_metrics
from .noise import Noise, chance_bound

_FEWEST_EVALUATIONS = 3

# Overfitting.
_RISE = 0.15  # of the best evaluation loss
_RISE_OF_FIRST = 0.05  # of the first
_EVALUATIONS_TO_SMOOTH = 8
_UNSEEN_WOBBLE = 0.6  # of the best loss, divided by the evaluations since: a rise that may look smooth by chance
_GAIN = 0.002  # of a task metric's value

# A training loss that is a multiple of the evaluation loss.
_LEAST_FACTOR = 2
_LARGEST_FACTOR = 2**20
_FACTOR_TOLERANCE = 0.2
_SMALL_FACTOR = 3
_SMALL_FACTOR_TOLERANCE = 0.07  # dropout and augmentation can double a training loss too
_SHARE_NEAR_FACTOR = 0.8  # of the evaluations

# A metric that runs against the loss.
_MOST_COMPARED = 64  # evaluations
_EVALUATIONS_FOR_ANY_FALL = 5
_CLEAR_FALL = 0.05  # of the first value
_AGREEMENT = 0.9  # of all pairs of evaluations

# A tie in the metric for the best model. The later loss must be lower by both.
_TIE_SHARE = 0.1
_TIE_GAP = 0.1


def overfitting(log: Log, facts: Facts) -> Iterator[Incident]:
    """Finds an evaluation loss that has turned and risen. Where there are only named sets, all of them must have."""
    if log.is_rl() or facts.has_blown_up:
        return
    keys = evaluation_losses(log)
    if "eval_loss" in keys:
        keys = ["eval_loss"]
    sets = [log.finite_series(key) for key in keys]
    if not sets or not all(_has_risen(log, losses) for losses in sets):
        return
    best_step, best = min(sets[0], key=lambda point: point[1])
    step, last = sets[0][-1]
    excuse = _why_harmless(log, facts, sets, best_step)
    remedy = (
        f"The last model is the one that is kept. Use a checkpoint from about step {best_step}, or set "
        "load_best_model_at_end=True and save as often as you evaluate, train for fewer steps, or add data."
    )
    yield finding(
        "overfitting",
        f"{keys[0]} has risen to {last:.4g}, from its best of {best:.4g} at step {best_step}.\n{excuse or remedy}",
        severity="info" if excuse else None,
        step=step,
        metric=keys[0],
        value=last,
        best=best,
        best_step=best_step,
    )


def _why_harmless(log: Log, facts: Facts, sets: list[Series], best_step: int) -> str | None:
    if facts.keeps_best:
        return "The best checkpoint is the one that is kept."
    for metric in task_metrics(log):
        if _improved_after(log, metric, best_step):
            return f"But {metric} has improved since, so the model may only have grown more sure of itself."
    if len(sets) > 1 and any(losses[-1][1] < losses[0][1] for losses in sets):
        return "Sets with names often probe other data, and one of them still ends better than it began."
    return None


def _has_risen(log: Log, losses: Series) -> bool:
    """Whether the last value is far above the best, the one before it is on its way, and neither is a wobble."""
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
    steady_rise = rise
    if len(values) >= _EVALUATIONS_TO_SMOOTH:  # the best of many is a lucky one, so its neighbours count too
        steady_rise = median(values[-2:]) - median(values[max(turn - 1, 0) : turn + 2])
    if steady_rise <= _wobble(values, turn) * chance_bound(len(values), looks=len(values)):
        return False
    # A few evaluations say little about their own noise, so a small rise counts only if the training loss fell.
    if rise > _UNSEEN_WOBBLE * abs(best) / (len(after) - 1):
        return True
    return curve_of(log, "loss").between(losses[turn][0], losses[-1][0]).alone().trend() < 0


def _wobble(values: list[float], turn: int) -> float:
    """The noise of a gap between two evaluations, at the level of the best one, which stands at `turn`.

    So few values bend too much for `Noise`. What counts here is each move against the shape of a U, after the first
    quarter: a rise before the best, or a fall after it.
    """
    moves = []
    for index in range(min(len(values) // 4, turn), len(values) - 1):
        before, after = values[index : index + 2]
        if (after > before) == (index < turn):
            level = max(abs(before), abs(after))
            moves.append((after - before) * abs(values[turn]) / level if level else 0.0)
    return hypot(*moves) / sqrt(max(len(moves), 1))


def _improved_after(log: Log, metric: str, step: int) -> bool:
    scores = [(at, direction(metric) * value) for at, value in log.finite_series(metric)]
    earlier = [score for at, score in scores if at <= step]
    return bool(earlier) and scores[-1][1] > earlier[-1] + _GAIN * abs(earlier[-1])


def misscaled(log: Log, facts: Facts) -> Iterator[Incident]:
    """Finds a training loss that stays a whole multiple of the evaluation loss.

    Evaluation has no accumulation, so that is how a loss shows which is summed over the micro-batches.
    """
    evaluations = [(step, loss) for step, loss in log.finite_series("eval_loss") if loss > 0]
    if len(evaluations) < _FEWEST_EVALUATIONS or log.is_rl() or "loss_misscaled" in facts.warned_of:
        return
    ratios = _loss_ratios(log, evaluations)
    if len(ratios) < _FEWEST_EVALUATIONS:
        return
    factor = round(min(max(0, median(ratios)), _LARGEST_FACTOR))
    tolerance = _SMALL_FACTOR_TOLERANCE if factor <= _SMALL_FACTOR else _FACTOR_TOLERANCE
    near_factor = sum(isclose(ratio, factor, rel_tol=tolerance) for ratio in ratios)
    if factor < _LEAST_FACTOR or near_factor < max(_SHARE_NEAR_FACTOR * len(ratios), _FEWEST_EVALUATIONS):
        return
    fits = facts.batch_factors is None or any(
        isclose(possible, factor, rel_tol=tolerance) for possible in facts.batch_factors
    )
    yield loss_messages.loss_is_multiple_of_evaluation(factor, len(ratios), evaluations[-1][0], fits_batching=fits)


def _loss_ratios(log: Log, evaluations: Series) -> list[float]:
    """For each evaluation, the median of the training losses around it, divided by its own loss."""
    points = curve_of(log, "loss").points
    radius = max(len(points) // (4 * len(evaluations)), 1)
    ratios = []
    for step, loss in evaluations:
        index = bisect_left(points, (step,))
        around = points[max(index - radius + 1, 0) : index + radius + 1]
        if step and around and around[0].step <= step:
            ratios.append(median(point.value for point in around) / loss)
    return ratios


def against_the_loss(log: Log, metric: str, greater_is_better: bool) -> Iterator[Incident]:
    """Finds a metric of unknown meaning that has got steadily worse, as declared, while the evaluation loss fell."""
    sign = 1 if greater_is_better else -1
    loss_key = _loss_beside(log, metric)
    loss_at = dict(log.finite_series(loss_key))
    metric_at = dict(log.finite_series(metric))
    steps = [step for step in loss_at if step in metric_at][:_MOST_COMPARED]
    if len(steps) < _FEWEST_EVALUATIONS:
        return
    losses = [loss_at[step] for step in steps]
    scores = [sign * metric_at[step] for step in steps]
    if _fall_together(losses, scores):
        evidence = f"it went steadily from {sign * scores[0]:.4g} to {sign * scores[-1]:.4g} while {loss_key} fell"
        yield messages.best_metric_backwards(metric, greater_is_better, evidence)


def _loss_beside(log: Log, metric: str) -> str:
    """The key of the loss on the same evaluation set as `metric`; empty if there is none."""
    of_same_set = [key for key in evaluation_losses(log) if metric.startswith(key.removesuffix("loss"))]
    return max(of_same_set, key=len, default="")


def _fall_together(losses: list[float], scores: list[float]) -> bool:
    """Whether both fell between nearly any two evaluations. Over only a few, the fall must be large and clear."""
    pairs = combinations(range(len(losses)), 2)
    both_fell = [losses[first] > losses[second] and scores[first] > scores[second] for first, second in pairs]
    if sum(both_fell) < _AGREEMENT * len(both_fell):
        return False
    smaller_fall = min(_relative_fall(losses), _relative_fall(scores))
    if len(losses) >= _EVALUATIONS_FOR_ANY_FALL:
        return smaller_fall > 0
    noise = Noise(scores)
    return smaller_fall > _CLEAR_FALL and scores[0] - scores[-1] > noise.bound() * noise.deviation * sqrt(2)


def _relative_fall(values: list[float]) -> float:
    """How far the last value lies below the first, as a share of the first's size."""
    if values[0] > 0:
        return 1 - values[-1] / values[0]
    if values[0] < 0:
        return values[-1] / values[0] - 1
    return 0.0


def tied_best(log: Log, metric: str) -> Iterator[Incident]:
    """Finds a best checkpoint that only ties in `metric` with a later evaluation, whose loss is clearly lower.

    Upstream keeps the first of equals. That costs nothing where the metric is perfect.
    """
    loss_key = _loss_beside(log, metric)
    loss_at = dict(log.finite_series(loss_key))
    metric_at = dict(log.finite_series(metric))
    kept = log.shipped_step
    if log.is_rl() or kept not in loss_at or kept not in metric_at or is_perfect(metric, metric_at[kept]):
        return
    tied = [step for step in loss_at if step >= kept and metric_at.get(step) == metric_at[kept]]
    better = min(tied, key=loss_at.__getitem__)
    if loss_at[kept] - loss_at[better] > max(_TIE_SHARE * abs(loss_at[kept]), _TIE_GAP):
        yield messages.best_metric_tied(
            metric, metric_at[kept], loss_key, kept=(kept, loss_at[kept]), better=(better, loss_at[better])
        )


def wrong_best(log: Log) -> Iterator[Incident]:
    """Finds a `best_metric` that is a tie, or its metric's worst value. A file has the values, but not the name."""
    if log.best_metric is None:
        return
    values = {key: [value for _, value in log.finite_series(key)] for key in evaluation_measures(log)}
    candidates = [key for key in values if log.best_metric in values[key]]
    if candidates and all(_is_worst(log.best_metric, key, values[key]) for key in candidates):
        yield messages.best_metric_backwards(candidates[0], greater_is_better=direction(candidates[0]) < 0)
        return
    ties = [next(tied_best(log, key), None) for key in candidates]
    if all(ties):
        yield from filter(None, ties[:1])


def _is_worst(value: float, metric: str, values: list[float]) -> bool:
    """Whether the name says that this is the worst of the `values`. Negative ones may have been negated on purpose."""
    if not direction(metric) or not 0 <= min(values) < max(values):
        return False
    if direction(metric) > 0:
        return value == min(values)
    return value == max(values)
