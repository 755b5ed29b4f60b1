"""What the logged rewards of GRPO and RLOO say: which function is dead, and how much of the compute taught nothing."""

from collections.abc import Iterator
from math import isfinite, isnan, sqrt

from ..incidents import Incident, finding, listed
from .curve import Curve, curve_of
from .log import Facts, Log, Row
from .meanings import is_about_form, is_penalty
from .noise import RARE, SURE

FEWEST_STEPS = 20
_ROUNDING = 1e-6
_MOST, _NEARLY_ALL = 0.5, 0.8
_SURELY_WASTED = 0.75  # what must be left of a warning's share, after all that chance explains
_ROWS_FOR_NOISE = 4
_LOG_PROBABILITY_GAP, _VANISHED_WEIGHT, _MISMATCH_STEPS, _MISMATCH_ROWS = 0.05, 0.1, 10, 2
_USUAL_GAP = 0.025
_USUAL_WEIGHT = 0.5


def reward_functions(log: Log) -> dict[str, str]:
    """The key of each function's mean, by its name. Older releases log it without `/mean`."""
    keys = log.keys("rewards/(.*/mean|[^/]*)") if log.is_rl() else []
    return {key.removeprefix("rewards/").removesuffix("/mean"): key for key in keys}


def signal_share(row: Row) -> float | None:
    """The share of groups whose rewards differ. Before TRL logged it, any spread has to count for all groups."""
    spread, reward, silent = row.get("reward_std"), row.get("reward", 0.0), row.get("frac_reward_zero_std")
    if spread is not None and spread <= _ROUNDING * (abs(reward) if isfinite(reward) else 0):  # equal but for rounding
        return 0.0
    if silent is not None and 0 <= silent <= 1:
        return 1 - silent
    return 1.0 if spread is not None and isfinite(spread) else None


def waste(log: Log, masks_truncated: bool = False) -> Curve:
    """The least share of each row's completions that can have taught nothing."""

    def share(row: Row) -> float | None:
        signal, masked = signal_share(row), row.get("completions/clipped_ratio", 0) * masks_truncated
        return None if signal is None else max(1 - signal, min(masked, 1))

    return curve_of(log, share)


def is_improving(log: Log) -> bool:
    """Whether a reward for the task rose. One for the form of the answers counts only where there is no other."""
    tasks = [key for name, key in reward_functions(log).items() if not is_about_form(name)]
    return any(curve_of(log, key).trend() > 0 for key in tasks or ["reward"])


def wasted(log: Log, facts: Facts) -> Iterator[Incident]:
    shares = waste(log, facts.masks_truncated) if log.is_rl() and "no_reward_signal" not in facts.said else Curve([])
    if shares.steps < FEWEST_STEPS or shares.mean <= _MOST:
        return
    reward = curve_of(log, "reward")
    rose = is_improving(log) or reward.trend() > 0
    level = f", and the reward {'rose to' if rose else 'stayed at'} {reward.last(0.25).mean:.3g}" if reward else ""
    yield finding(
        "no_reward_signal",
        f"{shares.mean:.0%} of the compute taught nothing, because all the rewards of a group were equal"
        f"{' or its completions were masked' * facts.masks_truncated}{level}.\nIf most completions fail, give partial "
        "credit, or use easier prompts or more generations; if most succeed, use harder prompts.",
        severity="info" if rose or not _is_nearly_all(shares) else None,
        step=log.last_step,
        share=1 - shares.mean,
        wasted_share=shares.mean,
        onset=None,
    )


def _is_nearly_all(shares: Curve) -> bool:
    margin = SURE / sqrt(shares.steps)  # the most that chance can do to a share, even if a rollout serves four steps
    if len(shares) >= _ROWS_FOR_NOISE:
        margin = min(margin, shares.margin())
    return shares.mean >= _NEARLY_ALL and shares.mean - margin > _SURELY_WASTED


def dead_functions(log: Log, facts: Facts) -> Iterator[Incident]:
    dead = {name: since for name, key in reward_functions(log).items() if (since := _dead_since(log, key)) is not None}
    improving = bool(dead) and is_improving(log)
    excused = [
        name for name in dead if name in facts.weightless or is_penalty(name) or (improving and is_about_form(name))
    ]
    for names in filter(None, ([name for name in dead if name not in excused], excused)):
        since = max(dead[name] for name in names)
        advice = (
            "A penalty, a weight of 0 or a side reward beside a task that improves may leave the run unharmed."
            if names is excused
            else "Call it on a completion that you know to be right: look at its parsing, at the columns that it "
            "reads, and at exceptions that it swallows. If no completion is ever right, use easier prompts."
        )
        yield finding(
            "reward_function_dead",
            f"the reward function{'s' * (len(names) > 1)} {listed(names)} gave only 0 or None "
            f"{f'since step {since}' if since else 'in the whole run'}, and so taught nothing.\n{advice}",
            severity="info" if names is excused else None,
            step=log.last_step,
            functions=names,
            onset=since or None,
        )


def _dead_since(log: Log, key: str) -> int | None:
    """0 for a function that never gave a reward; the step at which one stopped that had given it in most steps."""
    spread = key.removesuffix("mean") + "std"

    def reward(row: Row) -> float | None:
        if key not in row:
            return None
        return 0.0 if isnan(row[key]) else row[key] or -(row.get(spread, 0) > 0)  # rewards of both signs may cancel

    rewards = curve_of(log, reward)
    silence = rewards.since(lambda value: value == 0)
    if silence.steps < FEWEST_STEPS:
        return None
    before = Curve(rewards.points[: -len(silence)], rewards.noise)
    if not before:
        return 0
    if min(len(silence), len(before)) <= 2 or before.quantile(0.5) <= 0:
        return None
    chance_of_zero = (sum(each.value == 0 for each in before.points) + 1) / (len(before) + 2)
    is_clear = chance_of_zero ** len(silence) < RARE or before.exceeds(silence)
    return silence.points[0].step if is_clear else None


def mismatch(log: Log, facts: Facts) -> Iterator[Incident]:
    """TRL logs these where a sampler such as vLLM generates, and the trainer corrects for it."""
    if not log.is_rl():
        return
    gaps = _lately(curve_of(log, "sampling/sampling_logp_difference/mean"))
    weights = _lately(curve_of(log, "sampling/importance_sampling_ratio/mean"))
    gap = gaps.quantile(0.5) if gaps else None
    weight = weights.quantile(0.5) if weights else None
    if gap is not None and gap > _LOG_PROBABILITY_GAP and _is_too_wide(gaps):
        message = (
            f"the sampler's and the trainer's log-probabilities differ by {gap:.3g} a token, where up to "
            f"{_LOG_PROBABILITY_GAP} is usual, so the model learns from text that it would not have written.\n"
            "Check that the sampler gets the new weights, and has the same dtype, quantization and chat template."
        )
    elif weight is not None and weight < _VANISHED_WEIGHT and weights.mean + weights.margin() < _USUAL_WEIGHT:
        message = (
            f"the importance weights have fallen to {weight:.3g} on average, where they should be near 1, so most of "
            'the gradient is lost.\nWeigh each token by itself, with vllm_importance_sampling_mode="token_truncate".'
        )
    else:
        return
    yield finding("rollout_mismatch", message, step=log.last_step, logp_difference=gap, importance_weight=weight)


def _is_too_wide(gaps: Curve) -> bool:
    """Whether no row is within the limit, or their mean is clearly above what is usual."""
    return gaps.quantile(0) > _LOG_PROBABILITY_GAP or gaps.mean - gaps.margin() > _USUAL_GAP


def _lately(curve: Curve) -> Curve:
    """The end of the curve, with its own noise. It is empty if the curve is too short to judge."""
    if curve.steps < _MISMATCH_STEPS or len(curve) < _MISMATCH_ROWS:
        return Curve([])
    return Curve(curve.last(max(0.25, _MISMATCH_STEPS / curve.steps), _MISMATCH_ROWS).points)
