"""Whether an RL run's rollouts give it anything to learn from, judged live by the guard and from logs by the report.

A sparse reward leaves most groups without signal and still trains, so no single rollout proves anything.
`RolloutHealth` keeps a balance instead (a CUSUM test): bad cases add to it, and a good one outweighs many of them.
`wasted_compute` is the rule over the whole log for a run that has some signal, but little.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from math import isfinite, sqrt
from typing import Any, NamedTuple

from ..incidents import Incident, finding
from .curve import Curve, curve_of
from .log import Facts, Log, require_finite
from .noise import SURE
from .rewards import FEWEST_STEPS, is_improving, wasted_shares

# A reward that succeeds one time in ten gives signal to a tenth of the groups even if success depends on the prompt
# alone. A hundred such groups in a row are all silent with a chance of 3 in 100,000.
_SILENT_GROUPS = 100
_SIGNAL_WORTH = 40  # silent groups
_TRUNCATED_COMPLETIONS = 200
_FINISHED_WORTH = 19  # truncated completions
_FEWEST_ROLLOUTS = 20

# At the end of a run less has to do: that reward fails 40 times out of 40 with a chance of 1.5%.
_FEWEST_GROUPS = 10
_FEWEST_COMPLETIONS = 40

# Where truncated completions are masked the steps are provably empty, so this share of the evidence is enough.
_EVIDENCE_IF_MASKED = 0.25

# Shares of the compute that taught nothing.
_WASTE_FOR_NOTE = 0.5
_WASTE_FOR_WARNING = 0.8
_SURELY_WASTED = 0.75  # what must be left of a warning's share, after all that chance explains
_ROWS_FOR_NOISE = 4
_ENDING = 0.25  # of the steps, for the reward that the message names


class Completion(NamedTuple):
    """A completion with its prompt, as text, and the weighted sum of its rewards."""

    prompt: str
    text: str
    reward: float


class Rollout(NamedTuple):
    """The counts of one generation of GRPO or RLOO, over all ranks. `truncated` is `None` where TRL does not tell.

    `read` gives this rank's completions whose rewards are finite. Calling it makes the host wait for the device.
    """

    groups: int
    groups_with_signal: float  # those whose rewards differ
    completions: int
    truncated: float | None  # those that hit the length limit
    read: Callable[[], list[Completion]] = list


@dataclass
class _Cusum:
    """Counts of bad and good cases, over the whole run and over the stretch in which the bad ones have prevailed.

    The fields' names are those of the stored state.
    """

    balance: float = 0.0
    since: int = 0  # the step at which the stretch began
    stretch_bad: float = 0.0
    stretch_good: float = 0.0
    bad: float = 0.0
    good: float = 0.0
    ongoing: bool = False  # the stretch has been reported
    reported: bool = False  # any stretch has

    def add(self, step: int, *, bad: float, good: float, worth: int, limit: float, largest_gain: float) -> bool:
        """Counts cases, and returns whether an episode begins here. A good case is `worth` so many bad ones."""
        if self.balance == 0:
            self.since = step
            self.stretch_bad = 0.0
            self.stretch_good = 0.0
            self.ongoing = False
        self.bad += bad
        self.good += good
        self.stretch_bad += bad
        self.stretch_good += good
        gain = min(bad - worth * good, largest_gain)
        self.balance = min(max(self.balance + gain, 0.0), 2 * limit)
        if self.ongoing or self.balance < limit:
            return False
        self.ongoing = True
        self.reported = True
        return True


class RolloutHealth:
    """Finds `no_reward_signal` and `completions_truncated`, each once per episode.

    Args:
        max_completion_length (`int`, *optional*):
            The limit, to be named in the message.
        masks_truncated (`bool`, defaults to `False`):
            Whether truncated completions are left out of the loss.
    """

    def __init__(self, max_completion_length: int | None = None, masks_truncated: bool = False) -> None:
        self.max_completion_length = max_completion_length
        self.masks_truncated = masks_truncated
        self._silence = _Cusum()
        self._cuts = _Cusum()
        self._completions = 0

    def observe(self, step: int, counts: Rollout, rollouts: int = 1) -> list[Incident]:
        """Judges one rollout, or the sums over several `rollouts`."""
        incidents = []
        silence = self._silence
        if counts.groups > 0 and isfinite(counts.groups_with_signal):
            self._completions += counts.completions
            has_begun = silence.add(
                step,
                bad=counts.groups - counts.groups_with_signal,
                good=counts.groups_with_signal,
                worth=_SIGNAL_WORTH,
                limit=_SILENT_GROUPS,
                largest_gain=rollouts * _SILENT_GROUPS / _FEWEST_ROLLOUTS,
            )
            if has_begun:
                incidents.append(_no_signal(step, silence.since, silence.stretch_bad, silence.stretch_good))
        cuts = self._cuts
        if counts.completions > 0 and counts.truncated is not None and isfinite(counts.truncated):
            has_begun = cuts.add(
                step,
                bad=counts.truncated,
                good=counts.completions - counts.truncated,
                worth=_FINISHED_WORTH,
                limit=self._truncations_needed(_TRUNCATED_COMPLETIONS),
                largest_gain=rollouts * _TRUNCATED_COMPLETIONS / _FEWEST_ROLLOUTS,
            )
            if has_begun:
                incidents.append(self._truncation(step, cuts.since, cuts.stretch_bad, cuts.stretch_good))
        return incidents

    def finish(self, step: int) -> list[Incident]:
        """The verdict on a whole run that was too short for `observe` to be sure."""
        incidents = []
        silence = self._silence
        surplus = silence.bad - _SIGNAL_WORTH * silence.good
        if not silence.reported and surplus >= _FEWEST_GROUPS:
            group_size = self._completions / (silence.bad + silence.good)
            if surplus * group_size >= _FEWEST_COMPLETIONS:
                silence.reported = True
                incidents.append(_no_signal(step, None, silence.bad, silence.good))
        cuts = self._cuts
        surplus = cuts.bad - _FINISHED_WORTH * cuts.good
        if not cuts.reported and surplus >= self._truncations_needed(_FEWEST_COMPLETIONS):
            cuts.reported = True
            incidents.append(self._truncation(step, None, cuts.bad, cuts.good))
        return incidents

    def lasts(self, incident: Incident) -> bool:
        """Whether an episode of this kind has begun and not ended."""
        evidence = self._silence if incident.is_a("no_reward_signal") else self._cuts
        return evidence.ongoing and evidence.balance > 0

    def state(self) -> dict[str, Any]:
        """What `restore` needs to go on exactly as this object would."""
        return {"silence": asdict(self._silence), "cuts": asdict(self._cuts), "completions": self._completions}

    def restore(self, state: dict[str, Any]) -> None:
        """Goes on from a `state`. Raises an exception for one that `state` cannot have returned."""
        self._silence = _restored(state["silence"])
        self._cuts = _restored(state["cuts"])
        self._completions = require_finite(state["completions"])

    def _truncations_needed(self, usually: int) -> float:
        return usually * _EVIDENCE_IF_MASKED if self.masks_truncated else usually

    def _truncation(self, step: int, since: int | None, cut: float, finished: float) -> Incident:
        share = cut / (cut + finished)
        setting = "max_completion_length"
        if self.max_completion_length is not None:
            setting += f"={self.max_completion_length}"
        effect = "The rewards judge unfinished text"
        if self.masks_truncated:
            left = "next to nothing" if finished else "nothing"
            effect = f"mask_truncated_completions leaves them out of the loss, so there is {left} to learn from"
        return finding(
            "completions_truncated",
            f"{share:.0%} of the completions {_period(since)} were cut off at {setting}. {effect}.\n"
            "Raise the limit, or check that the model ends its answers with the tokenizer's EOS token.",
            step=step,
            share=share,
            max_completion_length=self.max_completion_length,
            masked=self.masks_truncated,
            onset=since,
        )


def _restored(stored: dict[str, Any]) -> _Cusum:
    return _Cusum(**{name: require_finite(value) for name, value in stored.items()})


def _no_signal(step: int, since: int | None, silent: float, with_signal: float) -> Incident:
    share = with_signal / (silent + with_signal)
    groups = f"only {share:.1%} of the groups" if share else "no group"
    message = (
        f"{groups} {_period(since)} had rewards that differ, "
        "and equal rewards teach nothing.\nPrint a few completions with their rewards. If all fail, check the reward "
        "function, or use easier prompts or more generations; if all succeed, use harder prompts."
    )
    return finding("no_reward_signal", message, step=step, share=share, onset=since)


def _period(since: int | None) -> str:
    return "of the whole run" if since is None else f"since step {since}"


def wasted_compute(log: Log, facts: Facts) -> Iterator[Incident]:
    """Finds a run of whose compute most taught nothing. It warns only if nearly all did, and no reward rose."""
    if not log.is_rl() or "no_reward_signal" in facts.warned_of:
        return
    shares = wasted_shares(log, facts.masks_truncated)
    if shares.steps < FEWEST_STEPS or shares.mean <= _WASTE_FOR_NOTE:
        return
    reward = curve_of(log, "reward")
    rose = is_improving(log) or reward.trend() > 0
    seen = f"{shares.mean:.0%} of the compute taught nothing, because all the rewards of a group were equal"
    if facts.masks_truncated:
        seen += " or its completions were masked"
    if reward:
        verb = "rose to" if rose else "stayed at"
        seen += f", and the reward {verb} {reward.last(_ENDING).mean:.3g}"
    incident = finding(
        "no_reward_signal",
        f"{seen}.\nIf most completions fail, give partial credit, or use easier prompts or more generations; "
        "if most succeed, use harder prompts.",
        step=log.last_step,
        share=1 - shares.mean,
        wasted_share=shares.mean,
        onset=None,
    )
    if rose or not _is_nearly_all(shares):
        incident = incident.with_severity("info")
    yield incident


def _is_nearly_all(shares: Curve) -> bool:
    margin = SURE / sqrt(shares.steps)  # the most that chance can do to a share, even if a rollout serves four steps
    if len(shares) >= _ROWS_FOR_NOISE:
        margin = min(margin, shares.margin())
    return shares.mean >= _WASTE_FOR_WARNING and shares.mean - margin > _SURELY_WASTED
