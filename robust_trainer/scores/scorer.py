"""What every kind of scoring has in common: its result, and its limit in time."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

from ..probes.forward import Forward

_T = TypeVar("_T")

Result = Literal[
    "better",
    "unclear",
    "unmoved",  # from its start
    "slight",  # a gain that is surely small, or that leaves the answers out of reach
    "worse",
    "baseline",  # no better than a constant guess or a coin
    "one class",
    "renumbered",  # it tells the classes apart, and gives them other numbers
    "reversed",  # it prefers the rejected answers
    "format",  # its answers do not depend on their prompts
    "one answer",  # all rows want the same
    "copy",  # each row wants its own prompt
]

_SECONDS = 1.2  # for the rows before training; the same rows take as long again afterwards
_SECONDS_FOR_FEWEST = 2.0
_PASSES_PER_STEP = 0.004  # a pass takes at most half a step, so in a long run these add under 1%


@dataclass(frozen=True, kw_only=True)
class Judgement:
    """How the trained model compares with its baseline.

    Attributes:
        result: `"better"`, `"unclear"`, or the way in which it has failed.
        figures: The evidence, as a phrase that can follow "on 64 evaluation rows".
        baseline: The value of `measure` for a model that knows nothing, where that is not its own start.
    """

    result: Result
    figures: str
    rows: int
    measure: str
    before: float | None
    after: float
    baseline: float | None = None


class Scorer(ABC):
    """Scores one kind of model on some rows, which come in the same order each time."""

    @abstractmethod
    def before(self, forward: Forward, steps: int) -> list[float]:
        """The scores at the start of a run of so many steps, for as many rows as that can afford."""

    @abstractmethod
    def after(self, forward: Forward, before: list[float], steps: int) -> Judgement | None:
        """The judgement on the trained model. `before` is empty if the start is not known."""


def affordable(items: Iterable[_T], *, steps: int, fewest: int) -> Iterator[_T]:
    """Yields items while there is time for their passes. A longer run has more, and so has a sample under `fewest`."""
    start = time.perf_counter()
    for count, item in enumerate(items):
        limit = _SECONDS_FOR_FEWEST if count < fewest else _SECONDS
        if time.perf_counter() - start > limit and count >= _PASSES_PER_STEP * steps:
            return
        yield item
