"""How the last attempt in an output folder has ended, or that it is still alive."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..incidents import INCIDENTS_FILE
from ..monitor.status import HEARTBEAT_SECONDS, Status

_LONGEST_SILENCE = 2.5 * HEARTBEAT_SECONDS
_POLL_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class LastAttempt:
    """What the folder's status file shows.

    Attributes:
        fate: What became of it, as a phrase that can follow "the last attempt".
        was_ended_from_outside: By SIGTERM, SIGHUP, a kill, or the loss of a machine.
    """

    fate: str
    was_ended_from_outside: bool = False
    is_alive: bool = False


def read(folder: Path, may_wait: bool) -> LastAttempt:
    """An attempt on another machine is alive only if its heartbeat goes on, and to see that takes a wait."""
    try:
        status = Status.read(folder)
    except (OSError, ValueError):
        return LastAttempt(fate="has left no word of how it ended")
    if status.now() == "running":
        if not status.is_local() and not may_wait:
            return LastAttempt(fate="may still be running on another machine")
        if status.is_local() or _beats_again(folder, status):
            machine = status.host.partition(" ")[0]
            return LastAttempt(fate=f"is still running, as process {status.pid} on {machine}", is_alive=True)
    if status.status == "finished":
        return LastAttempt(fate="had finished")
    if status.signal == "SIGINT":
        return LastAttempt(fate="was ended by Ctrl-C")
    crashes = _crashes(folder, status.attempt)
    has_lost_a_rank = bool(crashes) and all(each.get("lost_rank") for each in crashes)
    if (crashes or status.status == "crashed") and not has_lost_a_rank:
        return LastAttempt(fate="ended with an exception")  # if on one rank alone, the launcher has ended the others
    if status.signal:
        return LastAttempt(fate=f"was ended by {status.signal}", was_ended_from_outside=True)
    if status.status == "interrupted":
        return LastAttempt(fate="was interrupted")
    return LastAttempt(fate="was killed or lost its machine", was_ended_from_outside=True)


def _beats_again(folder: Path, status: Status) -> bool:
    """Waits for the next heartbeat. The other machine's clock may be ahead, so the wait has its own limit."""
    silence = max(time.time() - status.heartbeat, 0)
    deadline = time.monotonic() + _LONGEST_SILENCE - silence
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        with suppress(OSError, ValueError):
            if Status.read(folder).heartbeat != status.heartbeat:
                return True
    return False


def _crashes(folder: Path, attempt: str) -> list[dict[str, Any]]:
    """The details of the exceptions that the ranks of this attempt have recorded."""
    found = []
    with suppress(OSError), (folder / INCIDENTS_FILE).open("rb") as lines:
        for line in lines:
            with suppress(ValueError, LookupError, TypeError):  # a kill may have cut it off
                record = json.loads(line)
                if record["code"] == "run_crashed" and record["details"]["attempt"] == attempt:
                    found.append(record["details"])
    return found
