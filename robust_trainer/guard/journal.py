"""The record of a trainer's incidents: a list, a file and the console. Every incident enters by `Journal.record`.

All three stay small however often a run faults: past `KEPT` incidents of a code, only every doubling is kept.
While a tracker is on, only the list has text from the dataset.
"""

import json
import logging
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ..config import GuardConfig
from ..incidents import INCIDENTS_FILE, INCIDENTS_FORMAT, Code, Incident, Severity, TrainingFault, as_json, fault
from ..runtime.text import printable
from ..upstream.transformers.trackers import has_tracker_run
from .privacy import remove_data_from_file, remove_data_from_replies, without_data

if TYPE_CHECKING:  # the report reads this module, and imports no torch
    from ..runtime.ranks import Ranks

logger = logging.getLogger("robust_trainer")
KEPT = 100
_Identity = tuple[str, int, str]
_RECOVERIES: tuple[Code, ...] = (
    "step_skipped",
    "step_retried",
    "rolled_back",
    "checkpoint_unusable",
    "non_finite_reward",
    "out_of_memory",
    "interrupted",
)
# The run hangs or is dying. The ranks may never meet again, and an exception would be lost or would hide the cause.
_EMERGENCIES: tuple[Code, ...] = ("stalled", "interrupted", "run_crashed")


@dataclass
class IncidentHistory:
    """What a run has recorded so far. It outlives `train()`, so that a later evaluation repeats no warning.

    Attributes:
        run: The run's id. A resumed run takes over its checkpoint's.
        attempt: The id of this call of `train()`.
        incidents: Those of this attempt that were kept.
        codes: How many incidents each code has had.
        warnings: How many of those were warnings.
        errors: How many errors there have been.
        skipped_checks: The messages of `check_skipped`, each of which is recorded once.
        write_failed: The file could not be written, and the run has said so.
        is_calling_listener: The listener is running. It may cause incidents, and would then be called without end.
        tracked: A tracker has been on. All ranks get the first rank's history, and so learn of one that only it has.
        file_cleared: The dataset's text has been taken out of the file's earlier lines.
        is_summarised: The run has printed its last lines.
    """

    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    attempt: str = field(default_factory=lambda: uuid.uuid4().hex)
    incidents: list[Incident] = field(default_factory=list)
    codes: Counter[str] = field(default_factory=Counter)
    warnings: Counter[str] = field(default_factory=Counter)
    errors: int = 0
    skipped_checks: set[str] = field(default_factory=set)
    write_failed: bool = False
    is_calling_listener: bool = False
    tracked: bool = field(default_factory=has_tracker_run)
    file_cleared: bool = False
    is_summarised: bool = False

    def count(self, incident: Incident) -> int:
        """Counts it, and returns how many of its code there have been."""
        self.codes[incident.code] += 1
        self.errors += incident.severity == "error"
        if incident.severity == "warning":
            self.warnings[incident.code] += 1
        return self.codes[incident.code]


def graded(incident: Incident, severity: Mapping[str, str], *, strict: bool) -> Incident | None:
    """The incident at the severity that the user chose for its code; `None` if it is ignored.

    `severity` and `strict` are those of the run's `GuardConfig`.
    """
    promoted = strict and incident.severity == "warning" and not _is_spared_by_strict(incident)
    level = severity.get(incident.code, "error" if promoted else incident.severity)
    if level == "ignore":
        return None
    if incident.is_mended:  # the fault that the user wants to hear of is gone
        level = "info"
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
    ranks: "Ranks"
    history: IncidentHistory = field(default_factory=IncidentHistory)
    listener: Callable[[Incident], None] = lambda _: None
    relay: Callable[[Incident], None] = lambda _: None  # to the trackers
    has_tracker_callback: Callable[[], bool] = lambda: False
    waiting: list[Incident] = field(default_factory=list, init=False)  # found here, and unknown to the other ranks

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

    def record(self, *found: Incident, local: bool = False, recovered: bool = False, printed: bool = False) -> None:
        """Records incidents, and then raises `TrainingFault` for the first error among them. It makes no collective.

        A stall or a death never waits and never raises, so any thread may record one at any time.

        Args:
            local: The other ranks may not have found them. They then wait for `exchange`, so that all ranks still
                record and raise together. A single process never waits.
            recovered: The run has got over them, so an error counts as a warning.
            printed: Prints a note too. Otherwise only the first warning of each code is printed.
        """
        others_lack_it = local and self.ranks.world > 1
        due = []
        for incident in self._graded(found, recovered):
            if others_lack_it and not incident.is_a(*_EMERGENCIES):
                self.waiting.append(incident)
            else:
                due.append(incident)
        self._enter(due, writes=self.is_main or others_lack_it, printed=printed)

    def exchange(self) -> None:
        """Brings what is waiting on any rank into the record of all, and raises as `record` does. All must call it."""
        own = self.waiting
        self.waiting = []
        self._enter(_merged(self.ranks.gather(own)), writes=self.is_main, printed=False)

    def alone(self) -> "Journal":
        """The same record, for work after which the ranks may never meet. Nothing waits in it."""
        return replace(self, ranks=self.ranks.alone())

    def preview(self, found: list[Incident]) -> "Journal":
        """A journal of this rank alone, which adds to `found` in place of recording."""
        return _Preview(found, self.config, self.output_dir, is_main=False, ranks=self.ranks.alone())

    def has(self, code: Code) -> bool:
        """Whether this run has recorded an incident with this code."""
        return self.history.codes[code] > 0

    def _graded(self, found: Iterable[Incident], recovered: bool) -> list[Incident]:
        """Those that the user does not ignore, each once and at its final severity."""
        by_identity: dict[_Identity, Incident] = {}
        for each in found:
            incident = graded(each, self.config.severity, strict=self.config.strict)
            if incident is None:
                continue
            if recovered and incident.severity == "error":
                incident = incident.with_severity("warning")
            if incident.is_a(*_EMERGENCIES):
                incident = replace(incident, details=incident.details | {"attempt": self.history.attempt})
            by_identity.setdefault(_identity(incident), incident)
        return list(by_identity.values())

    def _enter(self, incidents: list[Incident], writes: bool, printed: bool) -> None:
        """Keeps, publishes and announces them all, and only then raises."""
        errors = []
        for incident in incidents:
            shared = self._keep(incident)
            if shared is None:
                continue
            if writes:
                self._publish(shared, printed)
                self.relay(incident)
            try:
                self._call_listener(shared)
            except TrainingFault as error:
                errors.append(error)
            if _raises(shared):
                errors.append(fault(shared))
        if errors and self.history.tracked:
            raise errors[0] from None  # an exception that is being handled may quote a row
        if errors:
            raise errors[0]

    def _keep(self, incident: Incident) -> Incident | None:
        """Counts an incident and adds it to the list. Returns its shareable form, or `None` if it is not kept."""
        if self._said_before(incident):
            return None
        count = self.history.count(incident)
        if count > KEPT:
            is_doubling = count.bit_count() == 1
            if not is_doubling and incident.severity != "error":
                return None
            incident = replace(incident, details=incident.details | {"count": count})
        self.incidents.append(incident)
        self.history.incidents.append(incident)
        return self.shareable(incident)

    def _publish(self, incident: Incident, printed: bool) -> None:
        """Writes an incident to the file, and logs the first of its code. An error is left to its exception."""
        self._write(incident)
        if incident.severity == "warning":
            if self.history.warnings[incident.code] == 1:
                logger.warning("%s", incident)
        elif incident.is_mended:  # the result now differs from stock's, so each mend is printed
            logger.warning("%s", incident)
        elif self.history.codes[incident.code] == 1:
            if printed or (incident.severity == "error" and not _raises(incident)):
                logger.warning("%s", incident)
            elif incident.severity == "info":
                logger.info("%s", incident)

    def _call_listener(self, incident: Incident) -> None:
        if incident.is_a(*_EMERGENCIES):  # the training thread may be stuck in the listener
            with suppress(Exception):
                self.listener(incident)
            return
        if self.history.is_calling_listener:
            return
        self.history.is_calling_listener = True
        try:
            self.listener(incident)
        finally:
            self.history.is_calling_listener = False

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
                if self.config.samples != "tracker":
                    remove_data_from_replies(self.output_dir)
                remove_data_from_file(self.output_dir / INCIDENTS_FILE)
                self.history.file_cleared = True

    def _write(self, incident: Incident) -> None:
        self._clear_file()
        time = datetime.now(UTC).isoformat(timespec="seconds")
        entry = {"format_version": INCIDENTS_FORMAT, "run": self.history.run, "time": time, **asdict(incident)}
        path = self.output_dir / INCIDENTS_FILE
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                line = json.dumps(entry).encode() + b"\n"
                if file.read(1) not in (b"", b"\n"):  # a kill or a full disk left half a line
                    line = b"\n" + line
                file.write(line)
        except OSError as error:
            if not self.history.write_failed:
                logger.warning(
                    "robust_trainer: cannot write %s (%s). Training goes on, and trainer.incidents stays complete.",
                    printable(str(path)),
                    error.strerror,
                )
            self.history.write_failed = True


class _Preview(Journal):
    """Only lists what a run would record. It writes, prints, counts and raises nothing."""

    def _enter(self, incidents: list[Incident], writes: bool, printed: bool) -> None:
        self.incidents.extend(incidents)


def _raises(incident: Incident) -> bool:
    return incident.severity == "error" and not incident.is_a(*_EMERGENCIES)


def _identity(incident: Incident) -> _Identity:
    return incident.code, incident.step, incident.message


def _merged(by_rank: list[list[Incident]]) -> list[Incident]:
    """The findings of all ranks, each once. Its `details` say which ranks have made it."""
    first: dict[_Identity, Incident] = {}
    ranks: dict[_Identity, set[int]] = {}
    for rank, findings in enumerate(by_rank):
        for finding in findings:
            first.setdefault(_identity(finding), finding)
            ranks.setdefault(_identity(finding), set()).add(rank)
    return [replace(finding, details=finding.details | {"ranks": sorted(ranks[key])}) for key, finding in first.items()]
