"""Runs the hardest parts of a job once, before it is queued, and changes nothing."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from ..data.expectations import is_stored, is_stream
from ..data.sample import spread
from ..data.table import Table
from ..guard.context import Context, Progress
from ..incidents import Incident, check_skipped, exception_words, finding
from ..messages.steps import row_lengths
from ..probes.batches import batch_maker
from ..probes.no_trace import no_trace
from ..runtime.randomness import can_restore_generator
from ..step import faulty_rows, pieces
from ..upstream import engines, user_code
from ..upstream.kinds import Trainer, is_rl
from ..upstream.torch import sizes
from ..upstream.transformers import collation, schedule
from ..upstream.transformers.seams import Seam, Seams
from ..upstream.trl import batch_formats, rl

_NAME, _SAMPLE = "The rehearsal", 256


def rehearse(context: Context) -> list[Incident]:
    """With several ranks, all must call this, because TRL's losses make collectives."""
    trainer = context.trainer
    if reason := _obstacle(context):
        return [check_skipped(_NAME, reason)]
    rehearsal = Rehearsal(context)
    owners = trainer.data_collator, trainer.compute_metrics, *getattr(trainer, "reward_funcs", ())
    with no_trace(trainer.args.device, generators_of=owners, trainer=trainer):
        vars(trainer)["_guard_config"] = replace(context.config, enabled=False)
        rehearsal.train()
        rehearsal.evaluate()
    return rehearsal.found


def _obstacle(context: Context) -> str | None:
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


class Rehearsal:
    def __init__(self, context: Context) -> None:
        self._context, self._trainer, self._device = context, context.trainer, context.ranks.device
        self._optimizer_bytes = sizes.optimizer_bytes(context.trainer)
        self._checkpoint_bytes = sizes.checkpoint_bytes(context.trainer)
        self._progress = Progress()
        self.found: list[Incident] = []

    def train(self) -> None:
        trainer = self._trainer
        trainer.model.train()
        with self._part("the longest batch"), self._peak() as peak:
            longest, typical, seconds = self._rollout() if is_rl(trainer) else self._batches()
            self._pass(typical)  # it warms up, and leaves gradients as an earlier micro-batch would
            self._pass(longest)
            memory = peak()
            seconds += self._timed(lambda: self._pass(typical))[1] * trainer.args.gradient_accumulation_steps
            self.found.append(self._summary(longest, memory, seconds))

    def evaluate(self) -> None:
        trainer, given = self._trainer, self._trainer.eval_dataset
        if given is None:
            return
        sets = list(given.values()) if isinstance(given, dict) else [given]
        if any(map(is_stream, sets)) or user_code.overrides(trainer, "evaluate", "get_eval_dataloader"):
            self.found.append(check_skipped(f"{_NAME} of the evaluation", "it cannot be cut down to one batch"))
            return
        with self._part("one batch of the evaluation"):
            cut = [_one_batch(trainer, each) for each in sets]
            trainer.eval_dataset = dict(zip(given, cut, strict=True)) if isinstance(given, dict) else cut[0]
            metrics = trainer.evaluate()
            trainer._determine_best_metric(metrics, None)

    def _batches(self) -> tuple[Any, Any, float]:
        trainer, count = self._trainer, self._trainer.args.train_batch_size
        longest = _longest_rows(trainer, count)
        with batch_maker(trainer) as collate:
            batches = collate(longest), collate(spread(len(trainer.train_dataset), count))
        return trainer._prepare_inputs(batches[0]), trainer._prepare_inputs(batches[1]), 0.0

    def _rollout(self) -> tuple[Any, Any, float]:
        """Generates for the longest prompts, which calls each reward function once."""
        trainer: Any = self._trainer
        count, group = trainer.args.train_batch_size * trainer.args.steps_per_generation, trainer.num_generations
        prompts = _longest_rows(trainer, -(-count // group))
        with batch_maker(trainer) as collate:
            rows = collate([prompts[at // group % len(prompts)] for at in range(count)])
        with Seams(trainer) as seams, self._progress.doing("generation"):
            seams.wrap(trainer, Seam.REWARDS.value, self._score)
            batch, seconds = self._timed(lambda: trainer._prepare_inputs(rows))
        longest = batch_formats.at_full_length(batch, trainer.args.max_completion_length)
        return longest, batch, seconds * trainer.args.gradient_accumulation_steps / rl.batches_a_rollout(trainer)

    def _score(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._progress.doing("reward functions"):
            return call(*args, **kwargs)

    def _pass(self, batch: Any) -> None:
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

    @contextmanager
    def _peak(self) -> Iterator[Callable[[], int]]:
        """A device that counts its memory really gets the optimizer's state. On any other, the peak is added up."""
        if _counts_memory(self._device):
            module = torch.get_device_module(self._device)
            module.reset_peak_memory_stats(self._device)
            ballast = torch.empty(self._optimizer_bytes, dtype=torch.uint8, device=self._device)
            yield lambda: int(module.max_memory_allocated(self._device))
            del ballast
            return
        weights, kept, most = list(self._trainer.model.parameters()), dict[int, int](), 0
        own = {each.untyped_storage().data_ptr() for each in weights if type(each) is torch.nn.Parameter}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            if type(tensor) is torch.Tensor and (storage := tensor.untyped_storage()).data_ptr() not in own:
                kept[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        def use(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal most
            most = max(most, sum(kept.values()))
            kept.clear()
            return tensor

        fixed = sizes.bytes_of([*weights, *sizes.trained(self._trainer)]) + self._optimizer_bytes
        with torch.autograd.graph.saved_tensors_hooks(note, use):
            yield lambda: fixed + most

    def _summary(self, longest: Any, memory: int, seconds: float) -> Incident:
        steps, lengths = schedule.planned_steps(self._trainer, before_train=True), faulty_rows.lengths(longest)
        message = (
            f"the longest batch{f' has {row_lengths(lengths)}, and' * bool(lengths)} ran forward and "
            f"backward.\nPeak memory: {'about ' * (not _counts_memory(self._device))}{sizes.in_words(memory)}, with "
            f"{sizes.in_words(self._optimizer_bytes)} for the optimizer's state.\n"
            f"A checkpoint: {sizes.in_words(self._checkpoint_bytes)}.\n"
            f"Time: about {timedelta(seconds=round(seconds * (steps or 0)))} for {steps or 0:,} steps of "
            f"{seconds:.3g} s, without updates, evaluations and saves."
        )
        return finding(
            "rehearsal",
            message,
            lengths=lengths,
            peak_bytes=memory,
            optimizer_bytes=self._optimizer_bytes,
            checkpoint_bytes=self._checkpoint_bytes,
            step_seconds=seconds,
            run_seconds=seconds * (steps or 0),
        )

    @contextmanager
    def _part(self, name: str) -> Iterator[None]:
        self._progress = Progress()
        try:
            yield
        except Exception as error:
            text, traceback = exception_words(error)
            phase = self._progress.phase
            where = f"the {phase}" if phase in ("generation", "reward functions") else name
            message = f"{where} raised {text}\nThe run would meet this too. Mend it before you start the job."
            self.found.append(finding("rehearsal_failed", message, part=where, exception=text, traceback=traceback))


def _counts_memory(device: torch.device) -> bool:
    """Whether the backend keeps a peak of its memory, as CUDA does. The CPU and MPS do not."""
    module = torch.get_device_module(device)
    return hasattr(module, "max_memory_allocated") and hasattr(module, "reset_peak_memory_stats")


def _longest_rows(trainer: Trainer, count: int) -> list[int]:
    """Of all rows if their tokens are stored, and else of a sample."""
    dataset = trainer.train_dataset
    if is_stored(dataset) and "input_ids" in (table := Table(dataset)).types:
        return list(np.argsort(-table.lengths(), kind="stable")[:count].tolist())
    with batch_maker(trainer) as collate:
        batches = ((number, collate([number])) for number in spread(len(dataset), max(_SAMPLE, count)))
        measured = {number: pieces.size(batch) or len(str(batch)) for number, batch in batches}
    return sorted(measured, key=measured.__getitem__, reverse=True)[:count]


def _one_batch(trainer: Trainer, dataset: Any) -> Any:
    rows = trainer.args.eval_batch_size * trainer.args.world_size
    rows = -(-rows // rl.group_size(trainer)) if is_rl(trainer) else rows
    numbers = spread(len(dataset), rows)
    if isinstance(dataset, Dataset):
        return dataset.select(numbers, keep_in_memory=True)
    return torch.utils.data.Subset(dataset, numbers)
