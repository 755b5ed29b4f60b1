"""A diagnosis in words and as JSON. Whatever came from a file passes through `printable` before it is shown."""

import json
from dataclasses import asdict

from ..curves.log import Log
from ..curves.progress import Change
from ..curves.rewards import waste
from ..incidents import manual_entry, printable
from .diagnosis import Diagnosis, Finding

_FORMAT = 1
_STEPS_SHOWN, _CHECKPOINTS_SHOWN, _TRACEBACK_SHOWN = 8, 3, 8


def headline(diagnosis: Diagnosis) -> str:
    """What the verdict rests on."""
    codes = dict.fromkeys(each.first.code for each in diagnosis.findings if each.first.severity != "info")
    if codes:
        return printable(", ".join(codes))
    if diagnosis.learned:
        return f"learned, and no fault found ({_change(diagnosis.learned)})"
    return "no fault found, but the log does not show that the run learned"


def achieved(diagnosis: Diagnosis) -> list[str]:
    """Each measure from start to end, the compute that RL wasted, and the best checkpoint."""
    log, out = diagnosis.run.log, []
    for each in diagnosis.changes:
        best = f" (best {each.best:.4g} at step {each.best_step:,})" if each.best not in (None, each.end) else ""
        out.append(_change(each) + best)
    if (share := _wasted_share(log)) is not None:
        out.append(f"{share:.0%} of the compute went to groups with equal rewards, which teach nothing")
    if log.best_checkpoint:
        score = "" if log.best_metric is None else f", at {log.best_metric:.4g}"
        out.append(printable(f"best checkpoint: {log.best_checkpoint}{score}"))
    return out


def _change(change: Change) -> str:
    start = "" if change.improved is None else f"{change.start:.4g} -> "
    return f"{printable(change.metric)} {start}{change.end:.4g}"


def _wasted_share(log: Log) -> float | None:
    return waste(log).mean if log.keys("frac_reward_zero_std") and waste(log) else None


def rows_to_inspect(diagnosis: Diagnosis) -> list[str]:
    """The guilty rows as Python, and how to use them."""
    out = []
    for each in diagnosis.guilty:
        partial = "" if each.is_complete else "; the record holds only some of them"
        out += [printable(f"# {each.code}, in {each.dataset}{partial}"), f"rows = {each.rows}"]
    return out and [
        *out,
        "dataset.select(rows)  # to read them",
        "dataset.filter(lambda _, i, rows=set(rows): i not in rows, with_indices=True)  # to leave them out",
    ]


def extent(diagnosis: Diagnosis) -> str:
    planned, step = diagnosis.run.log.max_steps, diagnosis.last_step
    of = f" of {planned:,}" if planned and planned >= step else ""
    status = "" if diagnosis.status == "unknown" else f", {diagnosis.status}"
    return f"{'guarded' if diagnosis.guarded else 'stock'} run, seen up to step {step:,}{of}{status}"


def when(found: Finding) -> str:
    if found.count == 1:
        return f"step {found.steps[0]}"
    steps = ", ".join(map(str, found.steps[:_STEPS_SHOWN])) + ", ..." * (len(found.steps) > _STEPS_SHOWN)
    return f"{found.count:,} times, step{'s' * (len(found.steps) > 1)} {steps}"


def lines(message: str) -> list[str]:
    return [printable(line) for line in message.split("\n")]


def explanation(found: Finding) -> list[str]:
    return lines(found.first.message) + manual_entry(found.first.code)


def resuming(diagnosis: Diagnosis) -> list[str]:
    """The checkpoint to resume from, then the reasons against newer ones."""
    missing = "no usable checkpoint" if diagnosis.passed_over else "no checkpoint was found"
    passed = [f"Not {path.name}: {reason}." for path, reason in diagnosis.passed_over]
    if len(passed) > _CHECKPOINTS_SHOWN:
        passed[1:-1] = [f"Nor the {len(passed) - 2} checkpoints between these two."]
    return [printable(line) for line in (f"Resume from: {diagnosis.resume_from or missing}", *passed)]


def notes(diagnosis: Diagnosis) -> list[str]:
    run = diagnosis.run
    if run.incidents or run.log.training() or diagnosis.verdict != "healthy":
        return [printable(note) for note in run.notes]
    return [
        *map(printable, run.notes),
        "No training step was logged, so there is little to judge. Lower logging_steps.",
    ]


def terminal(diagnosis: Diagnosis) -> str:
    out = [
        f"{diagnosis.verdict.upper()}: {headline(diagnosis)}",
        f"{printable(str(diagnosis.run.path))}: {extent(diagnosis)}",
    ]
    for found in diagnosis.findings:
        out += ["", f"{found.first.severity} [{printable(found.first.code)}] {when(found)}"]
        out += [f"  {line}" for line in explanation(found)]
        if found.first.severity != "info" and isinstance(trace := found.first.details.get("traceback"), str):
            out += ["  Its traceback ends:", *(f"  {line}" for line in lines(trace.rstrip())[-_TRACEBACK_SHOWN:])]
    for title, part in (("Achieved", achieved(diagnosis)), ("Rows to inspect", rows_to_inspect(diagnosis))):
        out += ["", title, *(f"  {line}" for line in part)] if part else []
    for summary in diagnosis.data_summary:
        out += ["", "Data", *(f"  {line}" for line in lines(summary.message))]
    choice, *reasons = resuming(diagnosis)
    return "\n".join([*out, "", choice, *(f"  {reason}" for reason in reasons), *notes(diagnosis)])


def json_report(diagnosis: Diagnosis) -> str:
    run = diagnosis.run
    report = {
        "format_version": _FORMAT,
        "verdict": diagnosis.verdict,
        "path": str(run.path),
        "log": run.source and str(run.source),
        "guarded": diagnosis.guarded,
        "last_step": diagnosis.last_step,
        "max_steps": run.log.max_steps,
        "findings": [asdict(each.first) | {"count": each.count, "steps": each.steps} for each in diagnosis.findings],
        "data_summary": [asdict(each) for each in diagnosis.data_summary],
        "resume_from": diagnosis.resume_from and str(diagnosis.resume_from),
        "passed_over": [{"checkpoint": str(path), "reason": reason} for path, reason in diagnosis.passed_over],
        "notes": notes(diagnosis),
        "learned": diagnosis.learned is not None,
        "achieved": [each._asdict() for each in diagnosis.changes],
        "best_checkpoint": run.log.best_checkpoint,
        "wasted_share": _wasted_share(run.log),
        "dataset_rows": [each._asdict() for each in diagnosis.guilty],
        "status": diagnosis.status,
    }
    return json.dumps(report, indent=2, allow_nan=False)
