"""`not_learning`: a loss that ends far above its best, a gradient that stays 0, or scores no better than a baseline.

The first catches a blow-up that heals only in part, and a climb that is too slow for `diverged`. A flat or noisy loss
stays quiet, and so does a bump that heals. A gradient of 0 stays quiet while the loss falls all the same, and in RL
rows whose groups had no signal.
"""

from collections.abc import Iterator
from math import log1p, prod

from ..incidents import Incident, finding
from .curve import Curve, curve_of, nonzero_losses
from .log import Facts, Log, Row
from .noise import RARE
from .rewards import signal_share

_FEWEST_STEPS = 10
_STRETCH = 0.1  # of the steps
_STRETCH_ROWS = 3
_RISE = 0.4  # of the earlier level
_RISE_OVER_FIRST_ROW = 1.0  # of that row's loss
_RISE_OF_OPENING = 0.15  # of the opening level, so that a loss near 0 may wobble
_ENOUGH_RISE = 0.5  # whatever the opening level

_ZERO_NORM_STEPS = 15
_ZERO_NORM_ROWS = 5
_ENOUGH_SIGNAL = 0.5  # the share of an RL row's groups with signal, from which on it should have a gradient


def no_better_than_baseline(result: str, figures: str, cause: str, advice: str) -> Incident:
    """For a model whose scores on fixed rows have failed in the way that `result` names."""
    problems = {
        "worse": "the model ends worse than it began",
        "unmoved": "the model ends no better than it began",
        "slight": "the model ends hardly better than it began",
        "renumbered": "the model gives the wrong classes",
        "reversed": "the model has learned the opposite of what the evaluation prefers",
        "one answer": "the model has had no task to learn",
        "copy": "the model has only learned to copy",
        "format": "the model has learned the format of the answers, and not how they follow from their prompts",
    }
    problem = problems.get(result, "the model ends no better than one that ignores its input")
    return finding("not_learning", f"{problem}: {figures}\n{advice}", cause="scores", result=result, likely=cause)


def loss_rose(log: Log, facts: Facts) -> Iterator[Incident]:
    """Finds a run that ends with a much higher loss than it had reached.

    A blow-up that heals in part is too brief for `diverged`, and a slow climb too mild. Only the end can tell.
    """
    if not facts.has_ended or log.is_rl() or facts.has_blown_up:
        return
    loss = nonzero_losses(log)
    if len(loss) <= _STRETCH_ROWS or loss.steps < _FEWEST_STEPS:
        return
    best = _stretch_far_below_the_end(loss)
    if best is None:
        return
    level = loss.last(_STRETCH, _STRETCH_ROWS).median
    step = best.points[-1].step
    yield finding(
        "not_learning",
        f"the loss ends at {level:.3g}, although it had reached {best.median:.3g} by step {step}, so the final model "
        "is worse than an earlier one.\nUnless the data got harder, start a new run from that step's weights, "
        "with a lower learning_rate or max_grad_norm.",
        step=log.last_step,
        cause="loss",
        value=level,
        best=best.median,
        best_step=step,
    )


def _stretch_far_below_the_end(loss: Curve) -> Curve | None:
    """The lowest stretch that lies far below the end, and by more than chance explains."""
    *earlier_stretches, end = loss.stretches(_STRETCH, _STRETCH_ROWS)
    longer_end = loss.last(3 * _STRETCH, _STRETCH_ROWS)
    first_row = loss.first(0)
    opening = earlier_stretches[0] if earlier_stretches else first_row
    least_rise = min(_RISE_OF_OPENING * abs(opening.median), _ENOUGH_RISE)
    candidates = sorted(loss.parts(_STRETCH_ROWS), key=lambda part: part.median)
    logarithms = loss.logarithmic()

    def is_far_below(earlier: Curve, rise: float) -> bool:
        return end.median > earlier.median + rise and end.points[-1].value > earlier.median + rise / 2

    def is_clearly_below(earlier: Curve, by: float = 0.0) -> bool:
        low = _same_steps(logarithms, earlier)
        return any(_same_steps(logarithms, high).exceeds(low, by, len(candidates)) for high in (end, longer_end))

    for stretch in candidates:
        if is_far_below(stretch, max(_RISE * abs(stretch.median), least_rise)) and is_clearly_below(stretch):
            return stretch

    # A run may blow up in its first steps, so the first row counts too. But one row may be an outlier, which no
    # standard error foresees, so half of the rise must be left after all that chance explains.
    rise = max(_RISE_OVER_FIRST_ROW * abs(first_row.median), least_rise)
    if not is_far_below(first_row, rise):
        return None
    compared_rise = rise if logarithms is loss else log1p(rise / first_row.median)
    if is_clearly_below(first_row, by=compared_rise / 2):
        return first_row
    return None


def _same_steps(curve: Curve, part: Curve) -> Curve:
    return curve.between(part.points[0].step, part.points[-1].step)


def no_gradient(log: Log, facts: Facts) -> Iterator[Incident]:
    """Finds a gradient norm that has stayed exactly 0, although there was something to learn from."""
    logged_norms = log.series("grad_norm")
    if not logged_norms or logged_norms[-1][1] != 0:
        return
    is_rl = log.is_rl()
    zeros = curve_of(log, lambda row: _norm_if_expected(row, is_rl)).trailing_zeros()
    if zeros.steps < _ZERO_NORM_STEPS or len(zeros) < _ZERO_NORM_ROWS:
        return
    # A row has the norm of its last step only, and that step's groups may have been the ones without signal.
    if is_rl and prod(1 - (signal_share(log.rows[point.step]) or 0) for point in zeros.points) > RARE:
        return
    onset = zeros.points[0].step
    if _has_improved_since(log, onset):  # some engines log 0 for a norm that they do not compute
        return
    yield finding(
        "not_learning",
        f"the gradient norm has been exactly 0 since step {onset}, although there was something to learn from, "
        "so only weight decay and momentum move the weights.\nLook for a detach() or a hook on the way from the "
        "loss to the weights, and for activations that have saturated.",
        severity=None if facts.logs_true_norm else "info",
        step=log.last_step,
        cause="gradient",
        onset=onset,
    )


def _norm_if_expected(row: Row, is_rl: bool) -> float | None:
    """The row's gradient norm, but only where there was something to learn from."""
    if is_rl:
        is_expected = (signal_share(row) or 0) >= _ENOUGH_SIGNAL and row.get("completions/clipped_ratio") != 1
    else:
        is_expected = bool(row.get("loss"))
    return row.get("grad_norm") if is_expected else None


def _has_improved_since(log: Log, step: int) -> bool:
    if log.is_rl():
        return curve_of(log, "reward").between(step, log.last_step).alone().trend() > 0
    return curve_of(log, "loss").between(step, log.last_step).alone().trend() < 0
