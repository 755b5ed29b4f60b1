"""The rule for `policy_collapsed`: a policy that failed under GRPO, RLOO or DPO, while its loss looks fine.

Often its total reward looks fine too. So the rule reads each reward function, the length and the entropy of the
completions, and for DPO the log-probability of the chosen answers and the margin.

A fall of the length or the entropy is only a note while a task's reward is rising, and so is a trade between two tasks
that raises the total. A method without a reference model, such as SimPO, is not judged by its chosen answers. Only one
cause is reported, and a warning comes before a note. A slow swing that halves a reward for a fifth of the run cannot be
told from a collapse, and is reported as one.
"""

import math
from collections.abc import Iterator
from typing import Any

from ..incidents import Incident, finding
from .curve import Curve, curve_of
from .log import Facts, Log
from .metrics import is_about_form
from .rewards import FEWEST_STEPS, is_improving, reward_functions

_FEWEST_ROWS = 6
_OPENING = 0.05  # of the steps
_STRETCH = 0.1  # of the steps
_STRETCH_ROWS = 2
_TINY = 1e-4  # stands for a value that was rounded to 0

_LEFT_OF_REWARD = 0.5  # of a level that it had held
_LEFT_AFTER_TRADE = 0.25  # of that level, for a trade between two tasks to be only a note
_HELD_STEPS = 6  # for which a level must have lasted, unless the run began at it

_LEFT_OF_ENTROPY = 0.1  # of its start
_LOW_ENTROPY = 0.1
_LEFT_OF_LENGTH = 0.15  # of its start
_NO_ANSWER = 2  # tokens
_LEFT_WITHOUT_ANSWER = 0.5  # of the length at the start

_UNLEARNT = 2.5  # times the log-probability at the start
_UNLEARNT_REWARD = -1.0
_SAME_MULTIPLE = 0.05  # a relative tolerance

_SATURATED_LOSS = 0.01
_SATURATED_MARGIN = 1
_SATURATED_SHARE = 0.5  # of the steps
_USUAL_LOSS = 0.05  # which a healthy run on easy pairs may reach

_GO_BACK = "Start a new run from an earlier checkpoint's weights, with a lower learning_rate or a higher beta"


def collapsed(log: Log, facts: Facts) -> Iterator[Incident]:
    """Finds the signs of a collapse, and yields one: the first warning, or else the first note."""
    signs = []
    if log.is_rl():
        signs = [*_lost_reward(log), *_lost_length(log), *_lost_entropy(log)]
    elif log.keys("logps/chosen"):
        signs = [*_unlearnt(log), *_saturated(log)]
    if signs:
        yield next((sign for sign in signs if sign.severity != "info"), signs[0])


def _collapse(log: Log, cause: str, message: str, **details: Any) -> Incident:
    return finding("policy_collapsed", message, step=log.last_step, cause=cause, **details)


def _is_long_enough(curve: Curve) -> bool:
    return curve.steps >= FEWEST_STEPS and len(curve) >= _FEWEST_ROWS


def _start(curve: Curve) -> float:
    return curve.first(_OPENING).mean


def _end(curve: Curve) -> float:
    return curve.last(_STRETCH, _STRETCH_ROWS).mean


def _lost_reward(log: Log) -> Iterator[Incident]:
    """A task's reward has fallen under half of a level that it held. Without a task reward, the total is judged."""
    functions = {name: curve_of(log, key) for name, key in reward_functions(log).items()}
    tasks = {name: curve for name, curve in functions.items() if not is_about_form(name)}
    for name, curve in (tasks or {"": curve_of(log, "reward")}).items():
        if not _is_long_enough(curve):
            continue
        end = curve.last(2 * _STRETCH, _STRETCH_ROWS)
        peak = _lost_level(curve, end)
        if peak is None:
            continue
        rival = next((other for other in functions if other != name and functions[other].trend() > 0), None)
        message = f"the reward {name}".strip()
        message += f" has fallen to {end.mean:.3g}, from {peak.mean:.3g} by step {peak.points[-1].step}"
        if rival:
            message += (
                f", while {rival} rose: one has displaced the other.\nLower the weight of {rival} in reward_weights, "
                "or grant it only to completions that solve the task."
            )
        else:
            message += f".\nUnless the prompts got harder, the policy has lost what it could do. {_GO_BACK}."
        incident = _collapse(log, "reward", message, value=end.mean, best=peak.mean)
        if rival in tasks and curve_of(log, "reward").trend() > 0 and end.mean > _LEFT_AFTER_TRADE * peak.mean:
            incident = incident.with_severity("info")
        yield incident


def _lost_level(curve: Curve, end: Curve) -> Curve | None:
    """The highest stretch of which the `end` has lost over half, and more than chance explains."""
    held = [part for part in curve.parts(_STRETCH_ROWS) if part.steps >= _HELD_STEPS]
    stretches = [curve.first(_OPENING, _STRETCH_ROWS), *held]
    looks = len(curve.stretches(_STRETCH, _STRETCH_ROWS))
    longer_end = curve.last(4 * _STRETCH, _STRETCH_ROWS)
    for peak in sorted(stretches, key=lambda stretch: stretch.mean, reverse=True):
        for low in (end, longer_end):
            is_halved = peak.mean > 0 and max(low.mean, end.mean) < _LEFT_OF_REWARD * peak.mean
            if is_halved and _is_clear_fall(curve, peak, low, looks):
                return peak
    return None


def _is_clear_fall(curve: Curve, peak: Curve, low: Curve, looks: int) -> bool:
    """Whether `low` lies below `peak` by more than chance explains.

    The change in question must not count as noise. `Noise` leaves out a steady fall and a sudden one, but not a rise
    that turns into a fall, which in a short log outweighs the true noise. So that shape is tried as the trend too.
    """
    if peak.exceeds(low, looks=looks):
        return True
    noise = curve.noise_if_bent(peak)
    return Curve(peak.points, noise).exceeds(Curve(low.points, noise), looks=looks)


def _lost_length(log: Log) -> Iterator[Incident]:
    length = curve_of(log, "completions/mean_length")
    if not _is_long_enough(length):
        return
    left = _LEFT_WITHOUT_ANSWER if _end(length) <= _NO_ANSWER else _LEFT_OF_LENGTH
    if _end(length) < left * _start(length) and _is_over_halfway(length, factor=left):
        yield _narrowed(log, "length", length)


def _lost_entropy(log: Log) -> Iterator[Incident]:
    entropy = curve_of(log, "entropy")
    if not _is_long_enough(entropy):
        return
    is_low = _end(entropy) < min(_LEFT_OF_ENTROPY * _start(entropy), _LOW_ENTROPY)
    if is_low and _is_over_halfway(entropy, factor=_LEFT_OF_ENTROPY):
        yield _narrowed(log, "entropy", entropy)


def _narrowed(log: Log, cause: str, curve: Curve) -> Incident:
    """The incident for a length or an entropy that has collapsed.

    A policy that gets better also gets surer and often briefer, so beside a rising reward this is a note.
    """
    start = _start(curve)
    end = _end(curve)
    seen = f"the {cause} of the completions has collapsed, from {start:.3g} to {end:.3g}."
    if is_improving(log):
        advice = "The reward rose meanwhile. Read a few completions, to see that it was earned as you meant."
        return _collapse(log, cause, f"{seen}\n{advice}", value=end, start=start).with_severity("info")
    advice = f"The task's reward did not rise. Look for one that favours short or safe answers. {_GO_BACK}."
    return _collapse(log, cause, f"{seen}\n{advice}", value=end, start=start)


def _is_over_halfway(curve: Curve, factor: float) -> bool:
    """Whether its size has clearly gone over half of the way from its start to `factor` times that.

    Healthy runs move the same way, only less far, so a clear change alone would not do.
    """
    way = Curve([point._replace(value=math.log(abs(point.value) or _TINY, factor)) for point in curve.points])
    shares = (_OPENING, _STRETCH, 3 * _STRETCH)
    starts = [way.first(share) for share in shares]
    ends = [way.last(share, _STRETCH_ROWS) for share in shares]
    return any(end.exceeds(start, by=0.5) for start in starts for end in ends)


def _unlearnt(log: Log) -> Iterator[Incident]:
    """The chosen answers have become far less likely."""
    chosen = curve_of(log, "logps/chosen")
    rewards = curve_of(log, "rewards/chosen")
    if not _is_long_enough(chosen) or not rewards:
        return
    start = _start(chosen)
    end = _end(chosen)
    # Without a reference model, as in SimPO, the reward is a multiple of the log-probability, and such a fall is usual.
    has_reference = not math.isclose(_end(rewards) * start, _start(rewards) * end, rel_tol=_SAME_MULTIPLE)
    has_fallen = end < _UNLEARNT * start < 0 and _end(rewards) < _UNLEARNT_REWARD
    if has_fallen and has_reference and _is_over_halfway(chosen, _UNLEARNT):
        message = (
            f"the log-probability of the chosen answers has fallen from {start:.3g} to {end:.3g}, so the model is "
            f'unlearning them along with the rejected ones.\n{_GO_BACK}, or add "sft" to loss_type.'
        )
        yield _collapse(log, "chosen", message, value=end, start=start)


def _saturated(log: Log) -> Iterator[Incident]:
    """The preference loss has been next to 0 for half of the run."""
    loss = curve_of(log, "loss")
    margins = curve_of(log, "rewards/margins")
    if not _is_long_enough(loss) or not margins:
        return
    late = loss.last(_SATURATED_SHARE).alone()  # the noise of the first half says nothing about it
    margin = margins.last(_SATURATED_SHARE).mean
    is_saturated = 0 <= late.mean < _SATURATED_LOSS and late.mean + late.margin() < _USUAL_LOSS
    if is_saturated and margin > _SATURATED_MARGIN:
        message = (
            f"the preference loss has been {late.mean:.2g} since step {late.points[0].step}, at a margin of "
            f"{margin:.3g}, so half of the run or more taught nothing.\nThe pairs may differ in something trivial, "
            "such as length or format. Use harder pairs, fewer epochs or a lower learning_rate."
        )
        yield _collapse(log, "saturated", message, value=late.mean, margin=margin)
