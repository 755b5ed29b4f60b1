"""The one list of rules over a whole log, for the live guard and for the report."""

from collections.abc import Callable, Iterator

from ..incidents import Incident
from . import collapse, evaluations, losses, rewards
from .log import Facts, Log

Rule = Callable[[Log, Facts], Iterator[Incident]]

# What these find is a fault of the set-up, which more steps will not mend.
CERTAIN: tuple[Rule, ...] = (losses.no_gradient, evaluations.misscaled, rewards.mismatch)
# What these find may yet pass while the run goes on.
PASSING: tuple[Rule, ...] = (
    losses.lost_ground,
    evaluations.overfitting,
    rewards.dead_functions,
    rewards.wasted,
    collapse.collapsed,
)


def verdicts(log: Log, facts: Facts) -> list[Incident]:
    return [each for rule in (*CERTAIN, *PASSING) for each in rule(log, facts)]
