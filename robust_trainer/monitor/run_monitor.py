"""Watches one `train()` from its first loop to its end, and records how it ended."""

import signal
import threading
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from ..checkpoints.rescue import Rescued
from ..guard.context import Context
from ..incidents import Incident, TrainingFault
from ..messages.steps import restarted_with_smaller_batch
from . import endings
from .signals import Signals
from .status import LogCopy, State, Status
from .summary import summarise
from .watchdog import Watchdog


class RunMonitor:
    """Owns the signals and the watchdog of each rank, and the first rank's status file.

    Attributes:
        signals: The handlers. The loop takes them once its callbacks have begun.
        rescued: What became of the finished steps, as far as the loop has said.
        crash: What the loop had to say of the exception that ended it.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._is_main = context.ranks.rank == 0
        self._lock = threading.RLock()
        self._log: LogCopy | None = None
        self._status = Status(
            run=context.journal.history.run,
            attempt=context.journal.history.attempt,
            world_size=context.ranks.world,
            severity=dict(context.config.severity),
            strict=context.config.strict,
        )
        self.rescued = endings.NOT_BEGUN
        self.crash: Incident | None = None
        under_launcher = context.ranks.world > 1 or dist.is_torchelastic_launched()
        self.signals = Signals(under_launcher, self._before_death, takes_save_requests=not context.why_no_rescue())
        if self._is_main:
            with suppress(OSError):
                context.output_dir.mkdir(parents=True, exist_ok=True)
        self.begin_log([])
        self._watchdog = Watchdog(context, heartbeat=self._write_status)

    @property
    def has_finished(self) -> bool:
        """Whether `train()` has ended as the script meant it to."""
        return self._status.status == "finished"

    def begin_loop(self) -> None:
        """Upstream enters its loop again when `auto_find_batch_size` has caught an exception."""
        if self.crash is not None:
            self._context.journal.record(restarted_with_smaller_batch(self.crash), local=True, recovered=True)
        self._context.progress.begin_loop()
        self.crash = None
        self.rescued = endings.NOT_BEGUN
        self.signals.release()
        self.signals.defers = False
        if self.signals.received:
            self.signals.end(self.signals.received)

    def begin_log(self, history: list[dict[str, Any]]) -> None:
        if self._log:
            self._log.close()
        with suppress(OSError):
            self._log = LogCopy(self._context.output_dir, history) if self._is_main else None
        self._write_status()

    def extend_log(self) -> None:
        if self._log:
            self._log.extend(self._context.trainer.state.log_history)

    def interrupted(self, number: int, rescued: Rescued, local: bool = True) -> None:
        """Records that a signal ends the run. It is `local` unless all ranks end together."""
        self._status.signal = self._status.signal or signal.Signals(number).name
        self._conclude("interrupted", endings.interrupted(self._context, number, rescued), local=local)

    def close(self, error: BaseException | None) -> None:
        """`error` is what `train()` is about to raise. A signal that is still waiting ends the process here."""
        signals = self.signals
        try:
            self._watchdog.stop()
            if error is not None and not endings.is_deliberate(error):
                self._on_error(error)
            state = self._context.trainer.state
            if signals.received:
                self.interrupted(signals.received, self.rescued)
            elif signals.heard and state.global_step < state.max_steps:
                self.interrupted(signals.heard, endings.LEFT_TO_SCRIPT)
            self._conclude("finished", None)
        finally:
            if self._log:
                self._log.close()
            try:
                if signals.received:
                    signals.end(signals.received)
            finally:
                signals.close()

    def _on_error(self, error: BaseException) -> None:
        context, signals = self._context, self.signals
        if isinstance(error, TrainingFault):
            self._conclude("crashed", None, cause=str(error))
        elif signals.received:  # the error may be the signal's doing, as when it has killed a worker or another rank
            return
        elif isinstance(error, KeyboardInterrupt):
            self.interrupted(signal.SIGINT, self.rescued if signals.has_ended_run else endings.LEFT_TO_SCRIPT)
        elif signals.heard and isinstance(error, SystemExit):
            self.interrupted(signals.heard, endings.LEFT_TO_SCRIPT)
        else:
            self._conclude("crashed", self.crash or endings.crashed(context, error, endings.NOT_RUNNING))

    def _before_death(self, number: int) -> None:
        """Nothing of `train()` runs after this."""
        self.interrupted(number, self.rescued)
        summarise(self._context, has_finished=self.has_finished)
        self._context.memory.news.before_death(128 + number)

    def _conclude(self, state: State, incident: Incident | None, cause: str = "", local: bool = True) -> None:
        """The first ending stands."""
        with self._lock:
            if self._status.status != "running":
                return
            self._status.status = state
            self._status.cause = self._context.journal.shareable(incident).message if incident else cause
            self._write_status()
            if incident is not None:
                self._context.journal.record(incident, local=local)

    def _write_status(self) -> None:
        state = self._context.trainer.state
        if self._is_main:
            with self._lock:
                self._status.run = self._context.journal.history.run
                self._status.step = state.global_step
                self._status.max_steps = max(state.max_steps, 0)
                self._status.write(self._context.output_dir)
