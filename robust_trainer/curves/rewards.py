"""What the logged rewards of GRPO and RLOO say: whether they rose, which function is dead, and if the sampler fits.

A function is dead if it never gave anything but 0 or `None`, or if it was mostly positive and has paused for longer
than chance explains. A reward that is always earned, one that sets in late, and rewards of both signs that average 0
stay quiet. The sampler is judged only where TRL logs its difference from the trainer.
"""

from collections.abc import Iterator
from math import isfinite, isnan

from ..incidents import Incident, finding
from ..runtime.text import listed
from .curve import Curve, curve_of
from .log import Facts, Log, Row
from .metrics import is_about_form, is_penalty
from .noise import RARE

FEWEST_STEPS = 20  # for a verdict on a curve of an RL or a preference run
_ROUNDING = 1e-6  # of the reward

# A sampler that differs from the trainer. The median must pass a limit, and the mean be clearly beyond what is usual.
_GAP_LIMIT = 0.05  # between the log-probabilities of a token
_USUAL_GAP = 0.025
_WEIGHT_LIMIT = 0.1
_USUAL_WEIGHT = 0.5
_MISMATCH_SHARE = 0.25  # of the steps, at the end
_MISMATCH_STEPS = 10
_MISMATCH_ROWS = 2


def reward_functions(log: Log) -> dict[str, str]:
    """The key of each function's mean, by its name. Older releases log it without `/mean`."""
    if not log.is_rl():
        return {}
    return {key.removeprefix("rewards/").removesuffix("/mean"): key for key in log.keys("rewards/(.*/mean|[^/]*)")}


def signal_share(row: Row) -> float | None:
    """The share of groups whose rewards differ. Before TRL logged it, any spread has to count for all groups."""
    spread = row.get("reward_std")
    reward = row.get("reward", 0.0)
    rounding = _ROUNDING * abs(reward) if isfinite(reward) else 0.0
    if spread is not None and spread <= rounding:
        return 0.0
    without_signal = row.get("frac_reward_zero_std")
    if without_signal is not None and 0 <= without_signal <= 1:
        return 1 - without_signal
    if spread is not None and isfinite(spread):
        return 1.0
    return None


def wasted_shares(log: Log, masks_truncated: bool = False) -> Curve:
    """The least share of each row's completions that can have taught nothing."""

    def wasted_share(row: Row) -> float | None:
        with_signal = signal_share(row)
        if with_signal is None:
            return None
        if masks_truncated:
            return max(1 - with_signal, min(row.get("completions/clipped_ratio", 0), 1))
        return 1 - with_signal

    return curve_of(log, wasted_share)


def is_improving(log: Log) -> bool:
    """Whether a reward for the task rose. One for the form of the answers counts only where there is no other."""
    tasks = [key for name, key in reward_functions(log).items() if not is_about_form(name)]
    return any(curve_of(log, key).trend() > 0 for key in tasks or ["reward"])


def dead_functions(log: Log, facts: Facts) -> Iterator[Incident]:
    """Finds the reward functions that give only 0 or None. Those that may do no harm get a note of their own."""
    dead = {name: since for name, key in reward_functions(log).items() if (since := _dead_since(log, key)) is not None}
    if not dead:
        return
    improving = is_improving(log)
    harmful = {}
    harmless = {}
    for name, since in dead.items():
        if name in facts.zero_weight_functions or is_penalty(name) or (improving and is_about_form(name)):
            harmless[name] = since
        else:
            harmful[name] = since
    if harmful:
        advice = (
            "Call it on a completion that you know to be right: look at its parsing, at the columns that it "
            "reads, and at exceptions that it swallows. If no completion is ever right, use easier prompts."
        )
        yield _dead_finding(log, harmful, advice)
    if harmless:
        advice = "A penalty, a weight of 0 or a side reward beside a task that improves may leave the run unharmed."
        yield _dead_finding(log, harmless, advice).with_severity("info")


def _dead_finding(log: Log, dead: dict[str, int], advice: str) -> Incident:
    names = list(dead)
    since = max(dead.values())
    noun = "functions" if len(names) > 1 else "function"
    period = f"since step {since}" if since else "in the whole run"
    return finding(
        "reward_function_dead",
        f"the reward {noun} {listed(names)} gave only 0 or None {period}, and so taught nothing.\n{advice}",
        step=log.last_step,
        functions=names,
        onset=since or None,
    )


def _dead_since(log: Log, key: str) -> int | None:
    """0 for a function that never gave a reward; the step at which one stopped that had given it in most steps."""
    spread_key = key.removesuffix("mean") + "std"

    def reward(row: Row) -> float | None:
        if key not in row:
            return None
        if isnan(row[key]):
            return 0.0
        if row[key] == 0 and row.get(spread_key, 0) > 0:
            return -1.0  # rewards of both signs cancelled, so the row counts neither as silent nor as rewarded
        return row[key]

    rewards = curve_of(log, reward)
    silence = rewards.trailing_zeros()
    if silence.steps < FEWEST_STEPS:
        return None
    before = Curve(rewards.points[: -len(silence)], rewards.noise)
    if not before:
        return 0
    if min(len(silence), len(before)) <= 2 or before.median <= 0:
        return None
    chance_of_zero = (sum(point.value == 0 for point in before.points) + 1) / (len(before) + 2)
    if chance_of_zero ** len(silence) < RARE or before.exceeds(silence):
        return silence.points[0].step
    return None


def sampler_mismatch(log: Log, facts: Facts) -> Iterator[Incident]:
    """Finds a sampler whose probabilities are not the trainer's.

    TRL logs what this reads where a sampler such as vLLM generates, and the trainer corrects for it.
    """
    if not log.is_rl():
        return
    gaps = _recent_part(curve_of(log, "sampling/sampling_logp_difference/mean"))
    weights = _recent_part(curve_of(log, "sampling/importance_sampling_ratio/mean"))
    if gaps and _are_too_wide(gaps):
        message = (
            f"the sampler's and the trainer's log-probabilities differ by {gaps.median:.3g} a token, where up to "
            f"{_GAP_LIMIT} is usual, so the model learns from text that it would not have written.\n"
            "Check that the sampler gets the new weights, and has the same dtype, quantization and chat template."
        )
    elif weights and weights.median < _WEIGHT_LIMIT and weights.mean + weights.margin() < _USUAL_WEIGHT:
        message = (
            f"the importance weights have fallen to {weights.median:.3g} on average, where they should be near 1, so "
            "most of the gradient is lost.\n"
            'Weigh each token by itself, with vllm_importance_sampling_mode="token_truncate".'
        )
    else:
        return
    yield finding(
        "rollout_mismatch",
        message,
        step=log.last_step,
        logp_difference=gaps.median if gaps else None,
        importance_weight=weights.median if weights else None,
    )


def _are_too_wide(gaps: Curve) -> bool:
    """Whether their median is over the limit, and either no row is within it or their mean is clearly above usual."""
    if gaps.median <= _GAP_LIMIT:
        return False
    return gaps.quantile(0) > _GAP_LIMIT or gaps.mean - gaps.margin() > _USUAL_GAP


def _recent_part(curve: Curve) -> Curve:
    """The end of the curve, with its own noise. It is empty if the curve is too short to judge."""
    if curve.steps < _MISMATCH_STEPS or len(curve) < _MISMATCH_ROWS:
        return Curve([])
    return curve.last(max(_MISMATCH_SHARE, _MISMATCH_STEPS / curve.steps), _MISMATCH_ROWS).alone()
