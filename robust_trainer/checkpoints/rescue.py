"""Saves the last finished step outside the schedule: when a signal or an exception ends the run, or by the clock.

A rescue holds that step as an unbroken run would have gone on from it, or it is not written. It writes over no good
scheduled checkpoint, and retention never lets one go for its sake.
"""

import io
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..guard.context import Context, Phase
from ..runtime.ranks import Ranks
from ..runtime.text import exception_line
from ..step import weight_scans
from ..step.step import Stepper
from ..upstream import engines
from ..upstream.transformers import layout, saving
from .exact import why_inexact
from .inspect import inspect
from .last_step import LastStep
from .manager import CheckpointManager, Unscheduled

_PASSES: tuple[Phase, ...] = ("forward pass", "backward pass", "generation")


@dataclass(frozen=True, kw_only=True)
class Rescued:
    """What became of the finished steps.

    Attributes:
        checkpoint: The one that holds them; `None` if there is none.
        not_saved: Why there is none.
        inexact: Why a run that is resumed from it will differ from an unbroken one.
        has_raised: The save broke off on this rank, so the others may be waiting in any of its collective calls.
    """

    checkpoint: Path | None = None
    not_saved: str = ""
    inexact: str = ""
    has_raised: bool = False


class Rescue:
    """An ordinary save at another moment. It raises no `Exception`, because the run has one to end with already."""

    def __init__(
        self, context: Context, manager: CheckpointManager, stepper: Stepper, last_step: LastStep, trial: Any
    ) -> None:
        self._context = context
        self._trainer = context.trainer
        self._manager = manager
        self._stepper = stepper
        self._last_step = last_step
        self._trial = trial

    def has_work(self) -> bool:
        """Whether this loop has finished a step."""
        return self._context.steps_done > self._context.progress.first_step

    def is_hindered(self) -> bool:
        """Whether this rank cannot save now, but may be able to when another step has ended."""
        with suppress(Exception):
            return self.has_work() and not self._manager.current_save() and bool(self._temporary_obstacle())
        return False

    def is_name_taken(self) -> bool:
        """Whether an earlier attempt has left a good scheduled checkpoint of the last finished step."""
        if self._manager.current_save() or not os.path.exists(self._target()):
            return False
        there = inspect(self._target())
        return not there.objection and not there.state.rescue

    def save(self, failed_in: Phase | None = None, all_ranks: bool = True) -> Rescued:
        """Saves the step. `failed_in` is the phase of the exception that ends the run, if one does.

        With `all_ranks`, every rank must call this. Without, it makes no collective call.
        """
        context = self._context
        if reason := context.why_no_rescue():
            return Rescued(not_saved=reason)
        if not self.has_work():
            return Rescued(not_saved="no step had been finished")
        if not all_ranks and (reason := self._needs_others()):
            return Rescued(not_saved=reason)
        ranks = context.ranks if all_ranks else context.ranks.alone()
        # A step that breaks may be the first sign of ruined weights, and then speaks for no checkpoint.
        has_broken_in_step = failed_in is not None and bool(self._stepper.recorder.batches)
        try:
            with _console_held():
                rescued = self._save(ranks, failed_in)
                if all_ranks and (self._manager.trouble() or not has_broken_in_step):
                    self._manager.close()
        except Exception as error:
            return Rescued(not_saved=f"the save raised {self._words_for(error)}", has_raised=True)
        return rescued

    def save_by_clock(self) -> str:
        """Saves the step that has just ended, and the run goes on. Returns why not, if it has not. For all ranks."""
        manager, ranks = self._manager, self._context.ranks
        obstacle = manager.trouble() or self._damage(None) or self._temporary_obstacle()
        if not obstacle and not manager.has_room(2):
            obstacle = "the disk would have no room left for a scheduled checkpoint"
        everyones = ranks.gather((obstacle, manager.current_save() is not None))
        if all(has_saved for _, has_saved in everyones):
            return ""
        if obstacle := next((reason for reason, _ in everyones if reason), ""):
            return obstacle

        failure = ""
        request = Unscheduled(pending=self._last_step.pending(), inexact="", together=True, by_clock=True)
        with saving.operations_kept(self._trainer), self._last_step.rewound(), manager.rescuing(request):
            try:
                saving.save_unscheduled(self._trainer, self._trial)
            except Exception as error:
                if self._context.engine.takes_model_apart:  # the others may be waiting in the save's collective calls
                    raise
                failure = f"the save raised {self._words_for(error)}"
                self._context.progress.phase = "training loop"
        failure = next(filter(None, ranks.gather(failure)), "")
        if failure and self._trainer.args.should_save:
            _remove_if_unfinished(self._target())
        return failure

    def outcome_after_loop(self) -> Rescued:
        """After the loop, where the ranks no longer meet."""
        if save := self._manager.current_save():
            return Rescued(checkpoint=save.target)
        return Rescued(not_saved="the training loop had ended")

    def upload(self, rescued: Rescued) -> None:
        """Sends the checkpoint to the Hub if scheduled ones go there, and waits for it."""
        with _console_held(), suppress(Exception):  # the checkpoint is safe on the disk
            if rescued.checkpoint and self._trainer.args.push_to_hub:
                saving.push_checkpoint(self._trainer, rescued.checkpoint)

    def _save(self, ranks: Ranks, failed_in: Phase | None) -> Rescued:
        manager = self._manager
        if manager.trouble():
            return Rescued(not_saved=f"this step is not one to go on from: {manager.trouble()}")
        save = manager.current_save()
        if not ranks.any(save is None) and save is not None:
            inexact = why_inexact(self._context)
            manager.use_as_rescue(save, inexact)
            return self._outcome(inexact)

        obstacles = ranks.gather(self._damage(failed_in) or self._temporary_obstacle())
        if obstacle := next(filter(None, obstacles), ""):
            return Rescued(not_saved=obstacle)
        is_alone = ranks.world < self._context.ranks.world
        inexact = why_inexact(self._context)
        if is_alone and not inexact:
            inexact = "the random state of the other ranks is missing"
        self._write(inexact, is_alone)
        return self._outcome(inexact)

    def _write(self, inexact: str, is_alone: bool) -> None:
        trainer, target = self._trainer, self._target()
        is_new = not target.exists()
        request = Unscheduled(pending=self._last_step.pending(), inexact=inexact, together=not is_alone)
        try:
            with self._last_step.rewound(), self._manager.rescuing(request):
                saving.save_unscheduled(trainer, self._trial)
                if not is_alone:  # a callback may make a collective call
                    with suppress(Exception):  # the checkpoint is complete, and a callback may be what ended the run
                        saving.announce_checkpoint(trainer)
        except BaseException:
            if is_new and trainer.args.should_save:
                _remove_if_unfinished(target)
            raise

    def _words_for(self, error: Exception) -> str:
        may_quote_a_row = self._context.journal.is_tracked() and not isinstance(error, OSError)
        return type(error).__name__ if may_quote_a_row else exception_line(error)

    def _outcome(self, inexact: str) -> Rescued:
        save = self._manager.current_save()
        if save is None:
            return Rescued(not_saved="the weights are not finite")
        return Rescued(checkpoint=save.target, inexact=inexact)

    def _target(self) -> Path:
        return layout.checkpoint_at(self._manager.folder, self._context.steps_done)

    def _needs_others(self) -> str:
        if self._context.engine.takes_model_apart or saving.has_own_writer(self._trainer):
            return "this save needs every rank, and the others did not stop here"
        return "only rank 0 can save without the others" if self._context.ranks.rank else ""

    def _damage(self, failed_in: Phase | None) -> str:
        """Why the trainer no longer holds the last finished step."""
        context, engine = self._context, self._context.engine
        updates_in_backward = engine.steps_in_backward or engines.edits_in_backward(self._trainer)
        if self._stepper.is_updating() or (failed_in == "backward pass" and updates_in_backward):
            return "the weights may be half updated"
        if failed_in == "save":
            return "saving is what failed"
        has_loaded_best = context.progress.is_over and self._trainer.args.load_best_model_at_end
        if failed_in == "loading of a checkpoint" or has_loaded_best:
            return "other weights may have been loaded since"
        if engine.sharded and failed_in in _PASSES:
            return f"{engine.name} was in the middle of a pass"
        if not weight_scans.are_finite(context):
            return "the weights are not finite"
        return "" if weight_scans.optimizer_is_finite(context) else "the optimizer's state is not finite"

    def _temporary_obstacle(self) -> str:
        edits_early = engines.edits_in_backward(self._trainer) and not self._context.engine.steps_in_backward
        if edits_early and self._stepper.recorder.batches:
            return "the weights may be half updated"
        if not self._last_step.has_its_weights():
            return "the script's own code had changed the weights since that step"
        if self.is_name_taken():
            return f"that would have written over {self._target()}, which an earlier attempt left"
        return ""


@contextmanager
def _console_held() -> Iterator[None]:
    """Holds back what the block prints. With the terminal closed or the pipe broken, a write would raise."""
    out, err = io.StringIO(), io.StringIO()
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        for stream, held in ((sys.stdout, out), (sys.stderr, err)):
            with suppress(Exception):
                stream.write(held.getvalue())


def _remove_if_unfinished(target: Path) -> None:
    with suppress(OSError):
        if layout.unfinished(target):
            shutil.rmtree(target, ignore_errors=True)
