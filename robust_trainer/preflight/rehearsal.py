"""Runs the hardest parts of a job once, before it is queued, and changes nothing."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset

from ..data.expectations import is_stream, token_table
from ..data.sample import spread
from ..guard.context import Context, Progress
from ..incidents import Incident, finding
from ..messages.check_skipped import check_skipped
from ..messages.steps import row_lengths
from ..probes.batches import batch_maker
from ..probes.no_trace import no_trace
from ..runtime.randomness import can_restore_generator
from ..runtime.text import exception_words
from ..step import faulty_rows, pieces
from ..upstream import engines, user_code
from ..upstream.kinds import Trainer, is_rl
from ..upstream.torch import sizes
from ..upstream.transformers import collation, schedule
from ..upstream.transformers.seams import Seam, Seams
from ..upstream.trl import batch_formats, rl
from . import memory

_NAME = "The rehearsal"
_MEASURED_ROWS = 256  # among which the longest are sought, if their tokens are not stored


def rehearse(context: Context) -> list[Incident]:
    """Runs the longest batch and one batch of the evaluation, and returns what that has shown.

    With several ranks, all must call this, because TRL's losses make collectives.
    """
    trainer = context.trainer
    if reason := _why_impossible(context):
        return [check_skipped(_NAME, reason)]
    rehearsal = _Rehearsal(context)
    owners = trainer.data_collator, trainer.compute_metrics, *getattr(trainer, "reward_funcs", ())
    with no_trace(trainer.args.device, generators_of=owners, trainer=trainer):
        vars(trainer)["_guard_config"] = replace(context.config, enabled=False)
        rehearsal.train()
        rehearsal.evaluate()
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


class _Batches(NamedTuple):
    """Two micro-batches on the device, and the seconds that a step spends on generating its own."""

    longest: Any
    typical: Any
    generation_seconds: float = 0.0


class _Rehearsal:
    """The parts of a rehearsal. An exception in one becomes a finding, and the next part still runs."""

    def __init__(self, context: Context) -> None:
        self.findings: list[Incident] = []
        self._trainer = context.trainer
        self._device = context.ranks.device
        self._optimizer_bytes = sizes.optimizer_bytes(context.trainer)
        self._checkpoint_bytes = sizes.checkpoint_bytes(context.trainer)
        self._progress = Progress()

    def train(self) -> None:
        """Runs the longest batch for the peak of the memory, and a typical one for the time."""
        trainer = self._trainer
        trainer.model.train()
        with (
            self._part("the longest batch"),
            memory.tracking_peak(trainer, self._device, self._optimizer_bytes) as peak,
        ):
            batches = self._generated_batches() if is_rl(trainer) else self._stored_batches()
            self._run_passes(batches.typical)  # it warms up, and leaves gradients as an earlier micro-batch would
            self._run_passes(batches.longest)
            peak_bytes = peak()
            _, seconds = self._timed(lambda: self._run_passes(batches.typical))
            step_seconds = batches.generation_seconds + seconds * trainer.args.gradient_accumulation_steps
            self.findings.append(self._summary(batches.longest, peak_bytes, step_seconds))

    def evaluate(self) -> None:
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
                trainer.eval_dataset = {name: _one_batch(trainer, dataset) for name, dataset in given.items()}
            else:
                trainer.eval_dataset = _one_batch(trainer, given)
            metrics = trainer.evaluate()
            Seams(trainer).current(Seam.BEST)(metrics, None)

    def _stored_batches(self) -> _Batches:
        trainer = self._trainer
        size = trainer.args.train_batch_size
        longest_rows = _longest_rows(trainer, size)
        with batch_maker(trainer) as collate:
            longest = collate(longest_rows)
            typical = collate(spread(len(trainer.train_dataset), size))
        return _Batches(longest=self._prepare(longest), typical=self._prepare(typical))

    def _generated_batches(self) -> _Batches:
        """Generates for the longest prompts, which calls each reward function once."""
        trainer: Any = self._trainer
        completions = trainer.args.train_batch_size * trainer.args.steps_per_generation
        group_size = trainer.num_generations
        prompts = _longest_rows(trainer, math.ceil(completions / group_size))
        with batch_maker(trainer) as collate:
            rows = collate([prompts[number // group_size % len(prompts)] for number in range(completions)])
        with Seams(trainer) as seams, self._progress.doing("generation"):
            seams.wrap(trainer, Seam.REWARDS.value, self._score)
            batch, seconds = self._timed(lambda: self._prepare(rows))
        return _Batches(
            longest=batch_formats.at_full_length(batch, trainer.args.max_completion_length),
            typical=batch,
            generation_seconds=seconds * trainer.args.gradient_accumulation_steps / rl.batches_a_rollout(trainer),
        )

    def _prepare(self, batch: Any) -> Any:
        """Moves a batch to the device as the trainer does. GRPO and RLOO also generate and score there."""
        return Seams(self._trainer).current(Seam.PREPARE)(batch)

    def _score(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._progress.doing("reward functions"):
            return call(*args, **kwargs)

    def _run_passes(self, batch: Any) -> None:
        trainer = self._trainer
        with trainer.accelerator.autocast():
            loss: Any = trainer.compute_loss(trainer.model, dict(batch))
        loss.mean().backward()

    def _timed(self, work: Callable[[], Any]) -> tuple[Any, float]:
        self._wait_for_device()
        start = time.perf_counter()
        result = work()
        self._wait_for_device()
        return result, time.perf_counter() - start

    def _wait_for_device(self) -> None:
        """A read comes after all the work that is queued, on any backend."""
        torch.zeros((), device=self._device).item()

    def _summary(self, longest: Any, peak_bytes: int, step_seconds: float) -> Incident:
        steps = schedule.planned_steps(self._trainer, before_train=True) or 0
        run_seconds = step_seconds * steps
        lengths = faulty_rows.lengths(longest)
        subject = "the longest batch"
        if lengths:
            subject += f" has {row_lengths(lengths)}, and"
        peak = sizes.in_words(peak_bytes)
        if not memory.is_measured(self._device):
            peak = f"about {peak}"
        message = (
            f"{subject} ran forward and backward.\n"
            f"Peak memory: {peak}, with {sizes.in_words(self._optimizer_bytes)} for the optimizer's state.\n"
            f"A checkpoint: {sizes.in_words(self._checkpoint_bytes)}.\n"
            f"Time: about {timedelta(seconds=round(run_seconds))} for {steps:,} steps of "
            f"{step_seconds:.3g} s, without updates, evaluations and saves."
        )
        return finding(
            "rehearsal",
            message,
            lengths=lengths,
            peak_bytes=peak_bytes,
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


def _longest_rows(trainer: Trainer, count: int) -> list[int]:
    """The numbers of the longest rows: of all rows if their tokens are stored, and else of a sample."""
    dataset = trainer.train_dataset
    if (table := token_table(dataset)) is not None:
        return list(np.argsort(-table.lengths(), kind="stable")[:count].tolist())
    with batch_maker(trainer) as collate:
        batches = ((number, collate([number])) for number in spread(len(dataset), max(_MEASURED_ROWS, count)))
        measured = {number: pieces.size(batch) or len(str(batch)) for number, batch in batches}
    return sorted(measured, key=measured.__getitem__, reverse=True)[:count]


def _one_batch(trainer: Trainer, dataset: Any) -> Any:
    """As many rows of an evaluation set as make one batch on each rank."""
    rows = trainer.args.eval_batch_size * trainer.args.world_size
    if is_rl(trainer):
        rows = math.ceil(rows / rl.group_size(trainer))
    numbers = spread(len(dataset), rows)
    if isinstance(dataset, Dataset):
        return dataset.select(numbers, keep_in_memory=True)
    return torch.utils.data.Subset(dataset, numbers)
