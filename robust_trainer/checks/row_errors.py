"""Decides whether a malformed row is an error. It is one only if the run is certain to read it.

Stock finishes a run that never reads its bad row, so the guard must too. Such a row draws a warning. If it holds a
token or label that the model lacks, the error is deferred, and raised when a batch brings that row: on a GPU, the step
would ruin the process, so that nothing could be saved afterwards.
"""

from dataclasses import replace
from typing import Any

from ..data.expectations import Expectations, datasets_of, expectations
from ..data.flaws import Flaw, malformed_batch, malformed_row
from ..data.table import Array
from ..incidents import TRAINING_SET, Incident
from ..upstream.transformers import data_order
from .base import Check, Run


class RowCheck(Check):
    """The base of the checks that find malformed rows before the run gets to them."""

    follows_steps = False
    _deferred: tuple[Incident, ...] = ()
    _expected: Expectations

    def judge(self, run: Run, name: str, flaw: Flaw, indices: Array | None) -> Incident:
        """The `malformed_row` for a flaw of the stored dataset of this name, at the severity that it deserves."""
        trainer = run.trainer
        found = run.finding_from(malformed_row(flaw, name, indices))
        if not flaw.provable:
            return found
        if name == TRAINING_SET:
            will_be_read = data_order.trains_on_any(trainer, flaw.rows, run.is_preview)
            if not will_be_read and flaw.kind == "range":
                self.defer(run, found)
        else:
            will_be_read = data_order.evaluates_any(trainer, datasets_of(trainer)[name], flaw.rows, run.is_preview)
        if will_be_read:
            return found
        return as_warning(found)

    def defer(self, run: Run, error: Incident) -> None:
        """Keeps `error` until a batch has a value out of range in its column."""
        self._deferred = (*self._deferred, error)
        self._expected = expectations(run.trainer)
        self.follows_steps = True

    def on_batch(self, run: Run, batch: Any) -> list[Incident]:
        if not self._due(batch):
            return []
        self._expected = expectations(run.trainer)  # a callback may have resized the model, or hooked it
        due = self._due(batch)
        self._deferred = tuple(error for error in self._deferred if error not in due)
        return due

    def _due(self, batch: Any) -> list[Incident]:
        """The deferred errors that this batch bears out."""
        if not self._deferred or not self._expected.certain:
            return []
        columns = {found.details["column"] for found in malformed_batch(batch, self._expected, "input_ids", "labels")}
        if "labels" in columns:
            columns.add("label")  # collators rename it
        return [error for error in self._deferred if error.details["column"] in columns]


def as_warning(error: Incident) -> Incident:
    """`error`, for a row that the run may never read."""
    message = f"{error.message} The run goes on, because it is not certain to read such a row."
    return replace(error, severity="warning", message=message)
