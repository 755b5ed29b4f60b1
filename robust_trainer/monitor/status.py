"""The record of how a run stands, and a copy of its log. The report reads both, so this imports no torch."""

from __future__ import annotations

import json
import os
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from ..runtime.files import LOG_FILE, STATUS_FILE, decode, replacing, with_retry
from ..upstream.transformers import layout

STATUS_FORMAT = 1
HEARTBEAT_SECONDS = 15
_SILENCE_SECONDS = 120
_OPTIONAL_FIELDS = {"severity", "strict", "signal"}

State = Literal["finished", "running", "interrupted", "crashed", "killed", "unknown"]
DEATHS: tuple[State, ...] = ("interrupted", "crashed", "killed")


def _host() -> str:
    """Where a process id has its meaning. Containers may share a host name, and not their process ids."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.exists() else ''}".strip()


@dataclass
class Status:
    """One call of `train()`. docs/files.md describes each field."""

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
    signal: str = ""

    def write(self, folder: Path) -> None:
        """Replaces the status file in one move. A full disk must not end the run, so it never raises."""
        self.heartbeat = time.time()
        with suppress(OSError), replacing(folder / STATUS_FILE) as draft:
            draft.write_text(json.dumps({"format_version": STATUS_FORMAT, **asdict(self)}))

    @classmethod
    def read(cls, folder: Path) -> Status:
        """The status in an output folder. Raises `ValueError` for a file that this release cannot use."""
        stored = with_retry(lambda: layout.read_json(folder / STATUS_FILE))
        status = decode(stored, cls, STATUS_FORMAT)
        if missing := {each.name for each in fields(cls)} - _OPTIONAL_FIELDS - stored.keys():
            raise ValueError(f"its {min(missing)} is missing")
        return status

    def is_local(self) -> bool:
        """Whether its process can be seen from here."""
        return self.host == _host()

    def now(self) -> State:
        """How the run stands. One that is said to be running was killed if its process is gone or has gone silent."""
        if self.status != "running":
            return self.status
        if not self.is_local():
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
        """Appends the entries that are new."""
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
