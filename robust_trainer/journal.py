"""The record of a trainer's incidents: a list, a file and the console.

All three stay small however often a run faults: past `KEPT` incidents of a code, only every doubling is kept.
"""

from __future__ import annotations

import json
import logging
import math
import shlex
import uuid
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

from .config import GuardConfig
from .incidents import INCIDENTS_FILE, INCIDENTS_FORMAT, Incident, Severity, TrainingFault, fault, printable

logger = logging.getLogger("robust_trainer")
KEPT = 100


def graded(incident: Incident, config: GuardConfig) -> Incident | None:
    """The incident at the severity that the user chose for its code; `None` if it is ignored."""
    level = config.severity.get(incident.code, incident.severity)
    if level == "ignore":
        return None
    return replace(incident, severity=cast(Severity, level), details=_strict(incident.details))


class Journal:
    """Takes the incidents of one run. Every rank keeps the list; the main one also prints and writes."""

    def __init__(self, incidents: list[Incident], config: GuardConfig, output_dir: Path, is_main: bool) -> None:
        self.run = uuid.uuid4().hex  # a resumed run takes over its checkpoint's
        self._incidents = incidents
        self._config = config
        self._path = output_dir / INCIDENTS_FILE
        self._is_main = is_main
        self._counts: Counter[str] = Counter()
        self._warnings: Counter[str] = Counter()
        self._skipped_checks: set[str] = set()
        self._write_failed = False

    def record(self, found: Incident, *, recovered: bool = False) -> None:
        """Records an incident, and raises `TrainingFault` if it is an error from which the run has not `recovered`."""
        incident = graded(found, self._config)
        if incident is None or self._said_before(incident):
            return
        if recovered and incident.severity == "error":
            incident = replace(incident, severity="warning")
        self._counts[incident.code] += 1
        count = self._counts[incident.code]
        if incident.severity == "warning":
            self._warnings[incident.code] += 1
        if count > KEPT:
            if count.bit_count() > 1 and incident.severity != "error":
                return
            incident = replace(incident, details=incident.details | {"count": count})
        self._incidents.append(incident)
        if self._is_main:
            self._write(incident)
            if incident.severity == "warning" and self._warnings[incident.code] == 1:
                logger.warning("%s", incident)
            elif incident.severity == "info" and count == 1:
                logger.info("%s", incident)
        if incident.severity == "error":
            raise fault(incident)

    def record_all(self, findings: Iterable[Incident]) -> None:
        """Records every finding once, and only then raises for the first error among them."""
        errors = []
        for finding in {(each.code, each.message): each for each in findings}.values():
            try:
                self.record(finding)
            except TrainingFault as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def has(self, code: str) -> bool:
        """Whether this run has recorded an incident with this code."""
        return self._counts[code] > 0

    def summarise(self) -> None:
        """Prints what the run warned about, if anything."""
        if self._warnings and self._is_main:
            counts = ", ".join(f"{code} x{count}" for code, count in self._warnings.items())
            folder = printable(shlex.quote(str(self._path.parent)))
            logger.warning(
                "robust_trainer: this run had warnings: %s.\n  For causes and remedies: robust-trainer report %s",
                counts,
                folder,
            )

    def _said_before(self, incident: Incident) -> bool:
        if incident.code != "check_skipped":
            return False
        said = incident.message in self._skipped_checks
        self._skipped_checks.add(incident.message)
        return said

    def _write(self, incident: Incident) -> None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        line = json.dumps({"format_version": INCIDENTS_FORMAT, "run": self.run, "time": time, **asdict(incident)})
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                after_cut_line = file.read(1) not in (b"", b"\n")  # a kill or a full disk left half a line
                file.write(b"\n" * after_cut_line + line.encode() + b"\n")
        except OSError as error:
            if not self._write_failed:
                logger.warning(
                    "robust_trainer: cannot write %s (%s). Training goes on, and trainer.incidents stays complete.",
                    printable(str(self._path)),
                    error.strerror,
                )
            self._write_failed = True


def _strict(value: Any) -> Any:
    """`value` in the types of strict JSON, which has no NaN."""
    if isinstance(value, dict):
        return {str(key): _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    return value if value is None or isinstance(value, str | int) else str(value)
