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
from ...data.flaws import RowRules, malformed_row
from ...data.table import Table
from ...incidents import TRAINING_SET, Incident, check_skipped, defaults
from ...upstream.transformers import collation, data_order
from ...upstream.transformers.seams import Seams
from ..base import Run
from ..row_errors import AwaitsRows, postponed

_SLOT = 1 << 16  # bytes, enough for an incident with a traceback
_EMPTY, _POSTED, _COLLECTED = b"\0", b"\1", b"\2"
_TRAINING = "the training stream"


class Streams(AwaitsRows):
    name = "Row validation of the streams"
    codes = defaults("malformed_row")

    def on_start(self, run: Run, seams: Seams) -> Iterator[Incident]:
        self._slots: list[SharedSlots] = []
        streams = {name for name, dataset in datasets_of(run.trainer).items() if is_stream(dataset)}
        self.follows_steps = bool(streams)
        if not streams or "input_ids" not in (expected := expectations(run.trainer)).reaching(None):
            return

        self._limits, rules = _limits(expected), RowRules(expected, expected.reaching(None))

        def tap(name: str) -> Callable[[Any], CheckedCollator]:
            self._slots.append(SharedSlots(max(run.args.dataloader_num_workers, 1)))
            return partial(CheckedCollator, rules=rules, name=name, slots=self._slots[-1])

        if streams - {TRAINING_SET}:
            collation.wrap_evaluation_collators(seams, tap("the evaluation stream"))
        if TRAINING_SET in streams and not collation.wrap_training_collator(run.trainer, tap(_TRAINING)):
            yield check_skipped("Row validation of the training stream", "its loader is unknown")

    def on_batch(self, run: Run, batch: Any) -> list[Incident]:
        """The loader reads ahead, so a bad row is an error only once it is certain that the run will get to it."""
        found = self._collect(run) if self._slots else []
        early = [each for each in found if _is_ahead(each) and not _ahead_is_reached(run)]
        for each in early:
            self.wait_for(run, each)
        arrived = super().on_batch(run, batch)
        return [postponed(each) if each in early else each for each in found if each not in arrived] + arrived

    def on_end(self, run: Run) -> list[Incident]:
        return [postponed(each) if _is_ahead(each) else each for each in self._collect(run)]

    def _collect(self, run: Run) -> list[Incident]:
        found = [incident for slots in self._slots for incident in slots.collect()]
        if found and _limits(expectations(run.trainer)) != self._limits:  # a callback has resized the model
            return [check_skipped(self.name, "the model's vocabulary has changed during the run")]
        return found


def _is_ahead(found: Incident) -> bool:
    return found.severity == "error" and found.details["dataset"].startswith(_TRAINING)


def _limits(expected: Expectations) -> tuple[int | None, int | None]:
    return expected.vocabulary, expected.classes


def _ahead_is_reached(run: Run) -> bool:
    """Whether the steps after this one take all the batches that the loader may have read by now."""
    args = run.args
    ahead = 1 + args.dataloader_num_workers * (args.dataloader_prefetch_factor or 2)
    return (len(data_order.certain_steps(run.trainer)) - 1) * args.gradient_accumulation_steps >= ahead


class SharedSlots:
    """Room for one incident from each of `senders` processes. The first byte of a slot tells its state."""

    def __init__(self, senders: int) -> None:
        self._slots = [multiprocessing.RawArray("c", _SLOT) for _ in range(senders)]

    def post(self, sender: int, incident: Incident) -> None:
        slot, text = self._slots[sender % len(self._slots)], json.dumps(asdict(incident)).encode()
        if slot[0] == _EMPTY and len(text) < _SLOT:
            slot[1 : 1 + len(text)] = text
            slot[0] = _POSTED

    def collect(self) -> Iterator[Incident]:
        """The incidents that were posted since the last call."""
        for slot in self._slots:
            if slot[0] == _POSTED:
                slot[0] = _COLLECTED
                yield Incident(**json.loads(slot.value[1:]))


class CheckedCollator:
    """`collator`, after a look at the rows. It stops looking at its first finding."""

    def __init__(self, collator: Callable[[Any], Any], rules: RowRules, name: str, slots: SharedSlots) -> None:
        self.collator, self.rules, self.name, self.slots = collator, rules, name, slots
        self.rows, self.looking = 0, True

    def __call__(self, rows: Any) -> Any:
        incident = self._look(rows) if self.looking else None
        try:
            return self.collator(rows)
        except Exception as error:
            if incident is not None and incident.is_a("malformed_row"):
                error.add_note(str(incident))
            raise

    def _look(self, rows: Any) -> Incident | None:
        worker = get_worker_info()
        name = self.name if worker is None else f"{self.name}, as dataloader worker {worker.id} reads it,"
        try:
            table = Table(list(rows))
            self.looking = "input_ids" in table.types
            flaws = list(self.rules.flaws(table.block(sorted(self.rules.columns)))) if self.looking else []
            first, self.rows = self.rows, self.rows + len(table)
            if not flaws:
                return None
            flaw = max(flaws, key=lambda each: each.provable)
            incident = malformed_row(flaw._replace(rows=first + flaw.rows), name, None, "a stream has none")
        except Exception as error:
            incident = check_skipped(f"Row validation of {self.name}", error)
        self.looking = False
        self.slots.post(0 if worker is None else worker.id, incident)
        return incident
