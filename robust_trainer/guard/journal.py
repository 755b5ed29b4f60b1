"""The record of a trainer's incidents: a list, a file and the console.

All three stay small however often a run faults: past `KEPT` incidents of a code, only every doubling is kept.
While a tracker is on, only the list has text from the dataset.
"""

import json
import logging
import shlex
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import cast

from ..config import GuardConfig
from ..incidents import (
    INCIDENTS_FILE,
    INCIDENTS_FORMAT,
    Code,
    Incident,
    Severity,
    TrainingFault,
    as_json,
    fault,
    printable,
)
from ..upstream.transformers.trackers import has_tracker_run
from .privacy import remove_data_from_file, without_data

logger = logging.getLogger("robust_trainer")
KEPT = 100
_RECOVERIES: tuple[Code, ...] = (
    "step_skipped",
    "step_retried",
    "rolled_back",
    "checkpoint_unusable",
    "non_finite_reward",
    "out_of_memory",
    "interrupted",
)


@dataclass
class History:
    """What a run has recorded so far. It outlives `train()`, so that a later evaluation repeats no warning."""

    run: str = field(default_factory=lambda: uuid.uuid4().hex)  # a resumed run takes over its checkpoint's
    attempt: str = field(default_factory=lambda: uuid.uuid4().hex)  # of this `train()`
    codes: Counter[str] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)
    errors: int = 0
    skipped_checks: set[str] = field(default_factory=set)
    write_failed: bool = False
    telling: bool = False
    # All ranks get the first rank's history, and so learn of a tracker that the script started on that rank alone.
    tracked: bool = field(default_factory=has_tracker_run)
    file_cleared: bool = False  # of the dataset's text

    def count(self, incident: Incident) -> int:
        """Counts it, and returns how many of its code there have been."""
        self.codes[incident.code] += 1
        self.errors += incident.severity == "error"
        if incident.severity == "warning":
            self.warnings[incident.code] += 1
        return self.codes[incident.code]


def graded(incident: Incident, config: GuardConfig) -> Incident | None:
    """The incident at the severity that the user chose for its code; `None` if it is ignored."""
    promoted = config.strict and incident.severity == "warning" and not _is_spared_by_strict(incident)
    level = config.severity.get(incident.code, "error" if promoted else incident.severity)
    if level == "ignore":
        return None
    return replace(incident, severity=cast(Severity, level), details=as_json(incident.details))


def _is_spared_by_strict(incident: Incident) -> bool:
    """Whether a warning is no fault of the user's: it reports a recovery, or a built-in check that is broken."""
    if incident.is_a("check_skipped") and incident.details.get("broken"):
        return not incident.details["user_check"]
    return incident.is_a(*_RECOVERIES)


@dataclass
class Journal:
    """Takes the incidents of one run. Every rank keeps them and tells `listener`; the main one prints and writes."""

    incidents: list[Incident]
    config: GuardConfig
    output_dir: Path
    is_main: bool
    history: History = field(default_factory=History)
    listener: Callable[[Incident], None] = lambda _: None
    has_tracker_callback: Callable[[], bool] = lambda: False

    def __post_init__(self) -> None:
        self._clear_file()

    def is_tracked(self) -> bool:
        """Whether a tracker is on, or has been in this run."""
        history = self.history
        history.tracked = history.tracked or self.has_tracker_callback() or has_tracker_run()
        return history.tracked

    def shareable(self, incident: Incident) -> Incident:
        """The incident as it may be printed, written, raised or handed to a callback."""
        return without_data(incident) if self.is_tracked() else incident

    def record(self, found: Incident, *, recovered: bool = False, printed: bool = False) -> None:
        """Records an incident, and raises `TrainingFault` if it is an error from which the run has not `recovered`.

        The first warning of each code is printed. A note is only if it asks to be `printed`.
        """
        incident, history = graded(found, self.config), self.history
        if incident is None or self._said_before(incident):
            return
        if recovered and incident.severity == "error":
            incident = replace(incident, severity="warning")
        if (count := history.count(incident)) > KEPT:
            if count.bit_count() > 1 and incident.severity != "error":
                return
            incident = replace(incident, details=incident.details | {"count": count})
        self.incidents.append(incident)
        incident = self.shareable(incident)
        if self.is_main:
            self._write(incident)
            if incident.severity == "warning" and history.warnings[incident.code] == 1:
                logger.warning("%s", incident)
            elif incident.severity == "info" and count == 1:
                logger.log(logging.WARNING if printed else logging.INFO, "%s", incident)
        if not history.telling:  # a listener may cause incidents itself, and would then be called without end
            history.telling = True
            try:
                self.listener(incident)
            finally:
                history.telling = False
        if incident.severity == "error" and history.tracked:
            raise fault(incident) from None  # an exception that is being handled may quote a row
        if incident.severity == "error":
            raise fault(incident)

    def record_all(self, findings: Iterable[Incident]) -> None:
        """Records every finding, and only then raises for the first error among them."""
        errors = []
        for finding in findings:
            try:
                self.record(finding)
            except TrainingFault as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def record_alone(self, found: Incident, writes: bool = True) -> None:
        """For a stall or a death, which no rank can share with another. It works in any thread, and never raises."""
        incident = graded(replace(found, details=found.details | {"attempt": self.history.attempt}), self.config)
        if incident is None or (count := self.history.count(incident)) > KEPT:
            return
        self.incidents.append(incident)
        incident = self.shareable(incident)
        if writes:
            self._write(incident)
            if count == 1:
                logger.log(logging.INFO if incident.severity == "info" else logging.WARNING, "%s", incident)
        with suppress(Exception):
            self.listener(incident)

    def has(self, code: Code) -> bool:
        """Whether this run has recorded an incident with this code."""
        return self.history.codes[code] > 0

    def summarise(self) -> None:
        """Prints what the run warned about, if anything."""
        if self.history.warnings and self.is_main:
            counts = ", ".join(f"{code} x{count}" for code, count in self.history.warnings.items())
            command = f"robust-trainer report {printable(shlex.quote(str(self.output_dir)))}"
            logger.warning("robust_trainer: this run had warnings: %s.\n  For causes and remedies: %s", counts, command)

    def _said_before(self, incident: Incident) -> bool:
        if not incident.is_a("check_skipped"):
            return False
        said = incident.message in self.history.skipped_checks
        self.history.skipped_checks.add(incident.message)
        return said

    def _clear_file(self) -> None:
        """Takes the dataset's text out of the lines that were written before a tracker was on."""
        if self.is_main and not self.history.file_cleared and self.is_tracked():
            with suppress(OSError):
                remove_data_from_file(self.output_dir / INCIDENTS_FILE)
                self.history.file_cleared = True

    def _write(self, incident: Incident) -> None:
        self._clear_file()
        time = datetime.now(UTC).isoformat(timespec="seconds")
        entry = {"format_version": INCIDENTS_FORMAT, "run": self.history.run, "time": time, **asdict(incident)}
        line, path = json.dumps(entry), self.output_dir / INCIDENTS_FILE
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                after_cut_line = file.read(1) not in (b"", b"\n")  # a kill or a full disk left half a line
                file.write(b"\n" * after_cut_line + line.encode() + b"\n")
        except OSError as error:
            if not self.history.write_failed:
                logger.warning(
                    "robust_trainer: cannot write %s (%s). Training goes on, and trainer.incidents stays complete.",
                    printable(str(path)),
                    error.strerror,
                )
            self.history.write_failed = True
