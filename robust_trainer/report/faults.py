"""What a log alone gives away about non-finite values, missing steps and the learning rate.

Stock logs hide a NaN loss as 0.0, but fp16 also logs a non-finite norm for each overflow that its scaler absorbs, and
a GRPO loss is 0.0 by design. So one bad row proves little. What does is that the run never came back.
"""

from collections.abc import Iterator
from math import isfinite
from statistics import median

from ..curves.curve import tail
from ..curves.log import COUNT_LIMIT, Log, Row
from ..curves.metrics import evaluation_losses
from ..incidents import Incident
from ..messages import data as data_messages
from ..messages import steps as step_messages
from ..messages import training as training_messages
from ..messages import weights as weight_messages

Rows = list[tuple[int, Row]]

_ZERO_RATE = 1e-12
_IDLE_ROWS = 3
_IDLE_SHARE = 0.1  # of the steps

_SCALER_SEARCH_STEPS = 20  # a loss scaler may overflow this long while it looks for its first scale
_LASTING_ROWS = 3
_FREQUENT_ROWS = 10
_FREQUENT_SHARE = 1 / 3  # of the rows

_ROWS_BEFORE_ZEROS = 3
_MEMORISED = 0.05  # a loss from which the next may round to 0
_MEMORISED_AT_ONCE = 0.5  # the same, where it is the log's first
_LEFT_OF_LOSS = 0.7  # of its start, in a run that has learnt


def no_steps(log: Log) -> Iterator[Incident]:
    """Finds a run that took no step."""
    if log.global_step == 0 and log.last_step == 0:
        yield data_messages.no_step_in_log()


def zero_learning_rate(log: Log, is_rl: bool) -> Iterator[Incident]:
    """Finds a learning rate that was 0 throughout, or for a good part of the run up to its end."""
    rows = [(step, row) for step, row in log.rows.items() if "learning_rate" in row]
    zeros = tail(rows, lambda row: abs(row["learning_rate"]) < _ZERO_RATE)
    # A schedule is 0 at its first and last step, and stays put while a loss scaler overflows.
    idle = [step for step, row in zeros if step not in (1, log.max_steps) and _is_finite(row, "grad_norm")]
    if not idle:
        return
    throughout = len(zeros) == len(rows)
    is_long = len(idle) >= _IDLE_ROWS and idle[-1] - idle[0] >= _IDLE_SHARE * log.last_step
    if not throughout and not is_long:
        return
    if not is_rl and _has_learnt(zeros):  # the log shows the first parameter group only
        return
    yield training_messages.learning_rate_zero(zeros[0][0], zeros[-1][0], throughout=throughout)


def hidden_non_finite(log: Log, is_rl: bool) -> Iterator[Incident]:
    """Finds the traces that non-finite values leave in a stock log, in training and in evaluation."""
    rows = log.training()
    fatal = _non_finite_to_the_end(rows, is_rl)
    if fatal is None and not is_rl:
        fatal = _zero_to_the_end(log, rows)
    if fatal is not None:
        yield fatal
    elif rows:
        yield from _survived(rows)
    elif bad_means := [step for step, loss in log.series("train_loss") if not isfinite(loss)]:
        yield weight_messages.logged_mean_loss(step=bad_means[0])
    for key in evaluation_losses(log):
        losses = log.series(key)
        if bad := [step for step, loss in losses if not isfinite(loss)]:
            has_passed = bad[-1] != losses[-1][0]
            yield step_messages.logged_non_finite_evaluations(
                step=bad[0], key=key, count=len(bad), evaluations=len(losses), has_passed=has_passed
            )


def counted_by_guard(log: Log) -> Iterator[Incident]:
    """Finds what a guarded run has counted in its log, in case its incidents are not at hand."""
    if not log.is_guarded():
        return
    rows = log.training()
    skips = [(step, skipped) for step, skipped in log.series("skipped_steps") if 0 < skipped < COUNT_LIMIT]
    lost = tail(rows, lambda row: row.get("frac_non_finite_loss") == row.get("frac_non_finite_grad") == 1)
    if skips and skips[-1][1] >= log.last_step:
        yield step_messages.logged_all_skipped(step=skips[-1][0])
    elif skips:
        yield step_messages.logged_skips(step=skips[0][0], skipped=skips[-1][1], updates=log.last_step)
    elif len(lost) >= 2 and not _is_finite(lost[-1][1], "grad_norm"):
        yield weight_messages.logged_nothing_withheld(step=lost[0][0], last_good=_step_before(rows, len(lost) + 1))
    for key in log.keys(".*frac_non_finite_(loss|grad|reward)"):
        steps = [step for step, share in log.series(key) if share > 0]
        if steps and key != "frac_non_finite_grad":
            yield step_messages.logged_non_finite_share(step=steps[0], key=key, count=len(steps))


def _non_finite_to_the_end(rows: Rows, is_rl: bool) -> Incident | None:
    """The log ends in rows whose norm is non-finite, or whose loss is and which have no norm to prove it harmless."""
    bad = tail(rows, lambda row: not _is_finite(row, "grad_norm" if "grad_norm" in row else "loss"))
    if not bad:
        return None
    step = bad[0][0]
    end, last_row = bad[-1]
    last_good = _step_before(rows, len(bad))
    is_lasting = len(bad) >= _LASTING_ROWS and end - step >= _SCALER_SEARCH_STEPS
    shows_nan = not _is_finite(last_row, "loss") or not _is_finite(last_row, "kl")
    hides_nan = last_row.get("loss") == 0 and (is_lasting or not is_rl)
    if shows_nan or hides_nan:
        return weight_messages.logged_nan_to_the_end(
            step=step, loss=last_row.get("loss"), has_grad_norm="grad_norm" in last_row, last_good=last_good
        )
    if is_lasting and (is_rl or not _has_learnt(bad)):
        return step_messages.logged_norms_stay_non_finite(step=step, end=end, last_good=last_good)
    return None


def _zero_to_the_end(log: Log, rows: Rows) -> Incident | None:
    """The loss drops to exactly 0 for good, and the norm is missing (before transformers 4.38), 0 or stuck."""
    zeros = tail(rows, lambda row: row.get("loss") == 0)
    norms = {row.get("grad_norm") for _, row in zeros}
    if len(zeros) < 2 or len(norms) > 1:
        return None
    step = zeros[0][0]
    earlier = [row.get("loss", 0.0) for _, row in rows[: -len(zeros)][-_ROWS_BEFORE_ZEROS:]]
    loss_before = None
    if earlier:
        loss_before = earlier[-1]
        memorised = _MEMORISED if len(earlier) > 1 else _MEMORISED_AT_ONCE
        if min(earlier) < memorised:
            return None
    elif norms == {0.0}:
        return data_messages.zero_loss_in_log(step)
    elif norms != {None}:
        return None
    evaluated = [loss for at, loss in log.series("eval_loss") if at >= step]
    if evaluated and isfinite(evaluated[-1]):
        return None
    last_good = _step_before(rows, len(zeros) + 1)  # the row before may hold the first NaN, mixed with finite losses
    return weight_messages.logged_zero_to_the_end(step=step, loss_before=loss_before, last_good=last_good)


def _survived(rows: Rows) -> Iterator[Incident]:
    """The non-finite losses and norms of a run that went on."""
    if bad_losses := [step for step, row in rows if not _is_finite(row, "loss")]:
        yield step_messages.logged_non_finite_losses(step=bad_losses[0], count=len(bad_losses), rows=len(rows))
    if bad_norms := [step for step, row in rows if not _is_finite(row, "grad_norm")]:
        late = sum(step > _SCALER_SEARCH_STEPS for step in bad_norms)
        is_frequent = late >= max(_FREQUENT_ROWS, _FREQUENT_SHARE * len(rows)) and not _has_learnt(rows)
        yield step_messages.logged_non_finite_norms(
            step=bad_norms[0], count=len(bad_norms), rows=len(rows), is_frequent=is_frequent
        )


def _has_learnt(rows: Rows) -> bool:
    """Whether the loss fell over `rows` by more than the choice of batches explains."""
    losses = [row["loss"] for _, row in rows if "loss" in row and isfinite(row["loss"])]
    quarter = len(losses) // 4
    return quarter >= 2 and 0 < median(losses[-quarter:]) < _LEFT_OF_LOSS * median(losses[:quarter])


def _step_before(rows: Rows, last: int) -> int:
    """The step of the row that precedes the `last` rows."""
    return rows[-last - 1][0] if last < len(rows) else 0


def _is_finite(row: Row, key: str) -> bool:
    """Whether the value is finite or missing."""
    return isfinite(row.get(key, 0.0))
