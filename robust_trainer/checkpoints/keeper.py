"""Acts on a loop's weights and checkpoints: scans them, saves them, and answers a fault by going back."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ..checks.base import Step
from ..context import Context
from ..incidents import Incident
from ..step.decision import Skips
from ..step.stepper import Fault, Stepper
from ..upstream import layout, saving
from ..upstream.kinds import is_rl
from ..upstream.seams import Seam, Seams
from . import good, overwrite, verify, weights
from .best import Best
from .ledger import Ledger
from .record import Record
from .resume import Origin, read_record, unusable
from .rollback import Rollback
from .save import Save
from .witness import Witness

_FAILING_SKIPS, _FAILING_STEPS = 2, 8  # in a row; a few steps without a finite loss may only have masked labels


class Keeper:
    """A script may save on one rank alone, so under DDP a save makes no collective; the loop meets around its own."""

    def __init__(self, context: Context, stepper: Stepper, folder: Path, origin: Origin) -> None:
        record = origin.record
        self._context, self._stepper, self._folder = context, stepper, folder
        self._ledger = Ledger(context, folder, origin)
        self._rollback = Rollback(context, self._ledger, origin)
        self._best = Best(context.trainer, record.best_non_finite_share)
        self._saves_together = context.ranks.world == 1 or context.engine.takes_model_apart
        self._withheld_save = self.is_saving = self._on_schedule = False
        self._latest: Save | None = None
        self._warned_of: Save | None = None
        self._witness: Witness | None = None
        self._evaluation_scanned_at = -1
        self._barren_steps, self._entries_saved, self._inexact = 0, 0, ""
        stepper.restore(Skips(record.skipped_steps, record.consecutive_skips), record.detector)

    def attach(self, seams: Seams) -> None:
        seams.around(Seam.CHECKPOINT, self._save)
        seams.around(Seam.ON_SAVE, self._on_save)
        seams.around(Seam.ON_EVALUATE, self._best.on_evaluate)
        seams.around(Seam.BEST, self._best.determine)
        seams.around(Seam.LOAD_BEST, self._load_best)
        if is_rl(self._context.trainer):
            seams.around(Seam.ROLLOUT, self._before_rollout)

    def scan(self) -> bool:
        """Scans the weights, and answers what it finds. Returns whether they are finite now. For all ranks."""
        incident = weights.scan_together(self._context)
        return incident is None or self.answer(self._stepper.as_fault(incident))

    def answer(self, fault: Fault) -> bool:
        """Records a fault that a rollback can answer, and returns whether one did. For all ranks."""
        context, stepper, incident = self._context, self._stepper, fault.incident
        if fault.since is not None:
            self._ledger.condemn(fault.since, f"the run was failing, as {incident.code} at step {incident.step} shows")
        restored = self._rollback.attempt(incident, stepper.applied)
        if restored is None:
            return False
        record = read_record(context, restored)
        stepper.restore(Skips(stepper.skips.total), record.detector)
        context.checks.load(record.states(context.ranks.rank))
        self._barren_steps = 0
        if restored != next(iter(self._ledger.steps().values())):  # or a later resume would take one that was given up
            context.trainer.control.should_save = True
        return True

    def after_step(self, step: Step) -> None:
        """Lets a step speak for the checkpoints before it."""
        sound = step.grad_norm is not None and (step.loss is not None or step.grad_norm > 0)
        self._barren_steps = 0 if sound else self._barren_steps + (step.outcome != "overflow")
        if self._ledger.waiting:
            self._ledger.review(calm=sound and self._stepper.detector.is_calm(step.step))

    def meets(self, after_step: bool) -> bool:
        """Whether the schedule has all ranks of DDP save now, so that they can scan before it, and `share` after."""
        self._on_schedule = not self._saves_together and saving.is_due(self._context.trainer, after_step)
        return self._on_schedule

    def share(self) -> None:
        """Completes the latest checkpoint's state file with what the other ranks know. For all ranks."""
        save, self._on_schedule = self._this_steps(), False
        shares = self._context.ranks.gather(save.share() if save else None)
        if save:
            save.take_shares(shares)
            self._enter(save)

    def is_up_to_date(self) -> bool:
        """Whether this step has a checkpoint, and no evaluation has come after it."""
        save, entries = self._this_steps(), len(self._context.trainer.state.log_history)
        is_current = entries == self._entries_saved or self._context.progress.is_over
        return save is not None and is_current and save.target.is_dir()

    @contextmanager
    def rescuing(self, inexact: str, together: bool) -> Iterator[None]:
        """For a save outside the schedule. `inexact` is why a resume from it will not be exact."""
        self._inexact, self._on_schedule = inexact, together and not self._saves_together
        try:
            yield
            if self._on_schedule:
                self.share()
        finally:
            self._inexact, self._on_schedule = "", False

    def close(self) -> None:
        """No step will follow, so the unproven checkpoints are judged by how the run stands."""
        if self._ledger.waiting:
            self._ledger.review(calm=True, trouble=self._trouble())

    def _this_steps(self) -> Save | None:
        return self._latest if self._latest and self._latest.record.step == self._context.steps_done else None

    def _trouble(self) -> str:
        """How the run is failing; empty if it is not."""
        if self._stepper.skips.in_a_row >= _FAILING_SKIPS or self._barren_steps >= _FAILING_STEPS:
            return "the steps before it had no finite loss or gradients"
        return "the run had diverged" if self._stepper.detector.is_failing() else ""

    def _record(self) -> Record:
        context = self._context
        return Record(
            run=context.journal.history.run,
            step=context.steps_done,
            skipped_steps=self._stepper.skips.total,
            consecutive_skips=self._stepper.skips.in_a_row,
            rollbacks=self._rollback.done,
            best_non_finite_share=self._best.share,
            detector=self._stepper.detector.state(),
            optimizer_finite=weights.optimizer_is_finite(context),
            failing=self._trouble(),
            own_loader=saving.has_own_reader(context.trainer),
            all_ranks=self._saves_together or self._on_schedule,
            saved_at=time.time(),
            inexact=self._inexact,
            severity=dict(context.config.severity),
            strict=context.config.strict,
        ).with_states(context.checks.states())

    def _save(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        context = self._context
        if self.is_saving:
            return call(*args, **kwargs)
        self._withheld_save = not (self.scan() if self._saves_together else weights.are_finite(context))
        if self._withheld_save:
            return None
        save = Save(context, layout.checkpoint_at(self._folder, context.steps_done), self._record())
        self.is_saving = True
        try:
            with context.witnessed(save.target, is_checkpoint=True) as self._witness:
                result = save.write(partial(call, *args, **kwargs))
        finally:
            self.is_saving = False
        self._latest, self._entries_saved = save, len(context.trainer.state.log_history)
        self._rollback.note_shapes(save.record.step)
        self._enter(save)
        if context.ranks.world == 1:
            overwrite.discard(save.target)
        elif self._saves_together:
            self.share()
        context.checks.call("on_save", context.steps_done, save.target)
        if not context.trainer.control.should_save:  # a script's own call, which no `on_save` follows
            self._prove(save)
        return result

    def _prove(self, save: Save) -> None:
        witness, self._witness = self._witness, None
        for proof in witness.proofs() if witness else ():
            if proof.is_checkpoint and proof.has_failed:
                save.refute()
                self._enter(save)
            self._context.checks.call("on_model_saved", self._context.steps_done, proof)

    def _enter(self, save: Save) -> None:
        context, flaw = self._context, save.flaw if save.record.optimizer_finite else good.BAD_OPTIMIZER
        self._ledger.add(save, for_good=flaw is not None or save.is_refuted or self._stepper.detector.unhealed)
        if flaw is not None and self._warned_of is not save:
            self._warned_of = save
            context.checks.post([_not_good(save.target, flaw, context.memory.last_good)], context.steps_done)

    def _on_save(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._withheld_save:
            self._context.trainer.control.should_save = False  # callbacks that upload the checkpoint would not find it
            return self._context.trainer.control
        control = call(*args, **kwargs)
        if (save := self._this_steps()) and self._context.trainer.args.should_save:
            save.seal(by_user=True)  # what callbacks do to a checkpoint is a part of saving it
            self._enter(save)
            self._prove(save)
        return control

    def _load_best(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        best = Path(str(self._context.trainer.state.best_model_checkpoint))
        return verify.verified(self._context, best, Seam.LOAD_BEST, partial(call, *args, **kwargs))

    def _before_rollout(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Sampling from NaN weights trips a device assert, which nothing can catch or explain.
        training = self._context.trainer.model.training
        if training or self._evaluation_scanned_at != self._context.steps_done:
            self.scan()
        self._evaluation_scanned_at = -1 if training else self._context.steps_done
        return call(*args, **kwargs)


def _not_good(checkpoint: Path, reason: str, last_good: Path | None) -> Incident:
    way_back = f"The last good checkpoint is {last_good}" if last_good else "There is no good checkpoint yet"
    message = (
        f"{checkpoint} was saved, but {reason}, so it replaces no earlier one.\n"
        f"Look for huge gradients, and for code of your own that edits that state. {way_back}."
    )
    return unusable(message, {checkpoint: reason}, last_good)
