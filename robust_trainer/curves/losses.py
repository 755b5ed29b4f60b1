"""Whether the training loss and the gradients show a run that has stopped learning, or has lost what it had learnt."""

from collections.abc import Iterator
from math import log1p, prod

from ..incidents import Incident, finding
from .curve import Curve, curve_of
from .log import Facts, Log, Row
from .noise import RARE
from .rewards import signal_share

_STRETCH, _STRETCH_ROWS, _FEWEST_STEPS = 0.1, 3, 10
_RISE, _RISE_OF_OPENING, _ENOUGH_RISE = 0.4, 0.15, 0.5  # of the best level; of the first, or this much in any case
_RISE_OVER_FIRST_ROW = 1.0
_FLAT_STEPS, _FLAT_ROWS = 15, 5


def lost_ground(log: Log, facts: Facts) -> Iterator[Incident]:
    """A blow-up that heals in part is too brief for `diverged`, and a slow climb too mild. Only the end can tell."""
    if not facts.has_ended or log.is_rl() or any(code in facts.said for code in ("diverged", "non_finite_weights")):
        return
    loss = curve_of(log, lambda row: row.get("loss") or None)
    if len(loss) <= _STRETCH_ROWS or loss.steps < _FEWEST_STEPS:
        return
    *stretches, end = loss.stretches(_STRETCH, _STRETCH_ROWS)
    first, level = loss.first(0), end.quantile(0.5)
    least = min(_RISE_OF_OPENING * abs((stretches or [first])[0].quantile(0.5)), _ENOUGH_RISE)
    lowest = sorted(loss.parts(_STRETCH_ROWS), key=lambda each: each.quantile(0.5))
    ratios = loss.logarithmic()

    def in_ratios(part: Curve) -> Curve:
        return ratios.between(part.points[0].step, part.points[-1].step)

    def is_far_below(earlier: Curve) -> bool:
        """A run may blow up in its first steps, so one row counts too."""
        reached = earlier.quantile(0.5)
        rise = max((_RISE_OVER_FIRST_ROW if earlier is first else _RISE) * abs(reached), least)
        if level <= reached + rise or end.points[-1].value <= reached + rise / 2:
            return False
        by = 0.0
        if earlier is first:  # one row may be an outlier, which no standard error foresees
            by = rise / 2 if ratios is loss else log1p(rise / reached) / 2
        ends = (end, loss.last(3 * _STRETCH, _STRETCH_ROWS))
        return any(in_ratios(each).exceeds(in_ratios(earlier), by=by, looks=len(lowest)) for each in ends)

    if best := next(filter(is_far_below, [*lowest, first]), None):
        reached = best.quantile(0.5)
        step = best.points[-1].step
        yield finding(
            "not_learning",
            f"the loss ends at {level:.3g}, although it had reached {reached:.3g} by step {step}, so the final model "
            "is worse than an earlier one.\nUnless the data got harder, go back to a checkpoint from about that step, "
            "with a lower learning_rate or max_grad_norm.",
            step=log.last_step,
            cause="loss",
            value=level,
            best=reached,
            best_step=step,
        )


def no_gradient(log: Log, facts: Facts) -> Iterator[Incident]:
    is_rl = log.is_rl()

    def norm(row: Row) -> float | None:
        """Only where there was something to learn from."""
        telling = (signal_share(row) or 0) >= 0.5 and row.get("completions/clipped_ratio") != 1
        return row.get("grad_norm") if (telling if is_rl else row.get("loss")) else None

    if next((row["grad_norm"] for row in reversed(log.rows.values()) if "grad_norm" in row), None) != 0:
        return
    flat = curve_of(log, norm).since(lambda value: value == 0)
    if flat.steps < _FLAT_STEPS or len(flat) < _FLAT_ROWS:
        return
    # A row has the norm of its last step only, and that step's groups may have been the ones without signal.
    if is_rl and prod(1 - (signal_share(log.rows[each.step]) or 0) for each in flat.points) > RARE:
        return
    onset = flat.points[0].step
    progress = Curve([each for each in curve_of(log, "reward" if is_rl else "loss").points if each.step >= onset])
    if progress.trend() != (1 if is_rl else -1):  # some engines log 0 for a norm that they do not compute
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
