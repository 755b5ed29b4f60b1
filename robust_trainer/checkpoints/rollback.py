"""Restores the last good checkpoint in place. The step count and the data move on, so the logs never go backwards.

After a divergence it takes a checkpoint from before the onset, and saves the restored state, so that no later resume
takes one that was given up. If no update succeeds after a rollback, the next one goes a checkpoint further back. A
checkpoint from before a callback reshaped the model or rebuilt the optimizer is not restored.
"""

from pathlib import Path

from ..guard.context import Context
from ..incidents import Incident, finding
from ..messages.check_skipped import check_skipped
from ..step import weight_scans
from ..step.decision import Skips
from ..step.step import Fault, Stepper
from ..upstream import engines
from ..upstream.torch import optimizer
from ..upstream.transformers import saving
from ..upstream.trl import rl
from . import resume
from .history import CheckpointHistory

_BEFORE_ANY_SAVE = -1


def why_impossible(context: Context) -> str | None:
    """Why no checkpoint could ever serve the rollbacks that were asked for."""
    args, rollbacks = context.trainer.args, context.config.max_rollbacks
    if rollbacks and args.save_strategy == "no":
        problem = 'save_strategy="no" writes none. Set save_strategy="steps"'
    elif rollbacks and args.save_only_model:
        problem = "save_only_model=True leaves the optimizer out of them. Set save_only_model=False"
    else:
        return None
    return f"max_rollbacks={rollbacks} needs checkpoints to go back to, but {problem}, or max_rollbacks=0."


class Rollback:
    """Answers a fault by going back, at most `max_rollbacks` times. `done` counts those so far."""

    def __init__(self, context: Context, stepper: Stepper, history: CheckpointHistory, origin: resume.Origin) -> None:
        self.done = origin.state.rollbacks
        self._context = context
        self._stepper = stepper
        self._history = history
        self._resumed = origin.checkpoint
        self._is_enabled = context.config.max_rollbacks > 0 and context.allows(engines.ROLLBACK)
        self._last_target: int | None = None
        self._updates_at_last = 0  # how many had been applied when the run last went back
        self._shapes: dict[int, int] = {}
        self.note_shapes(_BEFORE_ANY_SAVE)

    def note_shapes(self, step: int) -> None:
        """Remembers what a checkpoint fits. A callback may reshape the model or rebuild the optimizer later."""
        if self._is_enabled:
            self._shapes[step] = optimizer.shapes(self._context.trainer)

    def answer(self, fault: Fault) -> bool:
        """Records a fault, and returns whether a rollback has answered it. Every rank must call this."""
        context, cause = self._context, fault.incident
        if fault.since is not None:
            self._history.condemn(fault.since, f"the run was failing, as {cause.code} at step {cause.step} shows")
        target = self._target()
        is_restored = target is not None and self._restore(target[1], cause)
        context.journal.record(cause, recovered=is_restored)
        if target is None or not is_restored:
            return False

        step, checkpoint = target
        self.done += 1
        self._last_target = step
        self._updates_at_last = self._stepper.applied
        self._history.condemn(step + 1, f"the rollback at step {context.steps_done} gave it up")
        context.journal.record(self._rolled_back(cause, step, checkpoint))

        state = resume.read_state(context, checkpoint)
        self._stepper.restore(Skips(total=self._stepper.skips.total), state.detector)
        context.checks.load(state.check_states(context.ranks.rank))
        if checkpoint != self._history.newest():  # or a stock trainer would resume from one that was given up
            context.trainer.control.should_save = True
        return True

    def _target(self) -> tuple[int, Path] | None:
        """The step and the folder of the newest checkpoint that is good."""
        context = self._context
        if not self._is_enabled or self.done >= context.config.max_rollbacks:
            return None
        if self._last_target is not None and self._updates_at_last == self._stepper.applied:
            self._history.condemn(self._last_target, "not one update succeeded after a rollback to it")
        shapes = optimizer.shapes(context.trainer)
        for step, path in self._history.candidates().items():
            if context.ranks.from_first(self._shapes.get(step, self._shapes[_BEFORE_ANY_SAVE]) != shapes):
                reason = f"the model or the optimizer has been rebuilt since {path.name}"
                context.journal.record(check_skipped(engines.ROLLBACK, reason))
                return None
            found = resume.examine(context, path)
            # An edit of the checkpoint that the run started from has been accepted already.
            objection = found.defect if path == self._resumed else found.objection
            if not objection:
                return step, path
            self._history.condemn(step, objection, until=step)
        return None

    def _restore(self, checkpoint: Path, cause: Incident) -> bool:
        """Loads it, and returns whether the weights are then finite. A frozen base is not in a checkpoint."""
        context = self._context
        optimizer.forget_gradients(context.trainer)
        with context.progress.doing("loading of a checkpoint"):
            is_attached = saving.load_in_place(context.trainer, checkpoint, context.engine.sharded)
            rl.drop_rollouts(context.trainer)
            if context.ranks.any(not is_attached):
                reason = "after loading, the optimizer no longer holds the model's parameters"
                context.journal.record(check_skipped(engines.ROLLBACK, reason), cause)
                raise RuntimeError(f"robust_trainer: cannot go on from {checkpoint}: {reason}. Resume from it instead.")
        return weight_scans.scan_together(context) is None

    def _rolled_back(self, cause: Incident, step: int, checkpoint: Path) -> Incident:
        first, last = step + 1, self._context.steps_done
        given_up = f"Steps {first} to {last} were given up" if first <= last else "No step was given up"
        message = (
            f"after {cause.code}, weights, optimizer and schedule were restored from {checkpoint}.\n{given_up}, and "
            f"training goes on with fresh data. This was rollback {self.done} of {self._context.config.max_rollbacks}."
        )
        return finding(
            "rolled_back",
            message,
            step=last,
            checkpoint=str(checkpoint),
            cause=cause.code,
            first_step=first,
            last_step=last,
        )
