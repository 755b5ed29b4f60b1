"""Decides whether a step's update is applied or skipped: a pure function of the settings and of what was seen."""

from typing import Literal, NamedTuple

from ..checks.base import Outcome

# "healed" gradients are finite after a replay. "overflow" is the routine kind, which an fp16 scaler skips by itself.
Gradients = Literal["finite", "healed", "overflow", "non_finite"]


class Policy(NamedTuple):
    """Which updates are withheld, and how many non-finite ones in a row make `skip_limit`."""

    skips_non_finite: bool
    skips_spikes: bool
    limit: int


class Skips(NamedTuple):
    """The count of withheld updates: in all, and in a row. `rollout` is the RL rollout of the latest."""

    total: int = 0
    in_a_row: int = 0
    rollout: int | None = None


class Decision(NamedTuple):
    """A step's outcome, the skips after it, and whether they have just reached the policy's limit."""

    outcome: Outcome
    skips: Skips
    at_limit: bool = False


def decide(
    policy: Policy, skips: Skips, gradients: Gradients, spike: bool = False, rollout: int | None = None
) -> Decision:
    """Decides on one step.

    An overflow is the fp16 scaler's to skip, and a skipped spike is no fault, so neither lengthens nor ends the row.
    Steps that reuse one rollout lengthen it once. A run that goes on past the limit reaches it again at each multiple.
    """
    if gradients == "overflow":
        return Decision(outcome="overflow", skips=skips)

    one_more = skips._replace(total=skips.total + 1)
    if gradients == "non_finite":
        if not policy.skips_non_finite:
            return Decision(outcome="applied", skips=skips)
        if rollout is not None and rollout == skips.rollout:
            return Decision(outcome="skipped", skips=one_more)
        longer_row = one_more._replace(in_a_row=skips.in_a_row + 1, rollout=rollout)
        return Decision(outcome="skipped", skips=longer_row, at_limit=longer_row.in_a_row % policy.limit == 0)

    if spike and policy.skips_spikes:
        return Decision(outcome="skipped", skips=one_more)
    row_ended = Skips(total=skips.total)
    if gradients == "healed":
        return Decision(outcome="healed", skips=row_ended)
    return Decision(outcome="applied", skips=row_ended)
