"""What a log alone shows of whether the shipped model has learned.

A log holds no baseline, and seldom names the task. A classifier's loss also falls while it only learns which class is
the commonest, and the first row may come after most of the learning. So much is left at "cannot tell".

A training loss therefore counts only if the log is a language model's, if the loss ends near 0, or if it has fallen
further or for longer than a constant guess would take it. These are rules of thumb, which very uneven labels can fool.
The scores of a guarded run use the real baseline.
"""

from math import log as ln
from typing import Literal, NamedTuple

from .curve import Curve, curve_of, nonzero_losses
from .log import Log
from .metrics import direction, evaluation_losses, is_perfect, task_metrics
from .progress import Change, of_evaluations, of_training
from .rewards import FEWEST_STEPS, is_improving, wasted_shares

_FEWEST_STEPS = 10
_STEPS_TO_DENY = 50  # before a lack of progress says anything
_ENDING = 1 / 3  # of the steps

_COIN_LOSS = ln(2)
_COIN_ACCURACY = 0.5
_NEAR_COIN = 0.02  # of the loss
_CLEAR_OF_COIN = 0.05  # in accuracy

_UNIFORM_GUESSES = [ln(classes) for classes in range(2, 7)]  # for more classes, nearly any loss is close to one
_NEAR_GUESS = 0.03
_LARGE_GAIN = 0.15  # of a metric between 0 and 1
_WORD_FREQUENCIES = 5.0  # a language model that knows nothing else has a loss above this
_NEAR_ZERO = 0.03  # a constant guess has such a loss only if 99.5% of the labels are one class
_FEW_CLASSES = 2.5  # a classifier of up to a dozen classes starts below this loss
_CLEAR_CHANGE = 0.1  # of a loss


class Verdict(NamedTuple):
    """Whether a run has learned, and the figures that say so, as a clause."""

    outcome: Literal["learned", "did not learn", "cannot tell"]
    figures: str

    @property
    def is_learned(self) -> bool:
        return self.outcome == "learned"

    def __str__(self) -> str:
        return f"{self.outcome.capitalize()}: {self.figures}."


def from_log(log: Log) -> Verdict:
    """The verdict on the log up to the step of the model that is shipped."""
    shipped = log.up_to(log.shipped_step)
    if shipped.last_step < _FEWEST_STEPS:
        verdict = Verdict("cannot tell", f"the log reaches only step {shipped.last_step}")
    elif shipped.is_rl():
        verdict = _by_rewards(shipped)
    elif key := _preference_accuracy(shipped):
        verdict = _against_a_coin(shipped, key)
    else:
        verdict = _by_losses(shipped)
    if "eval_" in verdict.figures and any(key.startswith("eval_") for key in shipped.rows.get(0, ())):
        verdict = Verdict(verdict.outcome, f"leaving out the evaluation at step 0, {verdict.figures}")
    if shipped.last_step < log.last_step:
        return Verdict(verdict.outcome, f"up to checkpoint-{shipped.last_step}, the best one, {verdict.figures}")
    return verdict


def _by_rewards(log: Log) -> Verdict:
    rewards = curve_of(log, "reward")
    if len(rewards) < 2 or rewards.steps < FEWEST_STEPS:
        return Verdict("cannot tell", "too few rewards were logged")
    figures = _went(of_training("reward", rewards))
    evaluated = _evaluated(log, ["eval_reward"])
    if evaluated and evaluated[0].improved and rewards.trend() >= 0 and is_improving(log):
        return Verdict("learned", _went(evaluated[0]))
    if rewards.trend() < 0:
        return Verdict("did not learn", figures)
    if rewards.trend() == 0:
        return Verdict("cannot tell", f"{figures}, which is within its noise{_hint_at_rate(log)}")
    if not is_improving(log):
        return Verdict("cannot tell", f"{figures}, but no reward for the task itself rose clearly")
    if evaluated and evaluated[0].end < evaluated[0].start:
        return Verdict("cannot tell", f"{figures}, but {_went(evaluated[0])}")
    return Verdict("learned", figures)


def _hint_at_rate(log: Log) -> str:
    """What to try for a flat reward whose groups had signal. Sound runs can be flat too, so it is no warning."""
    rates = [rate for _, rate in log.finite_series("learning_rate")]
    wasted = wasted_shares(log)
    if not rates or not wasted or wasted.mean > 1 / 2 or log.last_step < _STEPS_TO_DENY:
        return ""
    return f" although most groups had signal, so try more steps or a learning_rate above {max(rates):.2g}"


def _preference_accuracy(log: Log) -> str | None:
    """The key of the share of pairs that are ranked rightly, in a log of DPO or of a reward model."""
    if log.keys("(eval_)?rewards/accuracies"):
        return "rewards/accuracies"
    if log.keys("(eval_)?margin") and log.keys("(eval_)?accuracy"):
        return "accuracy"
    return None


def _against_a_coin(log: Log, key: str) -> Verdict:
    losses = nonzero_losses(log)
    accuracies = curve_of(log, key)
    if len(losses) < 2 or len(accuracies) < 2:
        return Verdict("cannot tell", "too few steps were logged")
    loss = losses.last(_ENDING)
    accuracy = accuracies.last(_ENDING)
    figures = f"{accuracy.mean:.0%} of the last training pairs were ranked rightly, at a loss of {loss.mean:.3g}"
    beats_coin = accuracy.mean - accuracy.margin() > _COIN_ACCURACY
    if held_out := log.finite_series(f"eval_{key}"):
        figures += f", and {held_out[-1][1]:.0%} of the evaluation pairs"
        beats_coin = beats_coin and held_out[-1][1] > _COIN_ACCURACY + _CLEAR_OF_COIN
    figures += ", where a coin has 50% and 0.693"
    near_coin = (1 - _NEAR_COIN) * _COIN_LOSS
    has_fallen = losses.trend() < 0  # not every loss of preferences starts at ln 2
    if beats_coin and (has_fallen or loss.mean + loss.margin() < near_coin):
        return Verdict("learned", figures)
    is_at_coin = loss.mean - loss.margin() > near_coin and accuracy.mean < _COIN_ACCURACY + _CLEAR_OF_COIN
    if is_at_coin and not has_fallen and log.last_step >= _STEPS_TO_DENY:
        return Verdict("did not learn", figures)
    return Verdict("cannot tell", figures)


def _by_losses(log: Log) -> Verdict:
    """The evaluations come first. The training loss counts where they show nothing, and do not contradict it."""
    training = nonzero_losses(log)
    if verdict := _by_evaluations(log, training):
        return verdict
    if len(training) < 2:
        return Verdict("cannot tell", "too few steps were logged")
    change = of_training("loss", training)
    figures = _went(change)
    start = min(change.start, training.points[0].value)  # a loss that blew up at once has not fallen from there
    if change.end >= change.start:
        return Verdict("cannot tell", figures)
    if not change.improved or change.end > (1 - _CLEAR_CHANGE) * start:
        return Verdict("cannot tell", f"{figures}, which is no clear fall")
    if not _is_beyond_a_guess(log, training, change.end):
        return Verdict("cannot tell", f"{figures}, but the log does not show that this beats a constant guess")
    for key in evaluation_losses(log):
        for _, held_out in log.finite_series(key)[-1:]:
            if held_out > (start + change.end) / 2:
                return Verdict("cannot tell", f"{figures}, but {key} is {held_out:.3g}")
    return Verdict("learned", figures)


def _by_evaluations(log: Log, training: Curve) -> Verdict | None:
    losses = _evaluated(log, evaluation_losses(log))
    metrics = _evaluated(log, task_metrics(log))
    for loss in losses:
        is_main_set = loss.metric == "eval_loss"  # sets with names often probe other data
        if is_main_set and _is_worse_than_at_first(loss, training) and not any(each.improved for each in metrics):
            return Verdict("did not learn", _went(loss))
    fallen = [loss for loss in losses if loss.improved]
    is_guessing = any(_is_at_a_guess(log, loss.end) for loss in losses)
    if fallen or (training and of_training("loss", training).improved):  # a metric may move by chance alone
        for metric in metrics:
            if metric.improved and (not is_guessing or _gain(metric) > _LARGE_GAIN):
                return Verdict("learned", _went(metric))
    if not fallen:
        return None
    figures = _went(fallen[0])
    if is_guessing:
        return Verdict("cannot tell", f"{figures}, which a constant guess may reach too")
    if metrics and not any(_gain(metric) > 0 or is_perfect(metric.metric, metric.end) for metric in metrics):
        return Verdict("cannot tell", f"{figures}, but {_went(metrics[0])}")
    return Verdict("learned", figures)


def _evaluated(log: Log, keys: list[str]) -> list[Change]:
    """How these measures moved. Even a constant guess beats an untrained head, so step 0 is left out."""
    trained = {key: [(step, value) for step, value in log.finite_series(key) if step] for key in keys}
    return [of_evaluations(key, series, log.last_step) for key, series in trained.items() if len(series) > 1]


def _is_worse_than_at_first(loss: Change, training: Curve) -> bool:
    return bool(training) and loss.end > (1 + _CLEAR_CHANGE) * max(loss.start, training.points[0].value)


def _is_beyond_a_guess(log: Log, training: Curve, end: float) -> bool:
    """Whether a training loss has fallen further than knowing only the share of each label is likely to take it."""
    if _is_at_a_guess(log, end):
        return False
    start = training.points[0].value
    if _is_language_model(log) or end < min(_NEAR_ZERO, start / 10):
        return True
    is_still_falling = training.last(2 / 3).alone().trend() < 0  # a constant guess is learnt early
    if start < _FEW_CLASSES:
        return is_still_falling and end < start / 5
    return end < min(start / 4, 1) or (is_still_falling and end < start / 2)


def _is_at_a_guess(log: Log, loss: float) -> bool:
    if loss > _WORD_FREQUENCIES:
        return True
    return not _is_language_model(log) and any(abs(loss - guess) < _NEAR_GUESS for guess in _UNIFORM_GUESSES)


def _is_language_model(log: Log) -> bool:
    return bool(log.keys("(eval_)?mean_token_accuracy|eval_(perplexity|ppl)"))


def _gain(metric: Change) -> float:
    """How much better a metric has become, as a share of its scale."""
    scale = max(abs(metric.start), abs(metric.end), 1)
    return direction(metric.metric) * (metric.end - metric.start) / scale


def _went(change: Change) -> str:
    name = {"loss": "the training loss", "reward": "the reward"}.get(change.metric, change.metric)
    return f"{name} went from {change.start:.4g} to {change.end:.4g}"
