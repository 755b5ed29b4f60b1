"""Runs the hardest parts of a job once, before it is queued, and changes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch

from ..data.expectations import is_stream
from ..guard.context import Context, Progress
from ..incidents import Incident, finding
from ..messages.check_skipped import check_skipped
from ..messages.steps import row_lengths
from ..runtime.randomness import can_restore_generator
from ..runtime.text import exception_words
from ..step import faulty_rows
from ..upstream import engines, user_code
from ..upstream.kinds import is_rl
from ..upstream.torch import sizes
from ..upstream.transformers import collation, schedule, training_step
from ..upstream.transformers.seams import Seam, Seams
from . import batches, first_loss, gaming, memory, round_trip
from .trial import timed, trial_run

_NAME = "The rehearsal"


def rehearse(context: Context) -> list[Incident]:
    """Runs the longest batch, one batch of the evaluation and a save, and returns what that has shown.

    With several ranks, all must call this, because TRL's losses make collectives.
    """
    trainer = context.trainer
    if reason := _why_impossible(context):
        return [check_skipped(_NAME, reason)]
    rehearsal = _Rehearsal(context)
    owners = trainer.data_collator, trainer.compute_metrics, *getattr(trainer, "reward_funcs", ())
    with trial_run(trainer, owners):
        rehearsal.train_and_evaluate()
    with trial_run(trainer, owners):
        rehearsal.save_and_load()
    return rehearsal.findings


def _why_impossible(context: Context) -> str | None:
    trainer = context.trainer
    if context.engine.takes_model_apart or engines.edits_in_backward(trainer):
        return f"it is not available under {context.engine.name}, or with an optimizer that updates during backward"
    if not can_restore_generator(trainer.args.device):
        return f"it would move the random generator of {trainer.args.device}, which cannot be restored"
    if trainer.train_dataset is None or is_stream(trainer.train_dataset) or not len(trainer.train_dataset):
        return "it needs a training set whose rows can be picked"
    if collation.has_own_loader(trainer):
        return "the batches come from a loader of the script's own"
    return None


class _Rehearsal:
    """The parts of a rehearsal. An exception in one becomes a finding, and the next part still runs."""

    def __init__(self, context: Context) -> None:
        self.findings: list[Incident] = []
        self._context = context
        self._trainer = context.trainer
        self._devices = engines.devices(context.trainer)
        self._optimizer_bytes = sizes.optimizer_bytes(context.trainer)
        self._checkpoint_bytes = sizes.checkpoint_bytes(context.trainer)
        self._progress = Progress()
        self._batches: batches.Batches | None = None

    def train_and_evaluate(self) -> None:
        """Both use the model as `train()` sets it up."""
        with self._part("the set-up of the model"), training_step.model_in_training(self._trainer) as model:
            self._train(model)
            self._try_junk()
            self._evaluate()

    def save_and_load(self) -> None:
        """Compares a model that was saved and loaded with the live one, on the longest batch."""
        if self._context.ranks.any(self._batches is None) or self._batches is None:
            return
        with self._part("the save of the model"):
            self.findings += round_trip.findings(self._context, self._batches.longest)

    def _train(self, model: torch.nn.Module) -> None:
        """Runs the longest batch for the peak of the memory, and a typical one for the first loss and the time."""
        trainer = self._trainer
        if user_code.overrides(trainer, "training_step"):
            reason = "it may change weights, so upstream's ran in its place"
            self.findings.append(check_skipped(f"{_NAME} of the script's own training_step", reason))
        with self._part("the longest batch"), memory.tracking_peaks(trainer, self._optimizer_bytes) as peaks:
            made = batches.for_training(trainer, self._progress)
            loss = training_step.run(trainer, model, made.typical)  # it leaves gradients, as in accumulation
            training_step.run(trainer, model, made.longest)
            peak_bytes = peaks()
            _, seconds = timed(self._devices, lambda: training_step.run(trainer, model, made.typical))
            step_seconds = made.generation_seconds + seconds * trainer.args.gradient_accumulation_steps
            self.findings.append(self._summary(made.longest, peak_bytes, step_seconds, loss))
            self._batches = made

    def _try_junk(self) -> None:
        """Gives junk to the reward functions. Whatever goes wrong with that, the run itself would not meet it."""
        trainer = self._trainer
        if not is_rl(trainer):
            return
        call = self._batches.reward_call if self._batches else None
        if self._context.ranks.any(call is None) or call is None:
            return
        try:
            self.findings += gaming.findings(self._context, trainer, call)
        except Exception as error:
            self.findings.append(check_skipped(gaming.NAME, error))

    def _evaluate(self) -> None:
        """Evaluates one batch of each set, and looks up the metric for the best model."""
        trainer = self._trainer
        given = trainer.eval_dataset
        if given is None:
            return
        datasets = list(given.values()) if isinstance(given, dict) else [given]
        if any(map(is_stream, datasets)) or user_code.overrides(trainer, "evaluate", "get_eval_dataloader"):
            self.findings.append(check_skipped(f"{_NAME} of the evaluation", "it cannot be cut down to one batch"))
            return
        with self._part("one batch of the evaluation"):
            if isinstance(given, dict):
                trainer.eval_dataset = {name: batches.one_of(trainer, rows) for name, rows in given.items()}
            else:
                trainer.eval_dataset = batches.one_of(trainer, given)
            metrics = trainer.evaluate()
            Seams(trainer).current(Seam.BEST)(metrics, None)

    def _summary(self, longest: Any, peak_bytes: dict[str, int], step_seconds: float, loss: float) -> Incident:
        steps = schedule.planned_steps(self._trainer, before_train=True) or 0
        run_seconds = step_seconds * steps
        lengths = faulty_rows.lengths(longest)
        subject = "the longest batch"
        if lengths:
            subject += f" has {row_lengths(lengths)}, and"
        message = (
            f"{subject} ran forward and backward.\n"
            f"Peak memory: {memory.in_words(peak_bytes)}, "
            f"with {sizes.in_words(self._optimizer_bytes)} for the optimizer's state.\n"
            f"A checkpoint: {sizes.in_words(self._checkpoint_bytes)}.\n"
            f"Time: about {timedelta(seconds=round(run_seconds))} for {steps:,} steps of "
            f"{step_seconds:.3g} s, without updates, evaluations and saves."
        )
        has_first_loss = not is_rl(self._trainer)  # advantages add up to 0, whatever the model knows
        if has_first_loss:
            message += f"\nFirst loss: {first_loss.in_words(self._trainer, loss)}"
        return finding(
            "rehearsal",
            message,
            lengths=lengths,
            first_loss=loss if has_first_loss else None,
            chance_loss=first_loss.chance(self._trainer),
            peak_bytes=max(peak_bytes.values()),
            peak_bytes_by_device=peak_bytes,
            optimizer_bytes=self._optimizer_bytes,
            checkpoint_bytes=self._checkpoint_bytes,
            step_seconds=step_seconds,
            run_seconds=run_seconds,
        )

    @contextmanager
    def _part(self, name: str) -> Iterator[None]:
        """Turns an exception in the block into `rehearsal_failed`."""
        self._progress = Progress()
        try:
            yield
        except Exception as error:
            text, traceback = exception_words(error)
            if self._progress.phase in ("generation", "reward functions"):
                name = f"the {self._progress.phase}"
            message = f"{name} raised {text}\nThe run would meet this too. Mend it before you start the job."
            self.findings.append(finding("rehearsal_failed", message, part=name, exception=text, traceback=traceback))
