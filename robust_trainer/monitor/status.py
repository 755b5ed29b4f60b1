"""The record of how a run stands, and a copy of its log. The report reads both, so this imports no torch."""

from __future__ import annotations

import json
import os
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from ..files import replacing, with_retry
from ..upstream import layout

# Upstream never uploads a name that begins with an underscore, not even from a stock trainer.
STATUS_FILE, LOG_FILE = "_robust_trainer_status.json", "_robust_trainer_log.jsonl"
STATUS_FORMAT = 1
HEARTBEAT_SECONDS = 15
_SILENCE_SECONDS = 120

State = Literal["finished", "running", "interrupted", "crashed", "killed", "unknown"]
DEATHS: tuple[State, ...] = ("interrupted", "crashed", "killed")


def _host() -> str:
    """Where a process id has its meaning. Containers may share a host name, and not their process ids."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.exists() else ''}".strip()


@dataclass
class Status:
    """One call of `train()`. docs/survival.md describes each field."""

    run: str = ""
    attempt: str = ""
    status: State = "running"
    cause: str = ""
    step: int = 0
    max_steps: int = 0
    world_size: int = 1
    host: str = field(default_factory=_host)
    pid: int = field(default_factory=os.getpid)
    began: float = field(default_factory=time.time)
    heartbeat: float = 0.0
    severity: dict[str, str] = field(default_factory=dict)
    strict: bool = False

    def write(self, folder: Path) -> None:
        """A reader sees the old file or the new one. A full disk must not end the run."""
        self.heartbeat = time.time()
        with suppress(OSError), replacing(folder / STATUS_FILE) as draft:
            draft.write_text(json.dumps({"format_version": STATUS_FORMAT, **asdict(self)}))

    @classmethod
    def read(cls, folder: Path) -> Status:
        """Raises `ValueError` for a file that this release cannot use."""
        stored = with_retry(lambda: layout.read_json(folder / STATUS_FILE))
        if not isinstance(stored, dict) or stored.get("format_version") != STATUS_FORMAT:
            raise ValueError(f"it is not in format {STATUS_FORMAT}; if a newer release wrote it, upgrade")
        stored = {"severity": {}, "strict": False} | stored  # 0.2.0 did not write them
        status = cls(**{each.name: stored.get(each.name) for each in fields(cls)})  # type: ignore[arg-type]
        for name, default in asdict(cls()).items():
            value, kind = getattr(status, name), int | float if type(default) is float else type(default)
            if not isinstance(value, kind) or (isinstance(value, int | float) and not 0 <= value < 2**31 * 4):
                raise ValueError(f"its {name} is missing, or has the wrong type or range")
        if status.status not in get_args(State):
            raise ValueError("its status is not a known one")
        return status

    def now(self) -> State:
        """A run that is said to be running was killed if its process is gone, or elsewhere if it has gone silent."""
        if self.status != "running":
            return self.status
        if self.host != _host():
            return "running" if time.time() - self.heartbeat < _SILENCE_SECONDS else "killed"
        import psutil  # `robust-trainer run` imports no library before the script does

        with suppress(psutil.Error, OverflowError):
            process = psutil.Process(self.pid)
            # A process that was made after the last heartbeat has only inherited the id.
            if process.status() != psutil.STATUS_ZOMBIE and process.create_time() < self.heartbeat + HEARTBEAT_SECONDS:
                return "running"
        return "killed"


class LogCopy:
    """The numbers of `log_history`, a line for each entry, for a run that dies before it saves them."""

    def __init__(self, folder: Path, history: list[dict[str, Any]]) -> None:
        with replacing(folder / LOG_FILE) as draft:
            draft.write_text(_log_lines(history), encoding="utf-8")
        self._file = (folder / LOG_FILE).open("a", encoding="utf-8")
        self._written = len(history)

    def extend(self, history: list[dict[str, Any]]) -> None:
        with suppress(OSError):
            self._file.write(_log_lines(history[self._written :]))
            self._file.flush()
        self._written = len(history)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


def _log_lines(entries: list[dict[str, Any]]) -> str:
    lines = []
    for entry in entries:
        numbers = {str(key): each for key, each in entry.items() if isinstance(each, int | float | None)}
        lines.append(json.dumps(numbers) + "\n")
    return "".join(lines)
