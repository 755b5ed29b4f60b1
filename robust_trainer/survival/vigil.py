"""Keeps watch over one `train()`, from its first loop to its end, and records how it ended."""

import math
import signal
import threading
import time
from contextlib import suppress
from typing import NoReturn

from ..context import Context
from ..incidents import Incident, TrainingFault
from ..upstream import phases
from . import deaths
from .deaths import Rescued
from .signals import Signals
from .stalls import Stalls
from .status import HEARTBEAT, LogCopy, State, Status


class Vigil:
    """The first rank keeps the status. Each rank has one thread, for the heartbeat, stalls and signals.

    Attributes:
        rescued: What became of the finished steps, once the loop has tried to save them.
        crash: What the loop had to say of the exception that ended it.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._is_main = context, context.ranks.rank == 0
        self.rescued = deaths.NOT_BEGUN
        self.crash: Incident | None = None
        history = context.journal.history
        self._status = Status(
            run=history.run,
            attempt=history.attempt,
            world_size=context.ranks.world,
            severity=dict(context.config.severity),
            strict=context.config.strict,
        )
        self._log: LogCopy | None = None
        self._stalls, self._lock, self._closing = Stalls(context), threading.RLock(), False
        if self._is_main:
            with suppress(OSError):
                context.output_dir.mkdir(parents=True, exist_ok=True)
        self.begin_log([])
        self.signals = Signals(context.ranks.world > 1, self._on_signal)
        self._thread = threading.Thread(target=self._watch, name="robust_trainer", daemon=True)
        self._thread.start()

    def begin_loop(self) -> None:
        progress = self._context.progress
        if self.crash is not None:
            self._context.journal.record_alone(deaths.survived(self.crash))
        progress.loops, progress.batch, progress.unsplit = progress.loops + 1, None, ""
        progress.slow_until, progress.is_over = math.inf, False
        self.crash, self.rescued, self.signals.defers = None, deaths.NOT_BEGUN, False

    def defer_signals(self, refusal: str | None) -> None:
        """From now on a signal waits for a rescue, unless there is a reason against one."""
        self.rescued, self.signals.defers = Rescued(None, refusal or "a second signal ended it at once"), not refusal

    def begin_log(self, history: list[dict[str, float]]) -> None:
        if self._log:
            self._log.close()
        with suppress(OSError):
            self._log = LogCopy(self._context.output_dir, history) if self._is_main else None
        self._beat()

    def extend_log(self) -> None:
        if self._log:
            self._log.extend(self._context.trainer.state.log_history)

    def die(self, number: int, rescued: Rescued) -> NoReturn:
        self.rescued = rescued
        self.signals.end(number)

    def close(self, error: BaseException | None) -> None:
        """`error` is what `train()` is about to raise. A signal that is still waiting ends the process here."""
        signals, state = self.signals, self._context.trainer.state
        try:
            self._closing = True
            signals.wake()
            self._thread.join()
            signals.wait(0)
            if error is not None and not deaths.is_deliberate(error):
                self._on_error(error)
            elif signals.heard and not signals.received and state.global_step < state.max_steps:
                self._conclude("interrupted", deaths.interrupted(self._context, signals.heard, None))
            if signals.received:
                signals.end(signals.received)
            self._conclude("finished", None)
        finally:
            signals.close()
            if self._log:
                self._log.close()

    def _on_error(self, error: BaseException) -> None:
        context, signals = self._context, self.signals
        if isinstance(error, TrainingFault):
            self._conclude("crashed", None, str(error))
        elif isinstance(error, KeyboardInterrupt) or (signals.heard and isinstance(error, SystemExit)):
            self._conclude("interrupted", deaths.interrupted(context, signals.heard or signal.SIGINT, None))
        elif not signals.received:  # or it is the signal's doing, as when it killed a worker or another rank
            phase = phases.phase_of(phases.frames_of(error))
            self._conclude("crashed", self.crash or deaths.crashed(context, error, phase, None))

    def _on_signal(self, number: int) -> None:
        self._conclude("interrupted", deaths.interrupted(self._context, number, self.rescued))
        if number != signal.SIGINT and not self._closing:  # nothing of `train()` runs after this
            self._context.journal.summarise()

    def _conclude(self, state: State, incident: Incident | None, cause: str = "") -> None:
        """The first ending stands."""
        with self._lock:
            if self._status.status == "running":
                self._status.status, self._status.cause = state, incident.message if incident else cause
                self._beat()
                if incident is not None:
                    self._context.journal.record_alone(incident, writes=self._is_main or not self.rescued.is_shared)

    def _beat(self) -> None:
        status, state = self._status, self._context.trainer.state
        if self._is_main:
            with self._lock:
                status.run = self._context.journal.history.run
                status.step, status.max_steps = state.global_step, max(state.max_steps, 0)
                status.write(self._context.output_dir)

    def _watch(self) -> None:
        looked = beaten = time.monotonic()
        while not self._closing:
            self.signals.wait(self._stalls.interval)
            now = time.monotonic()
            with suppress(Exception):  # the training thread moves on under our eyes
                if not self._closing and (stalled := self._stalls.look(now - looked)):
                    self._context.journal.record_alone(stalled)
            if (looked := now) - beaten > HEARTBEAT:
                beaten = now
                self._beat()
