"""What becomes of a step: a pure function of the settings, of the skips so far, and of what was seen."""

from typing import Literal, NamedTuple

from ..checks.base import Outcome

Gradients = Literal["finite", "healed", "overflow", "non_finite"]


class Policy(NamedTuple):
    """Which updates are withheld, and how many non-finite ones in a row make `skip_limit`."""

    skips_non_finite: bool
    skips_spikes: bool
    limit: int


class Skips(NamedTuple):
    """Withheld updates: in all, and in a row. `rollout` is the RL rollout of the latest."""

    total: int = 0
    in_a_row: int = 0
    rollout: int | None = None


class Decision(NamedTuple):
    outcome: Outcome
    skips: Skips
    at_limit: bool = False


def decide(
    policy: Policy, skips: Skips, gradients: Gradients, spike: bool = False, rollout: int | None = None
) -> Decision:
    """The outcome of a step, and the skips after it.

    An overflow is the fp16 scaler's to skip, and a skipped spike is no fault, so neither lengthens nor ends the row.
    Steps that reuse one rollout lengthen it once. A run that goes on past the limit reaches it again at each multiple.
    """
    if gradients == "overflow":
        return Decision("overflow", skips)
    if gradients != "non_finite":
        if spike and policy.skips_spikes:
            return Decision("skipped", skips._replace(total=skips.total + 1))
        return Decision("healed" if gradients == "healed" else "applied", Skips(skips.total))
    if not policy.skips_non_finite:
        return Decision("applied", skips)
    if rollout is not None and rollout == skips.rollout:
        return Decision("skipped", skips._replace(total=skips.total + 1))
    row = skips.in_a_row + 1
    return Decision("skipped", Skips(skips.total + 1, row, rollout), row % policy.limit == 0)
