"""Everything around a run's weights and checkpoints: scans, saves, the best model, rollback, and the state file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ..context import Context
from ..incidents import Incident, check_skipped
from ..step.guard import StepGuard
from ..upstream import rl
from ..upstream.seams import Seams
from . import restore
from .best import Best
from .checkpoints import Checkpoints
from .progress import Progress
from .record import STATE_FILE, Record
from .rollback import Rollback
from .watch import WeightWatch


@dataclass
class Origin:
    """Where a run starts: afresh, or from a checkpoint and the guard's state in it."""

    checkpoint: Path | None = None
    record: Record = field(default_factory=Record)
    passed_over: list[Path] = field(default_factory=list)


class StateGuard:
    """Guards the weights and checkpoints of one run. Every method is called on all ranks together."""

    def __init__(
        self, context: Context, seams: Seams, steps: StepGuard, watch: WeightWatch, folder: Path, origin: Origin
    ) -> None:
        record = origin.record
        self.progress = Progress(context, record.progress_judged)
        self._context, self._steps, self._watch = context, steps, watch
        self._checkpoints = Checkpoints(context, folder, origin.checkpoint, origin.passed_over)
        self._rollback = Rollback(context, self._checkpoints, record.rollbacks)
        self._best = Best(context.trainer, seams, record.best_non_finite_share)
        self._withheld_save = False
        self._evaluation_scanned_at = -1

        steps.skips.total, steps.skips.in_a_row = record.skipped_steps, record.consecutive_skips
        self._restore_detectors(record)
        watch.last_good = origin.checkpoint
        seams.around("checkpoint", self._save)
        seams.around("on_save", self._on_save)
        seams.around("load_best", self._load_best)
        if rl.is_rl(context.trainer):
            seams.around("rollout", self._before_rollout)

    def scan(self) -> bool:
        """Scans the weights, and answers what it finds. Returns whether they are finite now."""
        incident = self._watch.scan(self._context)
        return incident is None or self.answer(incident)

    def answer(self, incident: Incident) -> bool:
        """Records a fault that a rollback can answer, and returns whether one did."""
        context, steps = self._context, self._steps
        newest = next(iter(self._checkpoints.good()), None)
        restored = self._rollback.attempt(incident, steps.applied, partial(self._watch.scan, context))
        if restored is None:
            return False
        self._watch.last_good = restored
        steps.skips.in_a_row = 0
        steps.tape.spoil("the weights were rolled back in the middle of the step")
        self._restore_detectors(read_record(context, restored))
        if restored != newest:  # or a later resume would take a checkpoint that was given up
            context.trainer.control.should_save = True
        return True

    def _restore_detectors(self, record: Record) -> None:
        steps = self._steps
        steps.reset_detector()
        try:
            if record.detector:
                steps.detector.restore(record.detector)
            if record.rollouts and steps.rl:
                steps.rl.rules.restore(record.rollouts)
        except (LookupError, TypeError, ValueError) as error:
            steps.reset_detector()
            self._context.journal.record(check_skipped(f"Restoring the detectors from {STATE_FILE}", error))

    def _record(self) -> Record:
        steps = self._steps
        return Record(
            run=self._context.journal.run,
            step=self._context.steps_done,
            skipped_steps=steps.skips.total,
            consecutive_skips=steps.skips.in_a_row,
            rollbacks=self._rollback.done,
            progress_judged=self.progress.settled,
            best_non_finite_share=self._best.share,
            detector=steps.detector.state(),
            rollouts=steps.rl.rules.state() if steps.rl else None,
        )

    def _save(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._withheld_save = not self.scan()
        if self._withheld_save:
            return
        # While a divergence may be building up, the checkpoints from before its onset must stay.
        rotate = not (self._rollback.enabled and self._steps.may_be_diverging())
        self._watch.vouched = True
        try:
            self._watch.last_good = self._checkpoints.save(partial(call, *args, **kwargs), self._record(), rotate)
        finally:
            self._watch.vouched = False

    def _on_save(self, call: Callable[..., Any], args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if not self._withheld_save:
            return call(args, state, control, **kwargs)
        control.should_save = False  # callbacks that upload the checkpoint would not find it
        return control

    def _load_best(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        best = Path(self._context.trainer.state.best_model_checkpoint)
        return restore.verified(self._context, best, partial(call, *args, **kwargs))

    def _before_rollout(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Sampling from NaN weights trips a device assert, which nothing can catch or explain.
        training = self._context.trainer.model.training
        if training or self._evaluation_scanned_at != self._context.steps_done:
            self.scan()
        self._evaluation_scanned_at = -1 if training else self._context.steps_done
        return call(*args, **kwargs)


def read_record(context: Context, checkpoint: Path) -> Record:
    """The guard's state in a checkpoint, as the first rank reads it; a clean one if the file cannot be used."""
    problems = []
    try:
        record = Record.read(checkpoint)
    except (OSError, ValueError) as error:
        record, problems = Record(), [check_skipped(f"Restoring the guard's state from {STATE_FILE}", error)]
    record, problems = context.ranks.gather((record, problems))[0]
    context.journal.record_all(problems)
    return record
