"""From a run's files to a verdict, its findings and the checkpoint to resume from.

The rows that a run's incidents blame, gathered by dataset and by code.
"""

from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple, cast

from ..checkpoints.inspect import Checkpoint, inspect
from ..config import GuardConfig
from ..curves import progress
from ..curves.evaluations import wrong_best
from ..curves.log import Facts, Log, count
from ..curves.verdicts import verdicts
from ..guard.journal import KEPT, graded
from ..incidents import SEVERITIES, TRAINING_SET, Code, Incident
from ..messages import weights as weight_messages
from ..messages.steps import blow_up_advice
from ..monitor.status import State
from . import faults, playback
from .recorded import status_of, with_ending
from .runs import RunFiles


class Guilty(NamedTuple):
    """`rows` are indices in the dataset that the user passed. Long lists and frequent incidents are cut short."""

    dataset: str
    code: str
    rows: list[int]
    is_complete: bool


@dataclass(frozen=True)
class Finding:
    """The incidents of one code and severity. `count` exceeds their number where the guard thinned them out."""

    first: Incident
    steps: list[int]
    count: int


@dataclass(frozen=True)
class Diagnosis:
    """`findings` are worst first. `passed_over` gives the reason against each checkpoint newer than `resume_from`."""

    run: RunFiles
    guarded: bool
    findings: list[Finding]
    data_summary: list[Incident]
    resume_from: Path | None
    passed_over: list[tuple[Path, str]]
    changes: list[progress.Change]
    guilty: list[Guilty]
    status: State

    @property
    def verdict(self) -> str:
        """`"healthy"`, `"warning"` or `"error"`."""
        worst = self.findings[0].first.severity if self.findings else "info"
        return "healthy" if worst == "info" else worst

    @property
    def learned(self) -> progress.Change | None:
        """The measure that shows that a run without a fault has learned."""
        return progress.evidence(self.changes) if self.verdict == "healthy" else None

    @property
    def last_step(self) -> int:
        return max([self.run.log.last_step, *(incident.step for incident in self.run.incidents)])


def diagnose(run: RunFiles) -> Diagnosis:
    rl, status = run.log.is_rl(), status_of(run)
    recorded = _recorded(run, with_ending(run, status))
    incidents = recorded + [each for each in _inferred(run, rl) if not any(_covers(known, each) for known in recorded)]
    incidents += [each for each in _judged(run.log, incidents) if not any(_covers(known, each) for known in recorded)]
    if (
        run.checkpoints
        and not (newest := run.checkpoints[0]).state.weights_finite
        and not _any(incidents, "non_finite_weights")
    ):
        incidents.append(weight_messages.in_checkpoint(step=newest.step, name=newest.path.name))

    resume_from, passed_over = _way_back(run, incidents, playback.Levels(run.log, rl))
    incidents = _regraded(incidents, run)  # only now, since a silenced code makes no checkpoint sound
    summary = [each for each in incidents if each.is_a("data_summary") and each.severity == "info"]
    findings = _grouped([each for each in incidents if each not in summary])
    guarded, changes = bool(run.incidents or run.status) or run.log.is_guarded(), progress.changes(run.log)
    return Diagnosis(run, guarded, findings, summary, resume_from, passed_over, changes, guilty_rows(incidents), status)


def _recorded(run: RunFiles, incidents: list[Incident]) -> list[Incident]:
    distinct = {(each.code, each.step, each.message): each for each in incidents}  # a resumed run repeats some
    last_step = run.log.last_step
    return [
        replace(each, severity="warning", message=f"{each.message}\nThe run was resumed and got past this step.")
        if each.severity == "error" and 0 < each.step < last_step and not each.is_a("run_crashed")
        else each
        for each in distinct.values()
    ]


def _regraded(incidents: list[Incident], run: RunFiles) -> list[Incident]:
    """The incidents at the severities that the run chose, without those that it ignores.

    A recorded incident has been graded before, and may have been lowered since for a reason. So it is only lowered
    further, as when a resumed run silences a code that its first attempt warned of.
    """
    # A real GuardConfig would also read, and might refuse, the environment of whoever runs the report.
    config = cast(GuardConfig, SimpleNamespace(severity=run.severity, strict=run.strict))
    recorded = {(each.code, each.step) for each in run.incidents}
    kept = []
    for incident in incidents:
        chosen = graded(incident, config)
        if chosen is None:
            continue
        severity = chosen.severity
        if (incident.code, incident.step) in recorded:
            severity = min(severity, incident.severity, key=SEVERITIES.index)
        kept.append(replace(incident, severity=severity))
    return kept


def _inferred(run: RunFiles, rl: bool) -> list[Incident]:
    log = run.log
    counted = list(faults.guard_metrics(log)) if log.is_guarded() else []
    hidden = faults.hidden_non_finite(log.without_counted_faults(), rl)
    found = [*faults.no_steps(log), *counted, *(each for each in hidden if not any(_covers(c, each) for c in counted))]
    for index, each in enumerate(found):
        if (
            each.is_a("non_finite_weights", "skip_limit")
            and (spike := playback.blow_up(log, rl, each.step)) is not None
        ):
            message = f"{each.message.splitlines()[0]}\n{blow_up_advice(spike)}"
            found[index] = replace(each, message=message, details=each.details | {"spike_step": spike})
    found += playback.divergence(log, rl)
    if not _any(found, "non_finite_weights", "skip_limit"):  # either one stalls the schedule and ruins the rollouts
        found += faults.dead_learning_rate(log, rl)
        found += playback.rollouts(log) if rl else ()
    return found


def _judged(log: Log, incidents: list[Incident]) -> list[Incident]:
    facts = Facts(
        keeps_best=log.best_checkpoint is not None or log.best_metric is not None,
        said={each.code for each in incidents if each.severity != "info"},
    )
    return [*verdicts(log, facts), *(replace(each, step=log.last_step) for each in wrong_best(log))]


def _covers(known: Incident, inferred: Incident) -> bool:
    """Whether what the log shows has been said already, at the severity that the run gave it."""
    since = inferred.details["last_good"] if inferred.is_a("diverged") else 0  # an earlier divergence is another one
    return known.code == inferred.code and known.step >= since


def _any(incidents: list[Incident], *codes: Code) -> bool:
    return any(each.is_a(*codes) for each in incidents)


def _way_back(
    run: RunFiles, incidents: list[Incident], levels: playback.Levels
) -> tuple[Path | None, list[tuple[Path, str]]]:
    """The newest good checkpoint and the reasons against those after it. Failing that, one that was not checked."""
    passed_over: list[tuple[Path, str]] = []
    unchecked: list[Checkpoint] = []
    for each in run.checkpoints:
        found = inspect(each.path)
        reason = _tainted(each, incidents, levels) if found.state.weights_finite else None
        reason = reason or found.objection
        if not reason and not found.unchecked:
            return each.path, passed_over
        if not reason:
            unchecked.append(found)
        passed_over.append((each.path, reason or f"it could not be checked: {found.unchecked}"))
    if not unchecked:
        return None, passed_over
    offered = unchecked[0]
    run.notes.append(f"{offered.path} is not known to be good, because {offered.unchecked}.")
    return offered.path, list(takewhile(lambda pair: pair[0] != offered.path, passed_over))


def _tainted(checkpoint: Checkpoint, incidents: list[Incident], levels: playback.Levels) -> str | None:
    """Why the weights in `checkpoint` are not to be trusted."""
    restored_at = None
    for incident in reversed(incidents):
        if incident.is_a("rolled_back"):
            restored_at = incident.step
        if restored_at is not None and checkpoint.step > restored_at:
            continue
        last_good = count(incident.details.get("last_good"))
        if incident.is_a("diverged"):
            # The weights that gave the first bad step were made by the step before it.
            onset = count(incident.details.get("onset")) or incident.step
            safe = onset - 2 if last_good is None else min(last_good, onset - 2)
            if checkpoint.step > safe and not levels.recovered(incident, checkpoint.step):
                return f"the run had begun to diverge, as step {onset} shows"
        elif incident.is_a("non_finite_weights", "skip_limit") and checkpoint.run is None:
            safe = incident.step - 1 if last_good is None else last_good
            if (spike := count(incident.details.get("spike_step"))) and checkpoint.step > spike - 2:
                return f"the run had blown up, as step {spike} shows"
            if checkpoint.step > safe:
                return f"it may hold the non-finite values that show at step {incident.step}"
    return None


def _grouped(incidents: list[Incident]) -> list[Finding]:
    groups: dict[tuple[str, str], list[Incident]] = {}
    for incident in sorted(incidents, key=lambda each: each.step):
        # Each skipped check is another matter; other incidents of one code are one matter that recurs.
        kind = incident.message if incident.is_a("check_skipped") else incident.severity
        groups.setdefault((incident.code, kind), []).append(incident)
    findings = []
    for group in groups.values():
        total = count(group[-1].details.get("count")) if len(group) > KEPT else None
        findings.append(Finding(group[0], sorted({each.step for each in group}), max(len(group), total or 0)))
    return sorted(findings, key=lambda each: -SEVERITIES.index(each.first.severity))


def guilty_rows(incidents: list[Incident]) -> list[Guilty]:
    groups: dict[tuple[str, str], list[Incident]] = {}
    for each in incidents:
        if each.severity != "info" and isinstance(each.details.get("dataset_rows"), list):
            groups.setdefault((str(each.details.get("dataset", TRAINING_SET)), each.code), []).append(each)
    found = []
    for (dataset, code), group in groups.items():
        rows = {number for each in group for row in each.details["dataset_rows"] if (number := count(row)) is not None}
        is_complete = not any(each.details.get("count") or "dataset_rows_complete" in each.details for each in group)
        found += [Guilty(dataset, code, sorted(rows), is_complete)] if rows else []
    return found
