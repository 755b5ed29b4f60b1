"""Parses `trainer_state.json` of any age and `incidents.jsonl`, forgiving what leaves their meaning clear."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from ..curves.log import Log, count, number, rows_by_step
from ..incidents import DEFAULT_SEVERITY, INCIDENTS_FORMAT, SEVERITIES, Incident, as_json
from ..monitor.status import Status
from ..upstream.transformers.layout import TRAINER_STATE, read_bounded

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".distcp")


class UnusableInput(Exception):
    """The report cannot be made. The message is one line with the cause and the remedy."""


@dataclass(frozen=True)
class Line:
    """A line of `incidents.jsonl`. `time` is in seconds since the epoch."""

    run: str | None
    time: float | None
    incident: Incident


def read(path: Path) -> bytes:
    try:
        return read_bounded(path)
    except ValueError as error:
        raise UnusableInput(f"{path} is no record of a run: {error}. Give a {TRAINER_STATE} or its folder.") from None


def read_log(path: Path) -> Log:
    if path.suffix in _WEIGHTS:
        raise UnusableInput(f"{path} is a file of weights or other tensors. Give the folder that holds it.")
    try:
        state = json.loads(read(path))
    except (ValueError, RecursionError) as error:
        remedy = f"Mend it, or give an earlier checkpoint's {TRAINER_STATE}."
        raise UnusableInput(f"{path} is not valid JSON ({error}). {remedy}") from None
    if isinstance(state, list):  # a dump of trainer.state.log_history
        state = {"log_history": state}
    history = state.get("log_history") if isinstance(state, dict) else None
    if not isinstance(history, list):
        raise UnusableInput(f"{path} has no log_history list. Give the {TRAINER_STATE} that a Trainer wrote.")
    log = Log({}, count(state.get("global_step")), count(state.get("max_steps")))
    log.best_metric, best = number(state.get("best_metric")), state.get("best_model_checkpoint")
    log.best_checkpoint = best if isinstance(best, str) else None
    try:
        log.rows = rows_by_step(history, count(state.get("logging_steps")) or 1, log.global_step)
    except ValueError as error:
        raise UnusableInput(f"{path} has {error}. Write it like 1.25.") from None
    if not log.rows and (log.global_step is None or not all(isinstance(entry, dict) for entry in history)):
        raise UnusableInput(f"{path} holds no training metrics. Give the {TRAINER_STATE} that a Trainer wrote.")
    if not log.max_steps and log.rows and not log.last_step and not log.training() and not log.series("train_loss"):
        raise UnusableInput(f"{path} is from an evaluation only. Give the {TRAINER_STATE} of a training run.")
    return log


def read_copied_log(path: Path, status: Status) -> Log:
    """The guard's copy of the log. A kill may have cut its last line off."""
    history = []
    for line in read(path).splitlines():
        with suppress(ValueError, RecursionError):
            history.append(json.loads(line))
    log = Log({}, None, status.max_steps or None)
    with suppress(ValueError):
        log.rows = rows_by_step(history, 1, None)
    log.global_step = max(log.last_step, status.step)
    return log


def read_incidents(path: Path) -> tuple[list[Line], int]:
    """The records in `path`, and the number of lines that are damaged, as the last is when a run was killed."""
    records, damaged = [], 0
    for line in read(path).decode("utf-8-sig", errors="replace").split("\n"):
        if not line.strip():
            continue
        entry = json_object(line)
        if (count(entry.get("format_version")) or 0) > INCIDENTS_FORMAT:
            raise UnusableInput(f"{path} was written by a newer robust-trainer. Upgrade: pip install -U robust-trainer")
        if isinstance(entry.get("code"), str):
            records.append(_record(entry))
        else:
            damaged += 1
    return records, damaged


def json_object(text: str | bytes) -> dict[str, Any]:
    """The object that `text` spells, or an empty one. Non-finite numbers become strings, as the guard writes them."""
    try:
        found = as_json(json.loads(text))
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _record(entry: dict[str, Any]) -> Line:
    code, severity, details = entry["code"], entry.get("severity"), entry.get("details")
    incident = Incident(
        code,
        severity if severity in SEVERITIES else DEFAULT_SEVERITY.get(code, "warning"),
        count(entry.get("step")) or 0,
        str(entry.get("message") or ""),
        details if isinstance(details, dict) else {},
    )
    try:
        time = datetime.fromisoformat(str(entry.get("time"))).timestamp()
    except (ValueError, OverflowError):
        time = None
    return Line(None if entry.get("run") is None else str(entry["run"]), time, incident)
