"""A base class for checks that read the first training batches, and then stand down."""

from collections.abc import Iterable
from typing import Any

from ..probes.batches import preview_batches
from ..upstream.kinds import Trainer
from ..upstream.transformers import collation
from .base import Check, Findings, Run

BATCHES = 4


class BatchCheck(Check):
    """A check that gets the first micro-batches as they pass. `check()` makes stand-ins for them."""

    follows_steps = False
    _batches = 0

    def begin(self, run: Run) -> bool:
        """Prepares for the first batch, and says whether this run's batches are of use to the check."""
        raise NotImplementedError

    def read(self, run: Run, batch: Any) -> Findings:
        """Takes in one batch."""

    def conclude(self, run: Run) -> Findings:
        """Called once, after the last batch that is read."""

    def before_training(self, run: Run) -> Findings:
        self._batches = 0
        self.follows_steps = collation.collates_labels(run.trainer) and self.begin(run)
        return None

    def on_preview(self, run: Run) -> Iterable[Any]:
        if not self.follows_steps:
            return
        for batch in run.once(_stand_ins):
            yield from self.on_batch(run, batch)
        yield from self.on_end(run) or ()

    def on_batch(self, run: Run, batch: Any) -> Iterable[Any]:
        self._batches += 1
        yield from self.read(run, batch) or ()
        if self._batches >= BATCHES:
            yield from self.on_end(run) or ()

    def on_end(self, run: Run) -> Findings:
        if not self.follows_steps:
            return None
        self.follows_steps = False
        return self.conclude(run)


def _stand_ins(trainer: Trainer) -> list[Any]:
    return list(preview_batches(trainer, BATCHES))
