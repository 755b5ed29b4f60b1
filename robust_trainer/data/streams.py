"""Validates a stream's rows on their way into the collator, so that none is read twice.

The collator may run in a dataloader worker. A finding travels back through a few shared bytes, which cost the
training process one comparison a step and leave the batch as it is.
"""

from __future__ import annotations

import json
import multiprocessing
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from torch.utils.data import get_worker_info

from ..incidents import Incident, check_skipped
from .rows import RowRules, malformed_row
from .table import Table

_SLOT = 2048


class Mailbox:
    """Room for one incident from each of `senders` processes."""

    def __init__(self, senders: int) -> None:
        self._senders = senders
        self._posted = multiprocessing.RawArray("c", senders)
        self._letters = multiprocessing.RawArray("c", senders * _SLOT)
        self._seen = bytes(senders)

    def post(self, sender: int, incident: Incident) -> None:
        sender %= self._senders
        letter = json.dumps(asdict(incident)).encode()
        if not self._posted.raw[sender] and len(letter) <= _SLOT:
            self._letters[sender * _SLOT : sender * _SLOT + len(letter)] = letter
            self._posted[sender] = b"\1"

    def collect(self) -> list[Incident]:
        """The incidents that were posted since the last call."""
        posted, seen = self._posted.raw, self._seen
        if posted == seen:
            return []
        self._seen, letters = posted, self._letters.raw
        fresh = [sender for sender in range(self._senders) if posted[sender] != seen[sender]]
        return [Incident(**json.loads(letters[sender * _SLOT :][:_SLOT].rstrip(b"\0"))) for sender in fresh]


class CheckedCollator:
    """`collator`, after a look at the rows. It stops looking at its first finding."""

    def __init__(self, collator: Callable[[Any], Any], rules: RowRules, name: str, mailbox: Mailbox) -> None:
        self.collator, self.rules, self.name, self.mailbox = collator, rules, name, mailbox
        self.rows, self.looking = 0, True

    def __call__(self, rows: Any) -> Any:
        incident = self._look(rows) if self.looking else None
        try:
            return self.collator(rows)
        except Exception as error:
            if incident is not None:
                error.add_note(str(incident))
            raise

    def _look(self, rows: Any) -> Incident | None:
        worker = get_worker_info()
        name = self.name if worker is None else f"{self.name}, as dataloader worker {worker.id} reads it,"
        try:
            table = Table(list(rows))
            self.looking = "input_ids" in table.types
            flaws = list(self.rules.flaws(table.block(sorted(self.rules.columns)))) if self.looking else []
            self.rows += len(table)
            if not flaws:
                return None
            flaw = max(flaws, key=lambda each: each.provable)
            incident = malformed_row(flaw._replace(row=self.rows - len(table) + flaw.row), name)
        except Exception as error:
            incident = check_skipped(f"Row validation of {self.name}", error)
        self.looking = False
        self.mailbox.post(0 if worker is None else worker.id, incident)
        return incident
