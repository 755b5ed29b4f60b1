"""Tells the experiment trackers what the guard has found and done, without any text from the dataset.

A tracker's server may be slow or down, so a thread of its own does the sending, and no error reaches the run.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..incidents import Incident
from ..upstream.transformers import tracker_runs
from ..upstream.transformers.tracker_runs import Story, TrackerRun
from .privacy import without_data

_LONGEST_WAIT = 10.0  # seconds


class News:
    """Holds its stories back until the trackers have begun their runs."""

    def __init__(self) -> None:
        self._unsent: list[Story] = []
        self._runs: dict[str, TrackerRun] = {}
        self._has_begun = False
        self._sender: threading.Thread | None = None
        self._titles: set[str] = set()

    def tell_incident(self, trainer: Any, incident: Incident) -> None:
        """Passes on a warning, an error, a mend, and what is said of an earlier attempt."""
        if incident.severity != "info" or incident.is_mended or incident.is_a("resumed", "earlier_attempt"):
            text = str(without_data(incident))
            self.tell(trainer, incident.code, text, step=incident.step, level=incident.severity)

    def tell(self, trainer: Any, title: str, text: str, *, step: int, level: str = "info") -> None:
        """Only the first story of each title is an alert too."""
        self._unsent.append(Story(title=title, text=text, step=step, level=level, is_alert=title not in self._titles))
        self._titles.add(title)
        if self._has_begun:
            self.begin(trainer)

    def begin(self, trainer: Any) -> None:
        """The callbacks have started their trackers, or never will."""
        self._has_begun = True
        with suppress(Exception):  # some clients know their run in one thread only, so those that were found are kept
            self._runs |= tracker_runs.open_runs(trainer, may_reopen=bool(self._runs and self._unsent))
        stories = self._unsent
        self._unsent = []
        self._in_order([partial(run.tell, story) for story in stories for run in self._runs.values()])

    def flush(self) -> None:
        """Waits until all has been handed to the trackers' clients, but not for long."""
        if self._sender is not None:
            self._sender.join(_LONGEST_WAIT)

    def before_death(self, exit_code: int) -> None:
        """A signal is about to end the process, and none of the clients' own exit handlers will run."""
        self._in_order([partial(run.close, exit_code) for run in self._runs.values()])
        self.flush()

    def _in_order(self, calls: list[Callable[[], None]]) -> None:
        def send(earlier: threading.Thread | None) -> None:
            if earlier is not None:
                earlier.join()
            for call in calls:
                with suppress(Exception):
                    call()

        if calls:
            self._sender = threading.Thread(target=send, args=(self._sender,), name="robust_trainer news", daemon=True)
            self._sender.start()
