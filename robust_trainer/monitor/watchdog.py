"""A thread that notices when the training thread makes no progress. It never ends the run.

Its limits follow `ddp_timeout`, so that a stall is named before a collective fails. Time during which the process is
suspended does not count. Each rank writes its own incident, and the report names the rank that has begun the fewest
collectives.
"""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from ..guard.context import Context, Phase
from ..incidents import Incident, finding
from ..upstream.torch import distributed
from .status import HEARTBEAT_SECONDS

_DEFAULT_TIMEOUT = 1800  # seconds, upstream's `ddp_timeout`
# The least limits, as shares of that time-out. They end before it does, so that the stall is named before the crash.
_ORDINARY_SHARE = 1 / 3
_SLOW_SHARE = 5 / 6
_TIMES_THE_LONGEST = 10
_SLOW_FACTOR = 5  # times `stall_seconds`
_SLOW_PHASES: tuple[Phase, ...] = ("evaluation", "save", "loading of a checkpoint")
_FRAMES_SHOWN = 3
_FRAMES_KEPT = 60


class Watchdog:
    """Watches the thread that made it, until `stop`. It also calls `heartbeat` at regular times."""

    def __init__(self, context: Context, heartbeat: Callable[[], None]) -> None:
        self._context = context
        self._watched = threading.get_ident()
        self._position: tuple[int, int] | None = None
        self._idle = 0.0  # seconds since the position changed
        self._longest = 0.0  # of the ordinary waits so far
        self._interval = min(1.0, self.limit(is_slow=False) / 10)
        self._is_reported = False
        self._was_slow = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(heartbeat,), name="robust_trainer", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _watch(self, heartbeat: Callable[[], None]) -> None:
        looked_at = beaten_at = time.monotonic()
        while not self._stopping.wait(self._interval):
            now = time.monotonic()
            with suppress(Exception):  # the training thread moves on under our eyes
                if stalled := self._look(now - looked_at):
                    self._context.journal.record(stalled, local=True)
            looked_at = now
            if now - beaten_at > HEARTBEAT_SECONDS:
                beaten_at = now
                heartbeat()

    def _look(self, elapsed: float) -> Incident | None:
        """Reports each stall once."""
        context, progress = self._context, self._context.progress
        position = context.steps_done, progress.batches
        if position != self._position:
            if not self._is_reported and not self._was_slow:
                self._longest = max(self._longest, self._idle)
            self._position = position
            self._idle = 0.0
            self._is_reported = self._was_slow = False
            return None
        self._idle += min(elapsed, 2 * self._interval)  # a process that was suspended has not stalled
        if self._is_reported or progress.is_over:
            return None

        phase = progress.phase
        is_slow = phase in _SLOW_PHASES or context.steps_done <= progress.slow_until
        if is_slow:
            self._was_slow = True
        elif self._was_slow and phase != "training loop":  # the step after it starts with a clear clock
            self._idle = 0.0
            self._was_slow = False
        self._is_reported = self._idle >= self.limit(is_slow)
        return self._stalled(phase) if self._is_reported else None

    def limit(self, is_slow: bool) -> float:
        """The seconds without progress that make a stall. A script that raises `ddp_timeout` expects long waits."""
        if given := self._context.config.stall_seconds:
            return given * _SLOW_FACTOR if is_slow else given
        timeout = self._context.trainer.args.ddp_timeout
        if self._context.ranks.world == 1:
            timeout = max(timeout, _DEFAULT_TIMEOUT)
        least = timeout * (_SLOW_SHARE if is_slow else _ORDINARY_SHARE)
        if not is_slow:  # a short time-out makes no ordinary step suspect before it is nearly over
            least = max(least, min(_DEFAULT_TIMEOUT * _ORDINARY_SHARE, timeout * _SLOW_SHARE))
        return float(max(least, _TIMES_THE_LONGEST * self._longest))

    def _stalled(self, phase: Phase) -> Incident:
        context, ranks = self._context, self._context.ranks
        frames = traceback.extract_stack(sys._current_frames()[self._watched], limit=_FRAMES_KEPT)
        stack = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames]
        who = f"rank {ranks.rank}" if ranks.world > 1 else "the run"
        lines = [
            f"{who} has made no progress for {self._idle:,.0f} s. It is in the {phase}, at:",
            *(f"  {line}" for line in stack[-_FRAMES_SHOWN:]),
            "It is left running. Give what it waits for a time-out, or raise stall_seconds if this is normal.",
        ]
        return finding(
            "stalled",
            "\n".join(lines),
            step=context.steps_done + (phase not in _SLOW_PHASES),
            rank=ranks.rank,
            phase=phase,
            seconds=round(self._idle, 1),
            stack=stack,
            collectives=distributed.collectives_begun() if ranks.world > 1 else None,
        )
