"""Stands between upstream's loop and its checkpoints: it scans the weights, saves them, and proves what was saved."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..checks import stored_names
from ..checks.base import Step
from ..guard.context import Context
from ..incidents import Incident
from ..mends.best_direction import BestDirection
from ..runtime.files import free_bytes
from ..step import weight_scans
from ..step.decision import Skips
from ..step.step import Stepper
from ..upstream.kinds import is_rl
from ..upstream.torch import sizes
from ..upstream.transformers import layout, saving
from ..upstream.transformers.seams import Seam, Seams
from ..upstream.trl import synced_reference
from ..weights.save_observer import SaveObserver
from . import verify_load
from .best import FairComparison
from .clock import SaveClock
from .history import CheckpointHistory
from .inspect import BAD_OPTIMIZER
from .last_step import LastStep
from .position import DataPosition
from .resume import Origin, unusable
from .rollback import Rollback
from .save import Save, discard_previous
from .state_file import SavedState

# How many in a row make a run a failing one. A few steps without a finite loss may only have had masked labels.
_FAILING_SKIPS = 2
_FAILING_STEPS = 8
_ROOM = 1.2  # times the estimated size of a checkpoint


@dataclass(frozen=True, kw_only=True)
class Unscheduled:
    """A save that the arguments have not asked for.

    Attributes:
        pending: What is still due at its step.
        inexact: Why a resume from it will differ from an unbroken run.
        together: All ranks take part.
        by_clock: The run goes on after it.
    """

    pending: list[str]
    inexact: str
    together: bool
    by_clock: bool = False


class CheckpointManager:
    """Saves a loop's checkpoints, and tells their history how the run stands.

    Under DDP a save makes no collective call, because a script may call it on one rank only. The ranks meet around the
    saves that the arguments schedule.

    Attributes:
        folder: Where the checkpoints are.
        history: The run's checkpoints.
        rollback: Answers a fault by going back to one of them.
        is_saving: A checkpoint is being written.
    """

    def __init__(
        self,
        context: Context,
        stepper: Stepper,
        last_step: LastStep,
        position: DataPosition,
        clock: SaveClock,
        folder: Path,
        origin: Origin,
    ) -> None:
        self.folder = folder
        self.history = CheckpointHistory(context, folder, origin)
        self.rollback = Rollback(context, stepper, self.history, origin)
        self.is_saving = False
        self._context = context
        self._stepper = stepper
        self._last_step = last_step
        self._position = position
        self._clock = clock
        direction = BestDirection(context, folder)
        if origin.checkpoint:
            direction.resume(origin.checkpoint)
        self._best = FairComparison(context.trainer, origin.state.best_non_finite_share, direction)
        self._saves_together = context.ranks.world == 1 or context.engine.takes_model_apart
        self._all_ranks_save = False
        self._rescue: Unscheduled | None = None
        self._latest: Save | None = None
        self._pending_at_latest: list[str] = []
        self._warned_of: Save | None = None
        self._save_observer: SaveObserver | None = None
        self._withheld_save = False
        self._evaluation_scanned_at = -1
        skips = Skips(total=origin.state.skipped_steps, in_a_row=origin.state.consecutive_skips)
        stepper.restore(skips, origin.state.detector)

    def attach(self, seams: Seams, before_save: Callable[[], None]) -> None:
        """`before_save` is called before each scheduled save in which all ranks take part."""
        seams.around(Seam.CHECKPOINT, partial(self._save, before_save))
        seams.around(Seam.ON_SAVE, self._on_save)
        seams.around(Seam.ON_EVALUATE, self._best.on_evaluate)
        seams.around(Seam.BEST, self._best.determine)
        seams.around(Seam.LOAD_BEST, self._load_best)
        if is_rl(self._context.trainer):
            seams.around(Seam.ROLLOUT, self._before_rollout)

    def scan(self) -> bool:
        """Scans the weights, and answers what it finds. Returns whether they are finite now. For all ranks."""
        incident = weight_scans.scan_together(self._context)
        return incident is None or self.rollback.answer(self._stepper.as_fault(incident))

    def after_step(self, step: Step) -> None:
        """Lets a step speak for the checkpoints before it."""
        if self.history.needs_review:
            is_sound = step.grad_norm is not None and not self._stepper.barren_steps
            self.history.review(is_calm=is_sound and self._stepper.detector.is_calm(step.step) and not self._exploded())

    def plan_joint_save(self, all_ranks_save: bool) -> bool:
        """Notes whether all ranks take part in the next save. Returns whether they scan first and `share` after."""
        self._all_ranks_save = all_ranks_save and not self._saves_together
        return self._all_ranks_save

    def share(self) -> None:
        """Completes the latest checkpoint's state file with what the other ranks know. Every rank must call this."""
        self._all_ranks_save = False
        save = self.current_save()
        shares = self._context.ranks.gather(save.share() if save else None)
        if save:
            save.take_shares(shares)
            self._add(save)

    def current_save(self) -> Save | None:
        """The save of the last finished step, if this loop has made one."""
        if self._latest and self._latest.state.step == self._context.steps_done:
            return self._latest
        return None

    def use_as_rescue(self, save: Save, inexact: str) -> None:
        """Lets a scheduled checkpoint serve as the rescue, by noting what was still due when it was saved."""
        if self._pending_at_latest or inexact:
            save.update(pending=self._pending_at_latest, inexact=inexact)

    @contextmanager
    def rescuing(self, request: Unscheduled) -> Iterator[None]:
        """Makes the save in this block a rescue, or a save by the clock."""
        self._rescue = request
        self._all_ranks_save = request.together and not self._saves_together
        try:
            yield
            if self._all_ranks_save:
                self.share()
        finally:
            self._rescue = None
            self._all_ranks_save = False

    def has_room(self, checkpoints: int) -> bool:
        """Whether the disk can take so many more."""
        return free_bytes(self.folder) >= checkpoints * _ROOM * sizes.checkpoint_bytes(self._context.trainer)

    def trouble(self) -> str:
        """How the run is failing; empty if it is not."""
        stepper = self._stepper
        if stepper.skips.in_a_row >= _FAILING_SKIPS or stepper.barren_steps >= _FAILING_STEPS:
            return "the steps before it had no finite loss or gradients"
        if stepper.detector.is_failing():
            return "the run had diverged"
        if onset := self._exploded():
            return f"the loss or the gradients had exploded at step {onset}"
        return ""

    def close(self, has_finished: bool = False) -> None:
        """No step will follow, so the checkpoints are judged by how the run stands."""
        trouble = self.trouble()
        if onset := self._exploded():  # the weights that gave the first bad step were made by the step before it
            self.history.condemn(onset - 1, trouble)
        self.history.close(trouble, has_finished)

    def _exploded(self) -> int | None:
        return self._stepper.detector.explosion()

    def _save(self, before_save: Callable[[], None], call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Scans the weights, and saves a checkpoint unless they are not finite."""
        context, trainer = self._context, self._context.trainer
        if self.is_saving:
            return call(*args, **kwargs)
        if not self._rescue and (self._saves_together or self._all_ranks_save):
            before_save()
        is_finite = self.scan() if self._saves_together else weight_scans.are_finite(context)
        self._withheld_save = not is_finite
        if self._withheld_save:
            return None

        began = time.monotonic()
        if not self._rescue and self.history.rescues() and not self.has_room(1):
            self.history.drop_clock_saves()
        save = Save(context, layout.checkpoint_at(self.folder, context.steps_done), self._state())
        best = trainer.state.best_model_checkpoint
        keep_best = partial(self._keep_best_scheduled, save, best)
        self.is_saving = True
        try:
            with (
                context.progress.doing("save"),
                context.observing_save(save.target, is_checkpoint=True) as self._save_observer,
                self._rescues_hidden(),
            ):
                result = self._write(save, partial(call, *args, **kwargs), keep_best)
        finally:
            self.is_saving = False
        keep_best()  # on the ranks that write no state
        self._latest = save
        self._pending_at_latest = self._last_step.pending_after_save()
        self.rollback.note_shapes(save.state.step)
        self._add(save)
        if context.ranks.world == 1:
            discard_previous(save.target)
        elif self._saves_together:
            self.share()
        context.checks.call("on_save", context.steps_done, save.target)
        is_scripts_own = not trainer.control.should_save and not self._rescue
        if is_scripts_own or (self._rescue and self._rescue.by_clock):  # no `on_save` follows these
            self._prove(save)
        self._clock.note_save(time.monotonic() - began)
        return result

    def _write(self, save: Save, upstream: Callable[[], Any], keep_best: Callable[[], None]) -> Any:
        """Under DDP a save by the clock makes no collective call either, so that it may fail on one rank alone."""
        request = self._rescue
        if request is None or (request.together and (self._saves_together or not request.by_clock)):
            return save.write(upstream, before_state=partial(self._before_state, save, keep_best))
        with saving.without_other_ranks(self._context.trainer) as show_best_step:
            return save.write(upstream, before_state=partial(self._before_state, save, show_best_step))

    def _before_state(self, save: Save, settle_best: Callable[[], None]) -> None:
        """The last moment before the trainer's state is written, which marks the checkpoint as complete."""
        context, trainer = self._context, self._context.trainer
        settle_best()
        can_resume = context.config.mend and not trainer.args.save_only_model and not context.engine.takes_model_apart
        if can_resume and synced_reference.has_moved(trainer):
            with context.optional("Saving the reference model"):
                synced_reference.save(trainer, save.target)

    @contextmanager
    def _rescues_hidden(self) -> Iterator[None]:
        """A rotation of the script's own is left to run, but must not count the run's rescues."""
        trainer = self._context.trainer
        with Seams(trainer) as seams:
            if saving.has_own_rotation(trainer):
                saving.hide_from_rotation(seams, trainer, self.history.rescues(), everything=self._rescue is not None)
            yield

    def _state(self) -> SavedState:
        context, stepper = self._context, self._stepper
        state = SavedState(
            run=context.journal.history.run,
            step=context.steps_done,
            skipped_steps=stepper.skips.total,
            consecutive_skips=stepper.skips.in_a_row,
            rollbacks=self.rollback.done,
            best_non_finite_share=self._best.share,
            detector=stepper.detector.state(),
            checks=context.checks.states() | {stored_names.POSITION: self._position.state()},
            optimizer_finite=weight_scans.optimizer_is_finite(context),
            failing=self.trouble(),
            own_loader=saving.has_own_reader(context.trainer),
            all_ranks=self._saves_together or self._all_ranks_save,
            saved_at=time.time(),
            severity=dict(context.config.severity),
            strict=context.config.strict,
            job=context.memory.job.parts,
            first_results=context.memory.job.first_results,
        )
        if self._rescue:
            state.rescue = not self.history.is_scheduled(context.steps_done)
            state.by_clock = state.rescue and self._rescue.by_clock
            state.pending = self._rescue.pending
            state.inexact = self._rescue.inexact
        return state

    def _keep_best_scheduled(self, save: Save, best_before: str | None) -> None:
        """Upstream takes any folder with the best step's name, even a rescue or one that another attempt left."""
        state = self._context.trainer.state
        if state.best_model_checkpoint in (None, best_before) or state.best_global_step is None:
            return
        if Path(state.best_model_checkpoint) != layout.checkpoint_at(self.folder, state.best_global_step):
            return  # the script's own choice
        if state.best_global_step == save.state.step:
            is_scheduled = not save.state.rescue
        else:
            is_scheduled = self.history.is_scheduled(state.best_global_step)
        if not is_scheduled:
            state.best_model_checkpoint = best_before

    def _on_save(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._context.trainer
        if self._withheld_save:
            trainer.control.should_save = False  # callbacks that upload the checkpoint would not find it
            return trainer.control
        control = call(*args, **kwargs)
        save = self.current_save()
        if save and trainer.args.should_save:
            with self._context.progress.doing("save"):
                save.take_digests(by_user=True)  # what callbacks do to a checkpoint is a part of saving it
                self._add(save)
                self._prove(save)
        return control

    def _prove(self, save: Save) -> None:
        observer = self._save_observer
        self._save_observer = None
        for proof in observer.proofs() if observer else ():
            if proof.is_checkpoint and proof.has_failed:
                save.note_missing_weights()
                self._add(save)
            self._context.checks.call("on_model_saved", self._context.steps_done, proof)

    def _add(self, save: Save) -> None:
        context = self._context
        flaw = save.flaw if save.state.optimizer_finite else BAD_OPTIMIZER
        self.history.add(save, is_final=flaw is not None or save.lacks_weights or self._stepper.detector.unhealed)
        if flaw is not None and self._warned_of is not save:
            self._warned_of = save
            incident = _not_good(save.target, flaw, context.memory.last_good)
            context.journal.record(incident.at_step(context.steps_done), local=True)

    def _load_best(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        best = Path(str(self._context.trainer.state.best_model_checkpoint))
        return verify_load.load_and_verify(self._context, best, Seam.LOAD_BEST, partial(call, *args, **kwargs))

    def _before_rollout(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Sampling from NaN weights trips a device assert, which nothing can catch or explain.
        is_training = self._context.trainer.model.training
        if is_training or self._evaluation_scanned_at != self._context.steps_done:
            self.scan()
        self._evaluation_scanned_at = -1 if is_training else self._context.steps_done
        with self._context.progress.doing("generation"):
            return call(*args, **kwargs)


def _not_good(checkpoint: Path, reason: str, last_good: Path | None) -> Incident:
    way_back = f"The last good checkpoint is {last_good}" if last_good else "There is no good checkpoint yet"
    message = (
        f"{checkpoint} was saved, but {reason}, so it replaces no earlier one.\n"
        f"Look for huge gradients, and for code of your own that edits that state. {way_back}."
    )
    return unusable(message, passed_over={checkpoint: reason}, usable=last_good)
