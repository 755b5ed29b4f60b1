"""Parses `trainer_state.json` of any age and `incidents.jsonl`, forgiving what leaves their meaning clear."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from ..curves.log import Log, count, number, rows_by_step
from ..incidents import DEFAULT_SEVERITY, INCIDENTS_FILE, INCIDENTS_FORMAT, SEVERITIES, Incident, as_json
from ..monitor.status import Status
from ..runtime.files import LOG_FILE, STATUS_FILE
from ..upstream.transformers.layout import TRAINER_STATE, read_bounded

RECORD_FILES = (TRAINER_STATE, INCIDENTS_FILE, STATUS_FILE, LOG_FILE)

_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".distcp")


class UnusableInput(Exception):
    """The report cannot be made. The message is one line with the cause and the remedy."""


@dataclass(frozen=True)
class Record:
    """A line of `incidents.jsonl`. `time` is in seconds since the epoch."""

    run: str | None
    time: float | None
    incident: Incident


def read_log(path: Path) -> Log:
    """The log in a `trainer_state.json`, or in a dump of `log_history`. Raises `UnusableInput` if there is none."""
    state = _read_trainer_state(path)
    history = state["log_history"]
    global_step = count(state.get("global_step"))
    try:
        rows = rows_by_step(history, count(state.get("logging_steps")) or 1, global_step)
    except ValueError as error:
        raise UnusableInput(f"{path} has {error}. Write it like 1.25.") from None
    if not rows and (global_step is None or not all(isinstance(entry, dict) for entry in history)):
        raise UnusableInput(f"{path} holds no training metrics. Give the {TRAINER_STATE} that a Trainer wrote.")
    best_checkpoint = state.get("best_model_checkpoint")
    log = Log(
        rows=rows,
        global_step=global_step,
        max_steps=count(state.get("max_steps")),
        best_metric=number(state.get("best_metric")),
        best_checkpoint=best_checkpoint if isinstance(best_checkpoint, str) else None,
    )
    shows_training = log.max_steps or log.last_step or log.training() or log.series("train_loss")
    if rows and not shows_training:
        raise UnusableInput(f"{path} is from an evaluation only. Give the {TRAINER_STATE} of a training run.")
    return log


def _read_trainer_state(path: Path) -> dict[str, Any]:
    """The file's content, which is sure to have a `log_history` list."""
    if path.suffix in _TENSOR_SUFFIXES:
        raise UnusableInput(f"{path} is a file of weights or other tensors. Give the folder that holds it.")
    try:
        state = json.loads(_read(path))
    except (ValueError, RecursionError) as error:
        remedy = f"Mend it, or give an earlier checkpoint's {TRAINER_STATE}."
        raise UnusableInput(f"{path} is not valid JSON ({error}). {remedy}") from None
    if isinstance(state, list):  # a dump of trainer.state.log_history
        return {"log_history": state}
    if not isinstance(state, dict) or not isinstance(state.get("log_history"), list):
        raise UnusableInput(f"{path} has no log_history list. Give the {TRAINER_STATE} that a Trainer wrote.")
    return state


def read_copied_log(path: Path, status: Status) -> Log:
    """The guard's copy of the log. A kill may have cut its last line off."""
    history = []
    for line in _read(path).splitlines():
        with suppress(ValueError, RecursionError):
            history.append(json.loads(line))
    log = Log(max_steps=status.max_steps or None)
    with suppress(ValueError):
        log.rows = rows_by_step(history, logging_steps=1, global_step=None)
    log.global_step = max(log.last_step, status.step)
    return log


def read_incidents(path: Path) -> tuple[list[Record], int]:
    """The records in `path`, and the number of lines that are damaged, as the last is when a run was killed."""
    records = []
    damaged = 0
    for line in _read(path).decode("utf-8-sig", errors="replace").split("\n"):
        if not line.strip():
            continue
        entry = _json_object(line)
        if (count(entry.get("format_version")) or 0) > INCIDENTS_FORMAT:
            raise UnusableInput(f"{path} was written by a newer robust-trainer. Upgrade: pip install -U robust-trainer")
        if isinstance(entry.get("code"), str):
            records.append(_record(entry))
        else:
            damaged += 1
    return records, damaged


def _read(path: Path) -> bytes:
    try:
        return read_bounded(path)
    except ValueError as error:
        raise UnusableInput(f"{path} is no record of a run: {error}. Give a {TRAINER_STATE} or its folder.") from None


def _json_object(text: str) -> dict[str, Any]:
    """The object that `text` spells, or an empty one. Non-finite numbers become strings, as the guard writes them."""
    with suppress(ValueError, RecursionError):
        parsed = as_json(json.loads(text))
        if isinstance(parsed, dict):
            return parsed
    return {}


def _record(entry: dict[str, Any]) -> Record:
    severity = entry.get("severity")
    if severity not in SEVERITIES:
        severity = DEFAULT_SEVERITY.get(entry["code"], "warning")
    details = entry.get("details")
    if not isinstance(details, dict):
        details = {}
    incident = Incident(
        code=entry["code"],
        severity=severity,
        step=count(entry.get("step")) or 0,
        message=str(entry.get("message") or ""),
        details=details,
    )
    try:
        time = datetime.fromisoformat(str(entry.get("time"))).timestamp()
    except (ValueError, OverflowError):
        time = None
    run = entry.get("run")
    return Record(run=None if run is None else str(run), time=time, incident=incident)
