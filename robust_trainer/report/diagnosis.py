"""From a run's files to a verdict, its findings, the rows to inspect and the checkpoint to resume from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ..checkpoints.inspect import Checkpoint, inspect
from ..curves import progress, rules
from ..curves.evaluations import wrong_best
from ..curves.evidence import Verdict
from ..curves.log import Facts, Log, count
from ..curves.verdict import judge
from ..guard.journal import KEPT, graded
from ..incidents import SEVERITIES, TRAINING_SET, Code, Incident
from ..messages import weights as weight_messages
from ..messages.steps import blow_up_advice
from ..monitor.status import State
from . import faults, playback
from .recorded import recorded_incidents, state_of
from .runs import RunFiles

# The weights that gave the first bad step were made by the step before it, so the last safe ones are two steps back.
_STEPS_BEFORE_ONSET = 2


@dataclass(frozen=True)
class Finding:
    """The incidents of one code and severity. `count` exceeds their number where the guard thinned them out."""

    first: Incident
    steps: list[int]
    count: int


class DatasetRows(NamedTuple):
    """The rows of one dataset that the incidents of one code name.

    `rows` are indices in the dataset that the user passed. Long lists and frequent incidents are cut short.
    `can_be_left_out` says that the rows themselves are at fault, and that most of the dataset would remain.
    """

    dataset: str
    code: str
    rows: list[int]
    is_complete: bool
    can_be_left_out: bool


@dataclass(frozen=True)
class Diagnosis:
    """All that the report says about a run.

    Attributes:
        findings: What was recorded or shows in the log, worst first.
        passed_over: Each checkpoint newer than `resume_from`, with the reason against it.
        changes: How each measure moved from start to end.
        learning: Whether the model that is shipped has learned.
    """

    run: RunFiles
    guarded: bool
    status: State
    findings: list[Finding]
    data_summary: list[Incident]
    scores: Incident | None
    dataset_rows: list[DatasetRows]
    resume_from: Path | None
    passed_over: list[tuple[Path, str]]
    changes: list[progress.Change]
    learning: Verdict

    @property
    def verdict(self) -> str:
        """`"healthy"`, `"warning"` or `"error"`."""
        if not self.findings or self.findings[0].first.severity == "info":
            return "healthy"
        return self.findings[0].first.severity

    @property
    def last_step(self) -> int:
        """The furthest step in the log or in an incident."""
        return max([self.run.log.last_step, *(incident.step for incident in self.run.incidents)])


def diagnose(run: RunFiles) -> Diagnosis:
    """Joins what the guard recorded with what the log and the checkpoints show."""
    state = state_of(run)
    recorded = recorded_incidents(run, state)
    incidents = recorded + _not_covered(_faults_in_log(run.log), recorded)
    incidents += _not_covered(_found_by_rules(run.log, incidents), recorded)
    if run.checkpoints and not _has(incidents, "non_finite_weights"):
        newest = run.checkpoints[0]
        if not newest.state.weights_finite:
            incidents.append(weight_messages.in_checkpoint(step=newest.step, name=newest.path.name))

    resume_from, passed_over = _resume_point(run, incidents)
    incidents = _regraded(incidents, run)  # only now, since a silenced code makes no checkpoint sound
    summary = [incident for incident in incidents if incident.is_a("data_summary") and incident.severity == "info"]
    scores = [incident for incident in incidents if incident.is_a("scores") and incident.severity == "info"]
    return Diagnosis(
        run=run,
        guarded=bool(run.incidents or run.status) or run.log.is_guarded(),
        status=state,
        findings=_grouped([incident for incident in incidents if incident not in summary + scores]),
        data_summary=summary,
        scores=scores[-1] if scores else None,
        dataset_rows=_dataset_rows(incidents),
        resume_from=resume_from,
        passed_over=passed_over,
        changes=progress.changes(run.log),
        learning=judge(incidents, run.log, is_unfinished=state not in ("finished", "unknown")),
    )


def _faults_in_log(log: Log) -> list[Incident]:
    """What the live guard finds step by step, as far as the log shows it."""
    is_rl = log.is_rl()
    counted = list(faults.counted_by_guard(log))
    hidden = list(faults.hidden_non_finite(log.without_counted_faults(), is_rl))
    incidents = [*faults.no_steps(log), *counted, *_not_covered(hidden, counted)]
    incidents = [_with_blow_up(incident, log, is_rl) for incident in incidents]
    incidents += playback.divergences(log, is_rl)
    if _has(incidents, "non_finite_weights", "skip_limit"):  # either one stalls the schedule and ruins the rollouts
        return incidents
    incidents += faults.zero_learning_rate(log, is_rl)
    if is_rl:
        incidents += playback.rollout_episodes(log)
    return incidents


def _with_blow_up(incident: Incident, log: Log, is_rl: bool) -> Incident:
    """Where non-finite values follow a spike that never healed, the advice is to go back to before that spike."""
    if not incident.is_a("non_finite_weights", "skip_limit"):
        return incident
    spike = playback.blow_up(log, is_rl, until=incident.step)
    if spike is None:
        return incident
    message = f"{incident.message.splitlines()[0]}\n{blow_up_advice(spike)}"
    return replace(incident, message=message, details=incident.details | {"spike_step": spike})


def _found_by_rules(log: Log, incidents: list[Incident]) -> list[Incident]:
    """What the rules over the whole log add to the `incidents` so far."""
    facts = Facts(
        keeps_best=log.best_checkpoint is not None or log.best_metric is not None,
        warned_of={incident.code for incident in incidents if incident.severity != "info"},
    )
    return [*rules.apply_all(log, facts), *(replace(wrong, step=log.last_step) for wrong in wrong_best(log))]


def _not_covered(inferred: list[Incident], known: list[Incident]) -> list[Incident]:
    """Leaves out what has been said already, at the severity that the run gave it."""
    return [incident for incident in inferred if not any(_covers(said, incident) for said in known)]


def _covers(known: Incident, inferred: Incident) -> bool:
    if inferred.is_a("diverged") and known.step < inferred.details["last_good"]:  # an earlier one is another one
        return False
    if inferred.is_a("non_finite_loss") and known.is_a("step_skipped", "step_retried"):
        return True
    return known.code == inferred.code


def _has(incidents: list[Incident], *codes: Code) -> bool:
    return any(incident.is_a(*codes) for incident in incidents)


def _regraded(incidents: list[Incident], run: RunFiles) -> list[Incident]:
    """The incidents at the severities that the run chose, without those that it ignores.

    A recorded incident has been graded before, and may have been lowered since for a reason. So it is only lowered
    further, as when a resumed run silences a code that its first attempt warned of.
    """
    recorded = {(incident.code, incident.step) for incident in run.incidents}
    kept = []
    for incident in incidents:
        chosen = graded(incident, run.severity, strict=run.strict)
        if chosen is None:
            continue
        severity = chosen.severity
        if (incident.code, incident.step) in recorded:
            severity = min(severity, incident.severity, key=SEVERITIES.index)
        kept.append(incident.with_severity(severity))
    return kept


def _resume_point(run: RunFiles, incidents: list[Incident]) -> tuple[Path | None, list[tuple[Path, str]]]:
    """The newest good checkpoint and the reasons against those after it. Failing that, one that was not checked."""
    levels = playback.Levels(run.log)
    passed_over: list[tuple[Path, str]] = []
    unchecked: list[Checkpoint] = []
    for identified in run.checkpoints:
        checkpoint = inspect(identified.path)
        reason = checkpoint.objection
        if checkpoint.state.weights_finite:
            reason = _objection_from_incidents(identified, incidents, levels) or reason
        if reason:
            passed_over.append((checkpoint.path, reason))
        elif checkpoint.is_good:
            return checkpoint.path, passed_over
        else:
            unchecked.append(checkpoint)
            passed_over.append((checkpoint.path, f"it could not be checked: {checkpoint.unchecked}"))
    if not unchecked:
        return None, passed_over
    offered = unchecked[0]
    run.notes.append(f"{offered.path} is not known to be good, because {offered.unchecked}.")
    position = [path for path, _ in passed_over].index(offered.path)
    return offered.path, passed_over[:position]


def _objection_from_incidents(checkpoint: Checkpoint, incidents: list[Incident], levels: playback.Levels) -> str | None:
    """Why the run's incidents speak against the weights in `checkpoint`, which its own files cannot tell."""
    rolled_back_at = None
    for incident in reversed(incidents):
        if incident.is_a("rolled_back"):
            rolled_back_at = incident.step
        if rolled_back_at is not None and checkpoint.step > rolled_back_at:
            continue
        last_good = count(incident.details.get("last_good"))
        if incident.is_a("diverged"):
            onset = playback.onset_of(incident)
            safe = onset - _STEPS_BEFORE_ONSET
            if last_good is not None:
                safe = min(safe, last_good)
            if checkpoint.step > safe and not levels.has_recovered(incident, checkpoint.step):
                return f"the run had begun to diverge, as step {onset} shows"
        elif incident.is_a("non_finite_weights", "skip_limit") and checkpoint.run is None:
            spike = count(incident.details.get("spike_step"))
            if spike and checkpoint.step > spike - _STEPS_BEFORE_ONSET:
                return f"the run had blown up, as step {spike} shows"
            safe = incident.step - 1 if last_good is None else last_good
            if checkpoint.step > safe:
                return f"it may hold the non-finite values that show at step {incident.step}"
    return None


def _grouped(incidents: list[Incident]) -> list[Finding]:
    groups: dict[tuple[str, str], list[Incident]] = {}
    for incident in sorted(incidents, key=lambda incident: incident.step):
        # Each skipped check is another matter; other incidents of one code are one matter that recurs.
        kind = incident.message if incident.is_a("check_skipped") else incident.severity
        groups.setdefault((incident.code, kind), []).append(incident)
    findings = []
    for group in groups.values():
        total = len(group)
        if total > KEPT:  # from there on the guard keeps only some, with a running count
            total = max(total, count(group[-1].details.get("count")) or 0)
        findings.append(Finding(first=group[0], steps=sorted({incident.step for incident in group}), count=total))
    return sorted(findings, key=lambda found: -SEVERITIES.index(found.first.severity))


def _dataset_rows(incidents: list[Incident]) -> list[DatasetRows]:
    """The rows that the warnings and errors name, gathered by dataset and by code."""
    groups: dict[tuple[str, str], list[Incident]] = {}
    for incident in incidents:
        if incident.severity != "info" and isinstance(incident.details.get("dataset_rows"), list):
            dataset = str(incident.details.get("dataset", TRAINING_SET))
            groups.setdefault((dataset, incident.code), []).append(incident)
    gathered = []
    for (dataset, code), group in groups.items():
        named = {count(row) for incident in group for row in incident.details["dataset_rows"]}
        rows = sorted(row for row in named if row is not None)
        is_cut = any(incident.details.get("count") or "dataset_rows_complete" in incident.details for incident in group)
        if not rows:
            continue
        size = max(_dataset_size(incidents, dataset), rows[-1] + 1)
        is_set_up = group[0].is_a(
            "data_truncated", "packing_corrupt", "packing_dropped_input", "template_drops_content"
        )
        can_be_left_out = not is_set_up and len(rows) <= size / 2
        gathered.append(
            DatasetRows(dataset=dataset, code=code, rows=rows, is_complete=not is_cut, can_be_left_out=can_be_left_out)
        )
    return gathered


def _dataset_size(incidents: list[Incident], dataset: str) -> int:
    """How many rows the user passed, by the summary of the data; 0 if there is none."""
    for incident in incidents:
        before = incident.details.get("before")
        if incident.is_a("data_summary") and incident.details.get("dataset") == dataset and isinstance(before, dict):
            return count(before.get("rows")) or 0
    return 0
