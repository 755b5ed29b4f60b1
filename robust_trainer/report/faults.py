"""What a log alone gives away about non-finite values, missing steps and the learning rate.

Stock logs hide a NaN loss as 0.0, but fp16 also logs a non-finite norm for each overflow that its scaler absorbs, and
a GRPO loss is 0.0 by design. So one bad row proves little. What does is that the run never came back.
"""

from collections.abc import Iterator
from math import isfinite
from statistics import median

from ..curves.curve import tail
from ..curves.evaluations import evaluation_losses
from ..curves.log import Log, Row
from ..incidents import Incident
from ..messages import data as data_messages
from ..messages import steps as step_messages
from ..messages import weights as weight_messages
from ..messages.training import learning_rate_zero

Rows = list[tuple[int, Row]]

_SCALER_SEARCH_STEPS = 20  # a loss scaler may overflow this long while it looks for its first scale
_ZERO_RATE, _IDLE_ROWS, _IDLE_SHARE = 1e-12, 3, 0.1
_LASTING_ROWS, _FREQUENT_ROWS, _FREQUENT_SHARE = 3, 10, 1 / 3
_MEMORISED, _MEMORISED_AT_ONCE, _LEARNT = 0.05, 0.5, 0.7


def no_steps(log: Log) -> Iterator[Incident]:
    if log.global_step == 0 and log.last_step == 0:
        yield data_messages.no_step_in_log()


def dead_learning_rate(log: Log, rl: bool) -> Iterator[Incident]:
    rows = [(step, row) for step, row in log.rows.items() if "learning_rate" in row]
    dead = tail(rows, lambda row: abs(row["learning_rate"]) < _ZERO_RATE)
    # A schedule is 0 at its first and last step, and stays put while a loss scaler overflows.
    idle = [step for step, row in dead if step not in (1, log.max_steps) and _finite(row, "grad_norm")]
    throughout = len(dead) == len(rows)
    if not idle or not (throughout or (len(idle) >= _IDLE_ROWS and idle[-1] - idle[0] >= _IDLE_SHARE * log.last_step)):
        return
    if not rl and _learnt(dead):  # the log shows the first parameter group only
        return
    yield learning_rate_zero(dead[0][0], dead[-1][0], throughout=throughout)


def hidden_non_finite(log: Log, rl: bool) -> Iterator[Incident]:
    rows = log.training()
    if fatal := _dead_weights(rows, rl) or (not rl and _vanished_loss(log, rows)):
        yield fatal
    elif not rows and (totals := [step for step, loss in log.series("train_loss") if not isfinite(loss)]):
        yield weight_messages.logged_mean_loss(step=totals[0])
    else:
        yield from _survived(rows)
    for key in evaluation_losses(log):
        losses = log.series(key)
        if bad := [step for step, loss in losses if not isfinite(loss)]:
            has_passed = bad[-1] != losses[-1][0]
            yield step_messages.logged_non_finite_evaluations(
                step=bad[0], key=key, count=len(bad), evaluations=len(losses), has_passed=has_passed
            )


def guard_metrics(log: Log) -> Iterator[Incident]:
    """What a guarded run has counted, in case its incidents are not at hand."""
    rows, skips = log.training(), [(step, n) for step, n in log.series("skipped_steps") if 0 < n < 2**63]
    lost = tail(rows, lambda row: row.get("frac_non_finite_loss") == row.get("frac_non_finite_grad") == 1)
    if skips and skips[-1][1] >= log.last_step:
        yield step_messages.logged_all_skipped(step=skips[-1][0])
    elif skips:
        yield step_messages.logged_skips(step=skips[0][0], skipped=skips[-1][1], updates=log.last_step)
    elif len(lost) >= 2 and not _finite(lost[-1][1], "grad_norm"):
        yield weight_messages.logged_nothing_withheld(step=lost[0][0], last_good=_step_before(rows, len(lost) + 1))
    for key in log.keys(".*frac_non_finite_(loss|grad|reward)"):
        steps = [step for step, share in log.series(key) if share > 0]
        if steps and key != "frac_non_finite_grad":
            yield step_messages.logged_non_finite_share(step=steps[0], key=key, count=len(steps))


def _dead_weights(rows: Rows, rl: bool) -> Incident | None:
    """The log ends in rows whose norm is non-finite, or whose loss is and which have no norm to prove it harmless."""
    bad = tail(rows, lambda row: not _finite(row, "grad_norm" if "grad_norm" in row else "loss"))
    if not bad:
        return None
    (step, _), (end, last), good = bad[0], bad[-1], _step_before(rows, len(bad))
    lasting = len(bad) >= _LASTING_ROWS and end - step >= _SCALER_SEARCH_STEPS
    if not _finite(last, "loss") or not _finite(last, "kl") or (last.get("loss") == 0 and (lasting or not rl)):
        return weight_messages.logged_nan_to_the_end(
            step=step, loss=last.get("loss"), has_grad_norm="grad_norm" in last, last_good=good
        )
    if lasting and (rl or not _learnt(bad)):
        return step_messages.logged_norms_stay_non_finite(step=step, end=end, last_good=good)
    return None


def _vanished_loss(log: Log, rows: Rows) -> Incident | None:
    """The loss drops to exactly 0 for good, and the norm is missing (before transformers 4.38), 0 or stuck."""
    zeros = tail(rows, lambda row: row.get("loss") == 0)
    norms = {row.get("grad_norm") for _, row in zeros}
    if len(zeros) < 2 or len(norms) > 1:
        return None
    step, earlier = zeros[0][0], [row.get("loss", 0.0) for _, row in rows[: -len(zeros)][-3:]]
    if not earlier and norms == {0.0}:
        return data_messages.zero_loss_in_log(step)
    evaluated = [loss for at, loss in log.series("eval_loss") if at >= step]
    memorised = earlier and min(earlier) < (_MEMORISED if len(earlier) > 1 else _MEMORISED_AT_ONCE)  # it may round to 0
    if memorised or (evaluated and isfinite(evaluated[-1])) or (not earlier and norms != {None}):
        return None
    # The row before may hold the first NaN already, mixed with finite losses.
    return weight_messages.logged_zero_to_the_end(
        step=step, loss_before=earlier[-1] if earlier else None, last_good=_step_before(rows, len(zeros) + 1)
    )


def _survived(rows: Rows) -> Iterator[Incident]:
    if losses := [step for step, row in rows if not _finite(row, "loss")]:
        yield step_messages.logged_non_finite_losses(step=losses[0], count=len(losses), rows=len(rows))
    if norms := [step for step, row in rows if not _finite(row, "grad_norm")]:
        late = sum(step > _SCALER_SEARCH_STEPS for step in norms)
        frequent = late >= max(_FREQUENT_ROWS, _FREQUENT_SHARE * len(rows)) and not _learnt(rows)
        yield step_messages.logged_non_finite_norms(
            step=norms[0], count=len(norms), rows=len(rows), is_frequent=frequent
        )


def _learnt(rows: Rows) -> bool:
    """Whether the loss fell over `rows` by more than the choice of batches explains."""
    losses = [row["loss"] for _, row in rows if isfinite(row.get("loss", float("nan")))]
    quarter = len(losses) // 4
    return quarter >= 2 and 0 < median(losses[-quarter:]) < _LEARNT * median(losses[:quarter])


def _step_before(rows: Rows, last: int) -> int:
    """The step of the row that precedes the `last` rows."""
    return rows[-last - 1][0] if last < len(rows) else 0


def _finite(row: Row, key: str) -> bool:
    return isfinite(row.get(key, 0.0))
