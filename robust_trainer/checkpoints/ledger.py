"""The checkpoints of one run: which of them are good, and when the old ones may go.

An update can ruin weights and leave them finite, which only the next step shows. So a new checkpoint is unproven, and
rotates no other away, until the run has gone on calmly from it or has ended well.
"""

import shutil
from dataclasses import replace
from pathlib import Path

from ..context import Context
from ..upstream import layout, saving
from . import good, overwrite
from .record import STATE_FILE, Record, record_in
from .resume import Origin
from .save import Save


class Ledger:
    """Other runs may have left checkpoints in the same folder; those are never gone back to.

    Attributes:
        waiting: Whether `review` has anything to do.
    """

    def __init__(self, context: Context, folder: Path, origin: Origin) -> None:
        self._context, self._folder = context, folder
        self._passed_over = {path.resolve() for path in origin.passed_over}
        self._own: dict[int, Path] = {}
        self._failing: dict[int, str] = {}
        self._unproven: set[int] = set()
        self._latest: Save | None = None
        self._unrotated = self.waiting = False
        if origin.checkpoint is not None:
            start = context.steps_done
            beside = layout.checkpoints(folder) if origin.checkpoint.resolve().parent == folder.resolve() else []
            beside = [path for path in beside if record_in(path).run in ("", origin.record.run or record_in(path).run)]
            steps = set().union(*context.ranks.gather({layout.step_of(path) or 0 for path in beside}))
            self._own = {step: layout.checkpoint_at(folder, step) for step in steps if step < start}
            self._own[start] = origin.checkpoint
            if origin.record.failing:
                self._failing[start] = origin.record.failing
        self._note_last_good()

    def add(self, save: Save, for_good: bool) -> None:
        """Takes a new checkpoint. If the run was failing, that stands `for_good`, or until it has gone on calmly."""
        step, record = save.record.step, save.record
        self._own[step], self._latest = save.target, save
        self._passed_over.discard(save.target.resolve())
        self._failing[step] = record.failing if record.optimizer_finite else good.BAD_OPTIMIZER
        self._unproven = self._unproven - {step} if for_good else self._unproven | {step}
        self._unrotated = self.waiting = True
        self._note_last_good()

    def steps(self) -> dict[int, Path]:
        """All of them, newest first, as the first rank knows them. Every rank must call this."""
        return dict(sorted(self._context.ranks.gather(self._own)[0].items(), reverse=True))

    def candidates(self) -> dict[int, Path]:
        """Those of `steps` against which nothing is known. Every rank must call this."""
        failing = self._context.ranks.gather(self._failing)[0]
        return {step: path for step, path in self.steps().items() if not failing.get(step)}

    def condemn(self, since: int, reason: str, until: float = float("inf")) -> None:
        """Marks the checkpoints of these steps as not good, also in their files."""
        for step in [step for step in self._own if since <= step <= until]:
            self._unproven.discard(step)
            self._mark(step, self._failing.get(step) or reason)

    def review(self, calm: bool, trouble: str = "") -> None:
        """Call once all ranks have finished saving. With `trouble`, the run ends and its unproven checkpoints fail."""
        if self._unproven and (calm or trouble):
            for step in self._unproven:
                self._mark(step, trouble)
            self._unproven, self._unrotated = set(), True
        if self._unrotated and self._latest is not None:
            if self._context.trainer.args.should_save:
                overwrite.discard(self._latest.target)
            if self._latest.rotation is not None:
                self._rotate(self._latest.rotation)
        self._unrotated, self.waiting = False, bool(self._unproven)

    def _rotate(self, rotation: saving.Rotation) -> None:
        """Good checkpoints give way only to good ones. The run's others go when stock would have let them go."""
        trainer, own = self._context.trainer, {path.resolve(): step for step, path in self._own.items()}

        def counts(path: Path) -> bool:
            step = own.get(path.resolve(), -1)
            doubted = step in self._unproven or self._failing.get(step) or path.resolve() in self._passed_over
            return not doubted and good.contents(path).objection() is None

        if not rotation.limit and not rotation.is_users:
            return
        others = [path for path in self._folder.glob("checkpoint-*") if path.is_dir() and not counts(path)]
        mine = [path for path in layout.checkpoints(self._folder) if path.resolve() in own or path not in others]
        mine.sort(key=lambda path: path.resolve() not in own)
        best = Path(trainer.state.best_model_checkpoint or "").resolve()
        kept = {*mine[:1], *sorted(mine, key=lambda path: path.resolve() != best)[: rotation.limit]}
        saving.rotate(trainer, rotation, hidden=others, own=own)
        for path in () if rotation.is_users else (set(mine) & set(others)) - kept:
            shutil.rmtree(path, ignore_errors=True)

    def _mark(self, step: int, reason: str) -> None:
        path, changed = self._own[step], self._failing.get(step, "") != reason
        self._failing[step] = reason
        self._note_last_good()
        if changed and self._context.trainer.args.should_save and (path / STATE_FILE).is_file():
            with self._context.checks.optional(f"Updating {STATE_FILE}"):
                replace(Record.read(path), failing=reason).write(path)

    def _note_last_good(self) -> None:
        steps = [step for step in self._own if not self._failing.get(step)]
        self._context.memory.last_good = self._own[max(steps)] if steps else None
