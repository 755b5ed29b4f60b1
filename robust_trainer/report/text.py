"""A diagnosis in words and as JSON. Whatever came from a file passes through `printable` before it is shown.

The terminal and the HTML page are put together from the same parts.
"""

import json
from dataclasses import asdict
from pathlib import Path

from ..curves.log import Log
from ..curves.progress import Change
from ..curves.rewards import wasted_shares
from ..incidents import manual_entry
from ..runtime.text import printable
from . import replies
from .diagnosis import DatasetRows, Diagnosis, Finding

_FORMAT = 1
_STEPS_SHOWN = 8
_CHECKPOINTS_SHOWN = 3
_TRACEBACK_LINES_SHOWN = 8
_LEAVE_OUT = "dataset.filter(lambda _, i, rows=set(rows): i not in rows, with_indices=True)  # to leave them out"


def verdict(diagnosis: Diagnosis) -> str:
    """Whether the run learned, in the sentence with which `train()` ends."""
    return printable(str(diagnosis.learning))


def headline(diagnosis: Diagnosis) -> str:
    """The codes that need a look."""
    codes = dict.fromkeys(found.first.code for found in diagnosis.findings if found.first.severity != "info")
    if codes:
        return printable(", ".join(codes))
    return "no fault found"


def achieved(diagnosis: Diagnosis) -> list[str]:
    """Each measure from start to end, the compute that RL wasted, and the best checkpoint."""
    log = diagnosis.run.log
    out = []
    for change in diagnosis.changes:
        line = _change(change)
        if change.shipped is not None and change.shipped != change.end:
            line = f"{_change(change._replace(end=change.shipped))} in the best checkpoint, {change.end:.4g} at the end"
        if change.best not in (None, change.end, change.shipped):
            line += f" (best {change.best:.4g} at step {change.best_step:,})"
        out.append(line)
    if (share := _wasted_share(log)) is not None:
        out.append(f"{share:.0%} of the compute went to groups with equal rewards, which teach nothing")
    if log.best_checkpoint:
        line = f"best checkpoint: {log.best_checkpoint}"
        if log.best_metric is not None:
            line += f", at {log.best_metric:.4g}"
        out.append(printable(line))
    return out


def _change(change: Change) -> str:
    name = "training loss" if change.metric == "loss" else printable(change.metric)
    if change.improved is None:
        return f"{name} {change.end:.4g}"
    return f"{name} {change.start:.4g} -> {change.end:.4g}"


def _wasted_share(log: Log) -> float | None:
    if log.keys("frac_reward_zero_std") and (shares := wasted_shares(log)):
        return shares.mean
    return None


def rows_to_inspect(diagnosis: Diagnosis) -> list[str]:
    """The rows that the incidents name, as Python, and how to use them."""
    if not diagnosis.dataset_rows:
        return []
    out = []
    for named in diagnosis.dataset_rows:
        comment = f"# {named.code}, in {named.dataset}"
        if not named.is_complete:
            comment += "; the record holds only some of them"
        out += [printable(comment), f"rows = {named.rows}", "dataset.select(rows)  # to read them"]
        if named.can_be_left_out:
            out.append(_LEAVE_OUT)
    return out


def extent(diagnosis: Diagnosis) -> str:
    """What kind of run it is, how far it came and how it ended."""
    kind = "guarded" if diagnosis.guarded else "stock"
    line = f"{kind} run, seen up to step {diagnosis.last_step:,}"
    planned = diagnosis.run.log.max_steps
    if planned and planned >= diagnosis.last_step:
        line += f" of {planned:,}"
    if diagnosis.status != "unknown":
        line += f", {diagnosis.status}"
    return line


def when(found: Finding) -> str:
    """How often a finding occurred, and at which steps."""
    if found.count == 1:
        return f"step {found.steps[0]}"
    steps = ", ".join(map(str, found.steps[:_STEPS_SHOWN]))
    if len(found.steps) > _STEPS_SHOWN:
        steps += ", ..."
    noun = "steps" if len(found.steps) > 1 else "step"
    return f"{found.count:,} times, {noun} {steps}"


def lines(message: str) -> list[str]:
    """The printable lines of a message."""
    return [printable(line) for line in message.split("\n")]


def explanation(found: Finding) -> list[str]:
    """A finding's message, and the way to its explanation."""
    return lines(found.first.message) + manual_entry(found.first.code)


def resuming(diagnosis: Diagnosis) -> list[str]:
    """The checkpoint to resume from, then the reasons against newer ones. A run that has ended well needs none."""
    has_gone_wrong = diagnosis.verdict == "error" or diagnosis.passed_over
    if diagnosis.status == "finished" and not has_gone_wrong:
        return []
    if diagnosis.resume_from:
        choice = str(diagnosis.resume_from)
    elif diagnosis.passed_over:
        choice = "no usable checkpoint"
    else:
        choice = "no checkpoint was found"
    reasons = [f"Not {path.name}: {reason}." for path, reason in diagnosis.passed_over]
    if len(reasons) > _CHECKPOINTS_SHOWN:
        reasons[1:-1] = [f"Nor the {len(reasons) - 2} checkpoints between these two."]
    return [printable(line) for line in (f"Resume from: {choice}", *reasons)]


def notes(diagnosis: Diagnosis) -> list[str]:
    """What limits the report, such as files that were left out."""
    run = diagnosis.run
    out = [printable(note) for note in run.notes]
    if diagnosis.verdict == "healthy" and not run.incidents and not run.log.training():
        out.append("No training step was logged, so there is little to judge. Lower logging_steps.")
    if diagnosis.verdict != "healthy" and diagnosis.guarded and run.source == run.path and not run.incidents:
        out.append("This is only the log of a guarded run. For its incidents too, give the run's output folder.")
    return out


def terminal(diagnosis: Diagnosis) -> str:
    """The whole report, as plain text."""
    out = [
        verdict(diagnosis),
        f"{diagnosis.verdict.upper()}: {headline(diagnosis)}",
        f"{printable(str(diagnosis.run.path))}: {extent(diagnosis)}",
    ]
    for found in diagnosis.findings:
        title = f"{found.first.severity} [{printable(found.first.code)}] {when(found)}"
        out += _section(title, explanation(found) + _end_of_traceback(found))
    if measures := achieved(diagnosis):
        out += _section("Achieved", measures)
    if diagnosis.run.replies:
        out += _section("Replies", replies.lines(diagnosis.run.replies))
    if rows := rows_to_inspect(diagnosis):
        out += _section("Rows to inspect", rows)
    for summary in diagnosis.data_summary:
        out += _section("Data", lines(summary.message))
    if way_on := resuming(diagnosis):
        out += _section(way_on[0], way_on[1:])
    if limits := notes(diagnosis):
        out += ["", *limits]
    return "\n".join(out)


def _section(title: str, body: list[str]) -> list[str]:
    return ["", title, *(f"  {line}".rstrip() for line in body)]


def _end_of_traceback(found: Finding) -> list[str]:
    traceback = found.first.details.get("traceback")
    if found.first.severity == "info" or not isinstance(traceback, str):
        return []
    return ["Its traceback ends:", *lines(traceback.rstrip())[-_TRACEBACK_LINES_SHOWN:]]


def json_report(diagnosis: Diagnosis) -> str:
    """The whole report, as strict JSON."""
    run = diagnosis.run
    findings = [asdict(found.first) | {"count": found.count, "steps": found.steps} for found in diagnosis.findings]
    report = {
        "format_version": _FORMAT,
        "verdict": diagnosis.verdict,
        "path": str(run.path),
        "log": _optional_path(run.source),
        "guarded": diagnosis.guarded,
        "last_step": diagnosis.last_step,
        "max_steps": run.log.max_steps,
        "findings": findings,
        "data_summary": [asdict(summary) for summary in diagnosis.data_summary],
        "resume_from": _optional_path(diagnosis.resume_from),
        "passed_over": [{"checkpoint": str(path), "reason": reason} for path, reason in diagnosis.passed_over],
        "notes": notes(diagnosis),
        "learned": diagnosis.learning.is_learned,
        "outcome": diagnosis.learning.outcome,
        "figures": diagnosis.learning.figures,
        "scores": diagnosis.scores and asdict(diagnosis.scores),
        "shipped_step": run.log.shipped_step,
        "achieved": [change._asdict() for change in diagnosis.changes],
        "best_checkpoint": run.log.best_checkpoint,
        "wasted_share": _wasted_share(run.log),
        "dataset_rows": [_rows_as_json(named) for named in diagnosis.dataset_rows],
        "status": diagnosis.status,
        "replies": replies.as_dict(run.replies),
    }
    return json.dumps(report, indent=2, allow_nan=False)


def _optional_path(path: Path | None) -> str | None:
    return None if path is None else str(path)


def _rows_as_json(named: DatasetRows) -> dict[str, object]:
    return {"dataset": named.dataset, "code": named.code, "rows": named.rows, "is_complete": named.is_complete}
