"""Restores the last good checkpoint in place. The step count and the data move on, so the logs never go backwards."""

from pathlib import Path

from ..context import Context
from ..incidents import Incident, check_skipped, finding
from ..upstream import engines, optimizer, rl, saving
from . import resume, weights
from .ledger import Ledger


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

    def __init__(self, context: Context, ledger: Ledger, origin: resume.Origin) -> None:
        self.done = origin.record.rollbacks
        self._enabled = context.config.max_rollbacks > 0 and context.allows(engines.ROLLBACK)
        self._context, self._ledger, self._resumed = context, ledger, origin.checkpoint
        self._last: tuple[int, int] | None = None  # the step gone back to, and the updates applied by then
        self._shapes: dict[int, int] = {}
        self.note_shapes(-1)

    def note_shapes(self, step: int) -> None:
        """A checkpoint no longer fits once a callback has reshaped the model or rebuilt the optimizer."""
        if self._enabled:
            self._shapes[step] = optimizer.shapes(self._context.trainer)

    def attempt(self, cause: Incident, applied: int) -> Path | None:
        """Records `cause`, and returns the checkpoint that was restored in answer, if one was.

        Every rank must call this. `applied` counts the run's updates.
        """
        context = self._context
        may_go_back = self._enabled and self.done < context.config.max_rollbacks
        step, target = self._target(applied) if may_go_back else (0, None)
        if target is not None:
            optimizer.forget_gradients(context.trainer)
            attached = saving.load_in_place(context.trainer, target, context.engine.sharded)
            rl.drop_rollouts(context.trainer)
            if context.ranks.any(not attached):
                reason = "after loading, the optimizer no longer holds the model's parameters"
                context.journal.record_all([check_skipped(engines.ROLLBACK, reason), cause])
                raise RuntimeError(f"robust_trainer: cannot go on from {target}: {reason}. Resume from it instead.")
            if weights.scan_together(context):  # the damage is in what checkpoints leave out, such as a frozen base
                target = None
        context.journal.record(cause, recovered=target is not None)
        if target is None:
            return None

        self.done += 1
        self._last = (step, applied)
        first, last = step + 1, context.steps_done
        self._ledger.condemn(first, f"the rollback at step {last} gave it up")
        given_up = f"Steps {first} to {last} were given up" if first <= last else "No step was given up"
        message = (
            f"after {cause.code}, weights, optimizer and schedule were restored from {target}.\n{given_up}, and "
            f"training goes on with fresh data. This was rollback {self.done} of {context.config.max_rollbacks}."
        )
        details = {"checkpoint": str(target), "cause": cause.code, "first_step": first, "last_step": last}
        context.journal.record(finding("rolled_back", message, severity=None, step=last, **details))
        return target

    def _target(self, applied: int) -> tuple[int, Path | None]:
        context, now = self._context, optimizer.shapes(self._context.trainer)
        if self._last is not None and self._last[1] == applied:
            self._ledger.condemn(self._last[0], "not one update succeeded after a rollback to it")
        for step, path in self._ledger.candidates().items():
            if context.ranks.gather(self._shapes.get(step, self._shapes[-1]) != now)[0]:
                reason = f"the model or the optimizer has been rebuilt since {path.name}"
                context.journal.record(check_skipped(engines.ROLLBACK, reason))
                break
            # An edit of the checkpoint that the run started from has been accepted already.
            if (objection := resume.examine(context, path, must_be_good=path != self._resumed)[0]) is None:
                return step, path
            self._ledger.condemn(step, objection, until=step)
        return 0, None
