"""A malformed row is no reason to stop a run that may never read it. It draws a warning, and an error if it comes."""

from dataclasses import replace
from typing import Any

from ..data.batches import malformed_batch
from ..data.expectations import datasets_of, expectations
from ..data.flaws import Flaw, malformed_row
from ..data.table import Array
from ..incidents import TRAINING_SET, Incident
from ..upstream.transformers import data_order
from .base import Check, Run

_GOES_ON = "The run goes on, because it is not certain to read such a row."


class AwaitsRows(Check):
    """The base of the checks that find malformed rows before the run gets to them."""

    follows_steps = False
    _awaited: tuple[Incident, ...] = ()

    def verdict(self, run: Run, name: str, flaw: Flaw, indices: Array | None) -> Incident:
        """On a flaw of the stored dataset of this name."""
        trainer, found = run.trainer, malformed_row(flaw, name, indices)
        if not flaw.provable:
            return found
        if name != TRAINING_SET:
            is_reached = data_order.evaluates_any(trainer, datasets_of(trainer)[name], flaw.rows, run.is_preview)
        elif not (is_reached := data_order.trains_on_any(trainer, flaw.rows, run.is_preview)) and flaw.kind == "range":
            self.wait_for(run, found)
        return found if is_reached else postponed(found)

    def wait_for(self, run: Run, error: Incident) -> None:
        self._awaited, self._expected, self.follows_steps = (*self._awaited, error), expectations(run.trainer), True

    def on_batch(self, run: Run, batch: Any) -> list[Incident]:
        """On a GPU, a value that the model lacks ruins the process, so that nothing could be saved afterwards."""
        if not self._arrived(batch):
            return []
        self._expected = expectations(run.trainer)  # a callback may have resized the model, or hooked it
        arrived = self._arrived(batch)
        self._awaited = tuple(each for each in self._awaited if each not in arrived)
        return arrived

    def _arrived(self, batch: Any) -> list[Incident]:
        if not self._awaited or not self._expected.certain:
            return []
        found = [each.details["column"] for each in malformed_batch(batch, self._expected, "input_ids", "labels")]
        found += ["label"] * ("labels" in found)  # collators rename it
        return [each for each in self._awaited if each.details["column"] in found]


def postponed(error: Incident) -> Incident:
    return replace(error, severity="warning", message=f"{error.message} {_GOES_ON}")
