"""The one list of rules over a whole log, for the live guard and for the report."""

from collections.abc import Callable, Iterator

from ..incidents import Incident
from . import collapse, evaluations, losses, rewards, rollouts
from .log import Facts, Log

Rule = Callable[[Log, Facts], Iterator[Incident]]

# What these find is a fault of the set-up, which more steps will not mend.
CERTAIN: tuple[Rule, ...] = (losses.no_gradient, evaluations.misscaled, rewards.sampler_mismatch)
# What these find may yet pass while the run goes on.
PASSING: tuple[Rule, ...] = (
    losses.loss_rose,
    evaluations.overfitting,
    rewards.dead_functions,
    rollouts.wasted_compute,
    collapse.collapsed,
)


def apply_all(log: Log, facts: Facts) -> list[Incident]:
    """What all the rules find in this log."""
    return [incident for rule in (*CERTAIN, *PASSING) for incident in rule(log, facts)]
