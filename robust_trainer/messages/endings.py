"""The incidents that say how a run died: `interrupted` and `run_crashed`."""

import signal
from typing import Any

from ..incidents import Incident, finding


def interrupted(number: int, *, step: int, max_steps: int, outcome: str, details: dict[str, Any]) -> Incident:
    """A signal has ended the run. `outcome` says what became of its finished steps."""
    name = signal.Signals(number).name
    message = f"{name} ended the run after step {step:,} of {max_steps:,}.\n{outcome}"
    return finding("interrupted", message, step=step, signal=name, **details)


def crashed(exception: str, *, step: int, lines: list[str], details: dict[str, Any]) -> Incident:
    """An exception has ended the run. Its text stands verbatim in the message, where `privacy` looks for it."""
    return finding("run_crashed", "\n".join([exception, *lines]), step=step, exception=exception, **details)


def killed(step: int) -> Incident:
    """The status file says that the run is going on, but its process is gone."""
    message = (
        f"the process ended without a word, after step {step:,} or soon after.\nThat is what SIGKILL does: look for "
        "the system's out-of-memory killer, a scheduler's time limit, or a machine that went down."
    )
    if not step:
        message += " Before the first step, any signal does it."
    return finding("run_crashed", message, step=step)


def from_status(cause: str, *, step: int, by_signal: bool) -> Incident:
    """The status file tells of a death for which there is no incident."""
    if by_signal:
        return finding("interrupted", cause, step=step)
    return finding("run_crashed", cause, step=step)
