"""The checkpoints of one run: which of them are good, and when the old ones are deleted.

An update can ruin weights and leave them finite, which only the next step shows. So a new checkpoint is unproven, and
replaces no other, until the run has gone on calmly from it or has ended well.
"""

import math
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..guard.context import Context
from ..upstream.transformers import layout
from . import retention
from .inspect import BAD_OPTIMIZER, Checkpoint, identify, inspect
from .resume import Origin
from .save import Save, discard_previous
from .state_file import STATE_FILE, SavedState


class CheckpointHistory:
    """The run's own checkpoints, by step. Other runs may have left more in the folder, which it never goes back to.

    Attributes:
        needs_review: Whether `review` has anything to do.
    """

    def __init__(self, context: Context, folder: Path, origin: Origin) -> None:
        self._context = context
        self._folder = folder
        self._own: dict[int, Path] = {}
        self._saved: set[int] = set()
        self._failing: dict[int, str] = {}
        self._unproven: set[int] = set()
        self._rescues: set[int] = set()
        self._passed_over = {layout.step_of(path) or 0 for path in origin.passed_over}
        self._limit: int | None = None  # like stock, it applies only from the first scheduled save on
        self._has_new_save = False
        self.needs_review = origin.checkpoint is not None
        if origin.checkpoint is not None:
            self._adopt(origin.checkpoint, origin.state)
        self._note_last_good()

    def add(self, save: Save, is_final: bool) -> None:
        """Takes a new checkpoint. Unless the verdict on it `is_final`, a calm step after it can still make it good."""
        step = save.state.step
        self._own[step] = save.target
        self._saved.add(step)
        self._passed_over.discard(step)
        self._failing[step] = save.state.failing if save.state.optimizer_finite else BAD_OPTIMIZER
        if is_final:
            self._unproven.discard(step)
        else:
            self._unproven.add(step)
        if save.state.rescue:
            self._rescues.add(step)
        else:
            self._rescues.discard(step)
            self._limit = save.limit
        self._has_new_save = self.needs_review = True
        self._note_last_good()

    def is_scheduled(self, step: int | None) -> bool:
        """Whether the run has a checkpoint of this step that is not a rescue."""
        return step in self._own and step not in self._rescues

    def rescues(self) -> list[Path]:
        """The run's rescue checkpoints from before this step."""
        return [layout.checkpoint_at(self._folder, step) for step in self._rescues - {self._context.steps_done}]

    def has_earlier_attempt_ahead(self) -> bool:
        """Whether the folder holds a checkpoint beyond the step that this run has reached."""
        with suppress(OSError):
            steps = [layout.step_of(path) or 0 for path in layout.checkpoints(self._folder)]
            return max(steps, default=0) > self._context.steps_done
        return False

    def newest(self) -> Path:
        """The run's newest checkpoint, as the first rank knows it. Every rank must call this."""
        own = self._context.ranks.from_first(self._own)
        return own[max(own)]

    def candidates(self) -> dict[int, Path]:
        """Those against which the first rank knows nothing, newest first. Every rank must call this."""
        own, failing = self._context.ranks.from_first((self._own, self._failing))
        return {step: own[step] for step in sorted(own, reverse=True) if not failing.get(step)}

    def condemn(self, since: int, reason: str, until: float = math.inf) -> None:
        """Marks the checkpoints of these steps as not good, also in their files."""
        for step in self._own:
            if since <= step <= until:
                self._unproven.discard(step)
                self._mark(step, self._failing.get(step) or reason)

    def review(self, is_calm: bool) -> None:
        """Lets a step speak for the checkpoints before it. Call it once all ranks have finished saving."""
        if is_calm:
            self._judge_unproven(trouble="")
        if is_calm or self._has_new_save:
            self._prune()
        self.needs_review = not is_calm

    def close(self, trouble: str, has_finished: bool) -> None:
        """No step will follow, so the unproven checkpoints are good unless the run is in `trouble`."""
        if self.needs_review or (has_finished and self._limit):
            self._judge_unproven(trouble)
            self._prune(has_finished)
        self.needs_review = False

    def drop_clock_saves(self) -> None:
        """Deletes the saves by the clock of this run, and of other attempts at its job."""
        if not self._context.trainer.args.should_save:
            return
        job = self._context.memory.job
        ours = SavedState(job=job.parts, first_results=job.first_results)
        with self._context.optional("Deleting old checkpoints"):
            found = [each for each in map(identify, layout.checkpoints(self._folder)) if each.state.by_clock]
            run = self._context.journal.history.run
            spare = {each.step for each in found if each.run == run or each.state.is_same_job(ours)}
            self._delete(retention.deletable(found, retention.Attempt(spare=spare, doubted=spare)))

    def _prune(self, has_finished: bool = False) -> None:
        """Deletes the checkpoints that retention lets go."""
        self._has_new_save = False
        if not self._context.trainer.args.should_save:
            return
        with self._context.optional("Deleting old checkpoints"):
            if self._saved:
                discard_previous(self._own[max(self._saved)])
            self._delete(retention.deletable(self._in_folder(), self._attempt(has_finished)))

    def _delete(self, checkpoints: list[Checkpoint]) -> None:
        for each in checkpoints:
            shutil.rmtree(each.path, ignore_errors=True)
            self._forget(each.step)

    def _forget(self, step: int) -> None:
        """Keeps a checkpoint that has been deleted from being offered."""
        self._rescues.discard(step)
        self._unproven.discard(step)
        if step in self._own:
            self._failing[step] = "it has been deleted"
            self._note_last_good()

    def _in_folder(self) -> list[Checkpoint]:
        if not self._limit and not self._rescues:  # nothing can go, and the folder may hold hundreds
            return []
        return [inspect(path) for path in layout.checkpoints(self._folder)]

    def _attempt(self, has_finished: bool) -> retention.Attempt:
        best = self._context.trainer.state.best_model_checkpoint
        return retention.Attempt(
            limit=self._limit,
            best=layout.step_of(Path(best)) if best else None,
            own={step for step, path in self._own.items() if self._is_in_folder(path)},
            saved=self._saved,
            doubted=self._unproven | {step for step, reason in self._failing.items() if reason},
            passed_over=self._passed_over,
            has_finished=has_finished,
        )

    def _adopt(self, resumed: Path, state: SavedState) -> None:
        """Takes on the checkpoint that the run resumes from, and those of its run that lie beside it."""
        start = self._context.steps_done
        beside = map(identify, layout.checkpoints(self._folder) if self._is_in_folder(resumed) else [])
        related = {each.step: each.state for each in beside if not state.run or each.state.run in ("", state.run)}
        known = {step: (each.failing, each.rescue) for step, each in related.items() if step < start or each.rescue}
        for everyones in self._context.ranks.gather(known):  # nodes may not share a disk
            for step, (failing, is_rescue) in everyones.items():
                if step < start:
                    self._own[step] = layout.checkpoint_at(self._folder, step)
                    self._failing[step] = failing
                if is_rescue:
                    self._rescues.add(step)
        self._own[start] = resumed
        self._failing[start] = state.failing

    def _is_in_folder(self, checkpoint: Path) -> bool:
        return checkpoint.resolve().parent == self._folder.resolve()

    def _judge_unproven(self, trouble: str) -> None:
        for step in self._unproven:
            self._mark(step, trouble)
        self._unproven = set()

    def _mark(self, step: int, reason: str) -> None:
        if self._failing.get(step, "") == reason:
            return
        self._failing[step] = reason
        self._note_last_good()
        path = self._own[step]
        with self._context.optional(f"Updating {STATE_FILE}"):
            is_ours = self._context.trainer.args.should_save and self._is_in_folder(path)  # not a shared one elsewhere
            if is_ours and (path / STATE_FILE).is_file():
                with suppress(ValueError):  # a file that cannot be used does not make its checkpoint good
                    replace(SavedState.read(path), failing=reason).write(path)

    def _note_last_good(self) -> None:
        steps = [step for step in self._own if not self._failing.get(step)]
        self._context.memory.last_good = self._own[max(steps)] if steps else None
