"""A policy that has collapsed under GRPO, RLOO or DPO, while its loss and often its total reward look fine."""

import math
from collections.abc import Iterator
from itertools import islice

from ..incidents import Incident, Severity, finding
from .curve import Curve, curve_of
from .log import Facts, Log
from .meanings import is_about_form
from .rewards import FEWEST_STEPS, is_improving, reward_functions

_FEWEST_ROWS, _STRETCH, _STRETCH_ROWS, _OPENING = 6, 0.1, 2, 0.05
_LEFT_OF_REWARD = 0.5  # of a level that it had held
_HELD_STEPS = 6  # for which a level must have lasted, unless the run began at it
_TINY = 1e-4  # stands for a value that was rounded to 0
_LEFT_OF_ENTROPY, _LOW_ENTROPY = 0.1, 0.1
_LEFT_OF_LENGTH, _NO_ANSWER, _LEFT_WITHOUT_ANSWER = 0.15, 2, 0.5
_UNLEARNT, _UNLEARNT_REWARD, _SAME_MULTIPLE = 2.5, -1.0, 0.05
_SATURATED_LOSS, _SATURATED_SHARE = 0.01, 0.5
_USUAL_LOSS = 0.05  # which a healthy run on easy pairs may reach
_HOLD_BACK = "Go back to an earlier checkpoint, with a lower learning_rate or a higher beta"


def collapsed(log: Log, facts: Facts) -> Iterator[Incident]:
    """The first sign that shows, and a warning rather than a note."""
    rules = (_lost_reward, _narrowed) if log.is_rl() else (_unlearnt, _saturated) if log.keys("logps/chosen") else ()
    found = [each for rule in rules for each in rule(log)]
    return islice(sorted(found, key=lambda each: each.severity == "info"), 1)


def _collapse(log: Log, cause: str, message: str, severity: Severity | None = None, **details: float | str) -> Incident:
    return finding("policy_collapsed", message, severity=severity, step=log.last_step, cause=cause, **details)


def _long_enough(curve: Curve) -> bool:
    return curve.steps >= FEWEST_STEPS and len(curve) >= _FEWEST_ROWS


def _lost_reward(log: Log) -> Iterator[Incident]:
    functions = {name: curve_of(log, key) for name, key in reward_functions(log).items()}
    tasks = {name: each for name, each in functions.items() if not is_about_form(name)}
    for name, curve in (tasks or {"": curve_of(log, "reward")}).items():
        if not _long_enough(curve):
            continue
        end = curve.last(2 * _STRETCH, _STRETCH_ROWS)
        if peak := _lost_level(curve, end):
            rival = next((other for other, each in functions.items() if other != name and each.trend() > 0), None)
            what = f"the reward {name}".strip() + f" has fallen to {end.mean:.3g}, from {peak.mean:.3g}"
            message = f"{what} by step {peak.points[-1].step}" + (
                f", while {rival} rose: one has displaced the other.\nLower the weight of {rival} in reward_weights, "
                "or grant it only to completions that solve the task."
                if rival
                else f".\nUnless the prompts got harder, the policy has lost what it could do. {_HOLD_BACK}."
            )
            is_trade = rival in tasks and curve_of(log, "reward").trend() > 0 and end.mean > peak.mean / 4
            yield _collapse(log, "reward", message, "info" if is_trade else None, value=end.mean, best=peak.mean)


def _lost_level(curve: Curve, end: Curve) -> Curve | None:
    """The highest stretch of which the `end` has lost over half, and more than chance explains."""
    held = [each for each in curve.parts(_STRETCH_ROWS) if each.steps >= _HELD_STEPS]
    stretches = [curve.first(_OPENING, _STRETCH_ROWS), *held]
    looks = len(curve.stretches(_STRETCH, _STRETCH_ROWS))
    longer_end = curve.last(4 * _STRETCH, _STRETCH_ROWS)
    for peak in sorted(stretches, key=lambda each: each.mean, reverse=True):
        for low in (end, longer_end):
            is_halved = peak.mean > 0 and max(low.mean, end.mean) < _LEFT_OF_REWARD * peak.mean
            if is_halved and peak.exceeds(low, looks=looks):
                return peak
    return None


def _narrowed(log: Log) -> Iterator[Incident]:
    """A policy that gets better also gets surer and often briefer, so beside a rising reward this is a note."""
    for cause, key in (("length", "completions/mean_length"), ("entropy", "entropy")):
        if not _long_enough(curve := curve_of(log, key)):
            continue
        start, end = curve.first(_OPENING).mean, curve.last(_STRETCH, _STRETCH_ROWS).mean
        if cause == "length":
            left = _LEFT_WITHOUT_ANSWER if end <= _NO_ANSWER else _LEFT_OF_LENGTH
            has_collapsed = end < left * start
        else:
            left = _LEFT_OF_ENTROPY
            has_collapsed = end < min(left * start, _LOW_ENTROPY)
        if has_collapsed and _is_over_halfway(curve, factor=left):
            improving = is_improving(log)
            advice = (
                "The reward rose meanwhile. Read a few completions, to see that it was earned as you meant."
                if improving
                else f"The task's reward did not rise. Look for one that favours short or safe answers. {_HOLD_BACK}."
            )
            message = f"the {cause} of the completions has collapsed, from {start:.3g} to {end:.3g}.\n{advice}"
            yield _collapse(log, cause, message, "info" if improving else None, value=end, start=start)


def _is_over_halfway(curve: Curve, factor: float) -> bool:
    """Whether its size has clearly gone over half of the way from its start to `factor` times that.

    Healthy runs move the same way, only less far, so a clear change alone would not do.
    """
    way = Curve([each._replace(value=math.log(abs(each.value) or _TINY, factor)) for each in curve.points])
    shares = (_OPENING, _STRETCH, 3 * _STRETCH)
    starts = [way.first(share) for share in shares]
    ends = [way.last(share, _STRETCH_ROWS) for share in shares]
    return any(end.exceeds(start, by=0.5) for start in starts for end in ends)


def _unlearnt(log: Log) -> Iterator[Incident]:
    chosen, rewards = curve_of(log, "logps/chosen"), curve_of(log, "rewards/chosen")
    if not _long_enough(chosen) or not rewards:
        return
    (start, first_reward), (end, last_reward) = (
        [each.first(_OPENING).mean for each in (chosen, rewards)],
        [each.last(_STRETCH, _STRETCH_ROWS).mean for each in (chosen, rewards)],
    )
    # Without a reference model, as in SimPO, the reward is a multiple of the log-probability, and such a fall is usual.
    has_reference = not math.isclose(last_reward * start, first_reward * end, rel_tol=_SAME_MULTIPLE)
    has_fallen = end < _UNLEARNT * start < 0 and last_reward < _UNLEARNT_REWARD
    if has_fallen and has_reference and _is_over_halfway(chosen, _UNLEARNT):
        message = (
            f"the log-probability of the chosen answers has fallen from {start:.3g} to {end:.3g}, so the model is "
            f'unlearning them along with the rejected ones.\n{_HOLD_BACK}, or add "sft" to loss_type.'
        )
        yield _collapse(log, "chosen", message, value=end, start=start)


def _saturated(log: Log) -> Iterator[Incident]:
    loss = curve_of(log, "loss")
    if not _long_enough(loss) or not (margins := curve_of(log, "rewards/margins")):
        return
    late = Curve(loss.last(_SATURATED_SHARE).points)  # the noise of the first half says nothing about it
    is_saturated = 0 <= late.mean < _SATURATED_LOSS and late.mean + late.margin() < _USUAL_LOSS
    if is_saturated and (margin := margins.last(_SATURATED_SHARE).mean) > 1:
        message = (
            f"the preference loss has been {late.mean:.2g} since step {late.points[0].step}, at a margin of "
            f"{margin:.3g}, so half of the run or more taught nothing.\nThe pairs may differ in something trivial, "
            "such as length or format. Use harder pairs, fewer epochs or a lower learning_rate."
        )
        yield _collapse(log, "saturated", message, value=late.mean, margin=margin)
