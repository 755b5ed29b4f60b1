"""Whether an RL run's rollouts give it anything to learn from, judged live by the guard and from logs by the report.

A sparse reward leaves most groups without signal and still trains, so no single rollout proves anything. Each rule
keeps a balance instead (a CUSUM test): bad cases add to it, and a good one outweighs many of them.
"""

from dataclasses import asdict, dataclass
from math import isfinite
from typing import Any, NamedTuple

from ..incidents import Incident, finding
from .log import finite

# A reward that succeeds one time in ten gives signal to a tenth of the groups even if success depends on the prompt
# alone. A hundred such groups in a row are all silent with a chance of 3 in 100,000.
_SIGNAL_WORTH, _SILENT_GROUPS = 40, 100
_FINISHED_WORTH, _TRUNCATED_COMPLETIONS = 19, 200
_FEWEST_ROLLOUTS = 20

# At the end of a run less has to do: that reward fails 40 times out of 40 with a chance of 1.5%.
_FEWEST_GROUPS, _FEWEST_COMPLETIONS = 10, 40

# Where truncated completions are masked the steps are provably empty, so this share of the evidence is enough.
_MASKED = 0.25


class Rollout(NamedTuple):
    """The counts of one generation of GRPO or RLOO, over all ranks. `truncated` is `None` where TRL does not tell."""

    groups: int
    groups_with_signal: float  # those whose rewards differ
    completions: int
    truncated: float | None  # those that hit the length limit


@dataclass
class _Balance:
    """Counts of bad and good cases, over the whole run and over the stretch in which the bad ones have prevailed."""

    balance: float = 0.0
    since: int = 0
    stretch_bad: float = 0.0
    stretch_good: float = 0.0
    bad: float = 0.0
    good: float = 0.0
    ongoing: bool = False
    reported: bool = False

    def add(self, step: int, bad: float, good: float, worth: int, limit: float, most: float) -> bool:
        """Whether an episode begins here. A good case is `worth` so many bad ones; the balance gains at `most`."""
        if self.balance == 0:
            self.since, self.stretch_bad, self.stretch_good, self.ongoing = step, 0.0, 0.0, False
        self.bad += bad
        self.good += good
        self.stretch_bad += bad
        self.stretch_good += good
        self.balance = min(max(self.balance + min(bad - worth * good, most), 0.0), 2 * limit)
        if self.ongoing or self.balance < limit:
            return False
        self.ongoing = self.reported = True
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
        self._silence, self._cuts = _Balance(), _Balance()
        self._completions = 0

    def observe(self, step: int, counts: Rollout, rollouts: int = 1) -> list[Incident]:
        """Judges one rollout, or the sums over several `rollouts`."""
        groups, groups_with_signal, completions, truncated = counts
        found = []
        silence, cuts = self._silence, self._cuts
        if groups > 0 and isfinite(groups_with_signal):
            self._completions += completions
            silent, most = groups - groups_with_signal, rollouts * _SILENT_GROUPS / _FEWEST_ROLLOUTS
            if silence.add(step, silent, groups_with_signal, _SIGNAL_WORTH, _SILENT_GROUPS, most):
                found.append(_no_signal(step, silence.since, silence.stretch_bad, silence.stretch_good))
        if completions > 0 and truncated is not None and isfinite(truncated):
            limit = _TRUNCATED_COMPLETIONS * (_MASKED if self.masks_truncated else 1)
            most = rollouts * _TRUNCATED_COMPLETIONS / _FEWEST_ROLLOUTS
            if cuts.add(step, truncated, completions - truncated, _FINISHED_WORTH, limit, most):
                found.append(self._truncation(step, cuts.since, cuts.stretch_bad, cuts.stretch_good))
        return found

    def finish(self, step: int) -> list[Incident]:
        """The verdict on a whole run that was too short for `observe` to be sure."""
        found = []
        silence, cuts = self._silence, self._cuts
        surplus = silence.bad - _SIGNAL_WORTH * silence.good
        if not silence.reported and surplus >= _FEWEST_GROUPS:
            group_size = self._completions / (silence.bad + silence.good)
            if surplus * group_size >= _FEWEST_COMPLETIONS:
                silence.reported = True
                found.append(_no_signal(step, None, silence.bad, silence.good))
        fewest = _FEWEST_COMPLETIONS * (_MASKED if self.masks_truncated else 1)
        if not cuts.reported and cuts.bad - _FINISHED_WORTH * cuts.good >= fewest:
            cuts.reported = True
            found.append(self._truncation(step, None, cuts.bad, cuts.good))
        return found

    def lasts(self, incident: Incident) -> bool:
        """Whether an episode of this kind has begun and not ended."""
        evidence = self._silence if incident.is_a("no_reward_signal") else self._cuts
        return evidence.ongoing and evidence.balance > 0

    def state(self) -> dict[str, Any]:
        """What `restore` needs to go on exactly as this judge would."""
        return {"silence": asdict(self._silence), "cuts": asdict(self._cuts), "completions": self._completions}

    def restore(self, state: dict[str, Any]) -> None:
        silence, cuts = ({key: finite(value) for key, value in state[name].items()} for name in ("silence", "cuts"))
        self._silence, self._cuts = _Balance(**silence), _Balance(**cuts)
        self._completions = finite(state["completions"])

    def _truncation(self, step: int, since: int | None, cut: float, finished: float) -> Incident:
        share, limit = cut / (cut + finished), self.max_completion_length
        effect = (
            "mask_truncated_completions leaves them out of the loss, so there is "
            f"{'next to ' if finished else ''}nothing to learn from"
            if self.masks_truncated
            else "The rewards judge unfinished text"
        )
        message = (
            f"{share:.0%} of the completions {_period(since)} were cut off at "
            f"max_completion_length{'' if limit is None else f'={limit}'}. {effect}.\n"
            "Raise the limit, or check that the model ends its answers with the tokenizer's EOS token."
        )
        details: dict[str, Any] = {"max_completion_length": limit, "masked": self.masks_truncated, "onset": since}
        return finding("completions_truncated", message, step=step, share=share, **details)


def _no_signal(step: int, since: int | None, silent: float, with_signal: float) -> Incident:
    share = with_signal / (silent + with_signal)
    message = (
        f"{f'only {share:.1%} of the groups' if share else 'no group'} {_period(since)} had rewards that differ, "
        "and equal rewards teach nothing.\nPrint a few completions with their rewards. If all fail, check the reward "
        "function, or use easier prompts or more generations; if all succeed, use harder prompts."
    )
    return finding("no_reward_signal", message, step=step, share=share, onset=since)


def _period(since: int | None) -> str:
    return "of the whole run" if since is None else f"since step {since}"
