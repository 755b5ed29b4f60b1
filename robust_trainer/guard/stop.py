"""Ends a loop for a signal or an exception: the ranks agree, the last finished step is saved, and the run says so.

A launcher grants 5 to 30 seconds, and a step can be longer. So a signal is acted on at the next *boundary*: before a
micro-batch, before a batch of an evaluation, or after a step.
"""

import time
import traceback
from contextlib import suppress
from typing import Literal, NoReturn

from ..checkpoints.rescue import Rescue, Rescued
from ..incidents import TrainingFault
from ..monitor import endings
from ..monitor.run_monitor import RunMonitor
from ..step.oom_split import is_out_of_memory
from .context import Context

_LEAST_PATIENCE = 1.0  # seconds
_PATIENT_BOUNDARIES = 2


class Stop:
    """Decides when and how one loop ends early.

    A healthy step pays nothing for this. A rank that has a signal looks for the others through torch's key-value store,
    which unlike a collective call cannot hang. If they have no signal, they hear of it in the step's own all-reduce.
    """

    def __init__(self, context: Context, monitor: RunMonitor, rescue: Rescue) -> None:
        self._context = context
        self._monitor = monitor
        self._signals = monitor.signals
        self._rescue = rescue
        self._all_know = False  # of a signal
        self._hindered_at: int | None = None  # the step at which a rescue had to be put off
        self._boundaries = 0  # since the last update
        self._last_boundary_at = time.monotonic()
        self._meetings = 0
        monitor.rescued = Rescued(not_saved=context.why_no_rescue() or "no step had been finished")
        self._signals.take()

    def note_update(self) -> None:
        """From now on there is work to save, so a signal must wait."""
        self._boundaries = 0
        if not self._signals.defers and not self._context.why_no_rescue():
            self._monitor.rescued = Rescued(not_saved="a second Ctrl-C ended it at once")
            self._signals.defers = True

    def all_ranks_know(self) -> None:
        """A collective call has shown that some rank has a signal."""
        self._all_know = True

    def boundary(self, place: Literal["batch", "evaluation", "step end"]) -> None:
        """Saves the last finished step and ends the run, if a signal has come and a rescue is possible here.

        A rescue that is hindered is tried again where all ranks are sure to come, until one more step has ended.
        """
        if not self._all_have_signal() or (self._hindered_at is not None and place == "batch"):
            return
        step = self._context.steps_done
        if self._hindered_at is None:
            self._hindered_at = step
        is_last_try = place == "step end" and step > self._hindered_at
        if is_last_try or not self._context.ranks.any(self._rescue.is_hindered()):
            self.rescue_and_end()

    def before_save(self) -> None:
        """Lets a scheduled save go ahead, unless it would replace a checkpoint that stock, dead by now, had kept."""
        if self._all_have_signal() and self._context.ranks.any(self._rescue.is_name_taken()):
            self.rescue_and_end()

    def rescue_and_end(self) -> NoReturn:
        """Saves the last finished step, and ends the run as the signal would have. Every rank must call this."""
        ranks = self._context.ranks
        self._context.progress.phase = "training loop"
        number = next(filter(None, ranks.gather(self._signals.received)))
        rescued = self._rescue.save()
        self._monitor.interrupted(number, rescued, local=False)
        self._rescue.upload(rescued)
        if not rescued.has_raised:
            with suppress(Exception):
                ranks.any(False)  # the first rank to end makes the launcher end the others, so all must be done by then
        self._signals.end(number)

    def after_loop(self) -> None:
        """The loop has returned. A signal that is still waiting ends the process when `train()` does."""
        self._monitor.rescued = self._rescue.outcome_after_loop()

    def after_fault(self, fault: TrainingFault) -> None:
        """A malformed row, unlike the guard's other errors, says nothing against the weights, so they are saved."""
        with suppress(Exception):
            if fault.incident.is_a("malformed_row") and self._rescue.has_work():
                rescued = self._save_after_exception()
                fault.add_note(endings.outcome_of(self._context, rescued)[0])
                self._rescue.upload(rescued)

    def after_exception(self, error: BaseException) -> None:
        """Nothing that happens here may take the place of `error`."""
        with suppress(Exception):
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # they hold the activations
            rescued = self._monitor.rescued = self._save_after_exception()
            if not self._signals.received:
                self._monitor.crash = endings.crashed(self._context, error, rescued)
            self._rescue.upload(rescued)

    def _save_after_exception(self) -> Rescued:
        """The other ranks may or may not have the exception too."""
        context, progress = self._context, self._context.progress
        all_come = True
        if self._rescue.has_work() and not context.why_no_rescue():
            all_come = context.ranks.meet(self._meeting_name("exception"), [context.steps_done])
        failed_in = progress.phase
        progress.phase = "training loop"
        try:
            return self._rescue.save(failed_in, all_ranks=all_come)
        finally:
            progress.phase = failed_in

    def _all_have_signal(self) -> bool:
        """Counts a boundary, and says whether all ranks know of a signal here."""
        now = time.monotonic()
        stretch = now - self._last_boundary_at
        self._last_boundary_at = now
        self._boundaries += 1
        if self._signals.received and not self._all_know:
            self._all_know = self._others_come(stretch)
        return self._all_know

    def _others_come(self, stretch: float) -> bool:
        """Whether all ranks stop at this boundary. `stretch` is how long this rank has taken since the last one.

        A rank that does not come within as long again has no signal, or is waiting for this one in a collective call.
        """
        self._meetings += 1
        patience = 0.0
        if self._meetings <= _PATIENT_BOUNDARIES:
            patience = max(stretch, _LEAST_PATIENCE)
        place = [self._context.steps_done, self._boundaries]
        return self._context.ranks.meet(self._meeting_name("signal"), place, patience)

    def _meeting_name(self, cause: str) -> str:
        return f"robust_trainer/{self._context.journal.history.attempt}/{self._context.progress.loops}/{cause}"
