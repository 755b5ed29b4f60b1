"""Validates a stream's rows on their way into the collator, so that none is read twice.

The collator may run in a dataloader worker. A finding travels back through a few shared bytes, which cost the
training process one comparison a step and leave the batch as it is.
"""

import json
import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from ...data.expectations import Expectations, datasets_of, expectations, is_stream
from ...data.flaws import Flaw, RowRules, malformed_row
from ...data.table import Table
from ...incidents import TRAINING_SET, Incident, defaults
from ...messages.check_skipped import check_skipped
from ...upstream.transformers import collation, data_order
from ...upstream.transformers.seams import Seams
from ..base import Run
from ..row_errors import RowCheck, as_warning

_SLOT_BYTES = 1 << 16  # bytes, enough for an incident with a traceback
_EMPTY = b"\0"
_POSTED = b"\1"
_COLLECTED = b"\2"
_DEFAULT_PREFETCH = 2  # batches of each worker, as in torch
_TRAINING_STREAM = "the training stream"


class Streams(RowCheck):
    """Wraps the collators of the loaders that read a stream, and collects what they find."""

    name = "Row validation of the streams"
    codes = defaults("malformed_row")

    def on_start(self, run: Run, seams: Seams) -> Iterator[Incident]:
        self._slots: list[SharedSlots] = []
        streams = {name for name, dataset in datasets_of(run.trainer).items() if is_stream(dataset)}
        self.follows_steps = bool(streams)
        if not streams:
            return
        expected = expectations(run.trainer)
        rules = RowRules(expected, expected.model_columns(None))
        if "input_ids" not in rules.model_columns:
            return
        self._limits = _limits(expected)

        def wrapper_for(name: str) -> Callable[[Any], CheckedCollator]:
            self._slots.append(SharedSlots(max(run.args.dataloader_num_workers, 1)))
            return partial(CheckedCollator, rules=rules, name=name, slots=self._slots[-1])

        if streams - {TRAINING_SET}:
            collation.wrap_evaluation_collators(seams, wrapper_for("the evaluation stream"))
        if TRAINING_SET in streams and not collation.wrap_training_collator(run.trainer, wrapper_for(_TRAINING_STREAM)):
            yield check_skipped("Row validation of the training stream", "its loader is unknown")

    def on_batch(self, run: Run, batch: Any) -> list[Incident]:
        """The loader reads ahead, so a bad row is an error only once it is certain that the run will get to it."""
        found = self._collect(run)
        uncertain = [error for error in found if _is_training_error(error) and not _trains_on_prefetched(run)]
        for error in uncertain:
            self.defer(run, error)
        due = super().on_batch(run, batch)
        others = [incident for incident in found if incident not in due]
        return [as_warning(incident) if incident in uncertain else incident for incident in others] + due

    def on_end(self, run: Run) -> list[Incident]:
        return [as_warning(found) if _is_training_error(found) else found for found in self._collect(run)]

    def _collect(self, run: Run) -> list[Incident]:
        found = [run.finding_from(verdict) for slots in self._slots for verdict in slots.collect()]
        if found and _limits(expectations(run.trainer)) != self._limits:  # a callback has resized the model
            return [check_skipped(self.name, "the model's vocabulary has changed during the run")]
        return found


def _is_training_error(found: Incident) -> bool:
    return found.severity == "error" and found.details["dataset"].startswith(_TRAINING_STREAM)


def _limits(expected: Expectations) -> tuple[int | None, int | None]:
    return expected.vocabulary, expected.classes


def _trains_on_prefetched(run: Run) -> bool:
    """Whether the steps after this one take all the batches that the loader may have read by now."""
    args = run.args
    ahead = 1 + args.dataloader_num_workers * (args.dataloader_prefetch_factor or _DEFAULT_PREFETCH)
    return (len(data_order.certain_steps(run.trainer)) - 1) * args.gradient_accumulation_steps >= ahead


class SharedSlots:
    """Room for one incident from each of `senders` processes. The first byte of a slot tells its state."""

    def __init__(self, senders: int) -> None:
        self._slots = [multiprocessing.RawArray("c", _SLOT_BYTES) for _ in range(senders)]

    def post(self, sender: int, incident: Incident) -> None:
        """Leaves `incident` in the sender's slot, unless that was used before or is too small."""
        slot = self._slots[sender % len(self._slots)]
        text = json.dumps(asdict(incident)).encode()
        if slot[0] == _EMPTY and len(text) < _SLOT_BYTES:
            slot[1 : 1 + len(text)] = text
            slot[0] = _POSTED

    def collect(self) -> Iterator[Incident]:
        """The incidents that were posted since the last call."""
        for slot in self._slots:
            if slot[0] == _POSTED:
                slot[0] = _COLLECTED
                yield Incident(**json.loads(slot.value[1:]))


class CheckedCollator:
    """A collator that validates the rows before it passes them to the real one, up to its first finding."""

    def __init__(self, collator: Callable[[Any], Any], rules: RowRules, name: str, slots: SharedSlots) -> None:
        self.collator = collator
        self.rules = rules
        self.name = name
        self.slots = slots
        self.rows_seen = 0
        self.is_validating = True

    def __call__(self, rows: Any) -> Any:
        incident = self._validate(rows) if self.is_validating else None
        try:
            return self.collator(rows)
        except Exception as error:
            if incident is not None and incident.is_a("malformed_row"):
                error.add_note(str(incident))
            raise

    def _validate(self, rows: Any) -> Incident | None:
        worker = get_worker_info()
        name = self.name if worker is None else f"{self.name}, as dataloader worker {worker.id} reads it,"
        try:
            flaw = self._worst_flaw(rows)
            if flaw is None:
                return None
            incident = malformed_row(flaw, name, None, "a stream has none")
        except Exception as error:
            incident = check_skipped(f"Row validation of {self.name}", error)
        self.is_validating = False
        self.slots.post(0 if worker is None else worker.id, incident)
        return incident

    def _worst_flaw(self, rows: Any) -> Flaw | None:
        """A provable flaw of these rows or else any, with its rows numbered from the start of the stream."""
        table = Table(list(rows))
        if "input_ids" not in table.types:
            self.is_validating = False
            return None
        flaws = list(self.rules.flaws(table.block(sorted(self.rules.columns))))
        first = self.rows_seen
        self.rows_seen += len(table)
        if not flaws:
            return None
        worst = max(flaws, key=lambda flaw: flaw.provable)
        return worst._replace(rows=first + worst.rows)
