"""Says when a save outside the schedule is due: after a stretch of work, on SIGUSR1, or ahead of Slurm's deadline."""

import math
import os
import time
from collections.abc import Callable

from ..guard.context import Context
from ..upstream.kinds import is_rl
from ..upstream.trl import rl

_USUAL_SECONDS = 600
_SAVES_OF_WORK = 50  # by default, so saving takes at most 2% of the time
_RETRY_SHARE = 0.1  # of the interval, after a save that was not possible
_DEADLINE_MARGIN = 60  # seconds, besides the time of two steps and two saves


class SaveClock:
    """Each rank has its own. They tell each other in the step's all-reduce, and all save if one is due."""

    def __init__(self, context: Context, times_asked: Callable[[], int]) -> None:
        self._context = context
        self._times_asked = times_asked
        self._times_answered = 0
        self._is_on = not context.why_no_rescue()
        self._save_seconds = 0.0
        self._read_at = time.monotonic()
        self._due_at = self._read_at + self._interval()
        self._deadline = _slurm_deadline()
        self._is_deadline_near = False

    def is_due(self) -> bool:
        """Whether the step under way should be saved when it ends. Call it once in each step."""
        if not self._is_on:
            return False
        now = time.monotonic()
        step_seconds = now - self._read_at
        self._read_at = now
        margin = _DEADLINE_MARGIN + 2 * (step_seconds + self._save_seconds)
        self._is_deadline_near = self._deadline - time.time() < margin
        if self._is_deadline_near or self._times_asked() > self._times_answered:
            return True
        trainer = self._context.trainer
        return now >= self._due_at and not (is_rl(trainer) and rl.is_within_rollout(trainer, steps_ahead=1))

    def note_save(self, seconds: float) -> None:
        """A checkpoint of any kind has been saved, and has taken this long."""
        self._save_seconds = seconds
        self._restart(self._interval())

    def put_off(self) -> None:
        """The save that was due has not been possible."""
        self._restart(_RETRY_SHARE * self._interval())

    def _restart(self, seconds: float) -> None:
        self._read_at = time.monotonic()
        self._due_at = self._read_at + seconds
        self._times_answered = self._times_asked()
        if self._is_deadline_near:
            self._deadline = math.inf

    def _interval(self) -> float:
        return self._context.config.save_seconds or max(_USUAL_SECONDS, _SAVES_OF_WORK * self._save_seconds)


def _slurm_deadline() -> float:
    """When Slurm will end the job, in seconds since 1970. One that has passed was extended, and says nothing."""
    text = os.environ.get("SLURM_JOB_END_TIME", "")
    if text.isdecimal() and int(text) > time.time():
        return int(text)
    return math.inf
