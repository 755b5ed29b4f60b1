"""Which rows of a stored dataset upstream's loop will get to, if it takes all the steps that it has planned.

Nothing here reads a row, or moves a generator that the run draws from.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import SequentialSampler
from transformers.trainer_utils import has_length

from . import schedule, training_loop
from .kinds import Trainer
from .versions import EVALUATES_LAST_STEP, RESUMES_IN_OWN_ORDER


def trains_on_any(trainer: Trainer, rows: Any, before_train: bool) -> bool:
    """Whether one of these rows of the training set is certain to be in a step."""
    total, size = len(trainer.train_dataset), _together(trainer, training_loop.batch_size(trainer))
    end, sampler = _end_of_pass(trainer, total, size), None
    for epoch, first, last in _stretches(trainer, _steps_left(trainer, before_train)):
        per_step = size * trainer.args.gradient_accumulation_steps
        places = range(first * per_step, min(last * per_step, end))
        if len(rows) + len(places) > total:  # in any order
            return True
        sampler = sampler or _training_sampler(trainer, before_train)
        if (RESUMES_IN_OWN_ORDER or not (first and epoch)) and _holds_any(sampler, epoch, places, rows):
            return True
    return False


def evaluates_any(trainer: Trainer, dataset: Any, rows: Any, before_train: bool) -> bool:
    """Whether one of these rows of an evaluation set is certain to be evaluated in `train()`."""
    if not trainer.args.eval_on_start and not _evaluation_is_due(trainer, _steps_left(trainer, before_train)):
        return False
    places = range(_end_of_pass(trainer, len(dataset), _together(trainer, trainer.args.eval_batch_size)))
    if len(rows) + len(places) > len(dataset):
        return True
    return _holds_any(trainer._get_eval_sampler(dataset) or SequentialSampler(dataset), 0, places, rows)


def _steps_left(trainer: Trainer, before_train: bool) -> range:
    return range(0 if before_train else trainer.state.global_step, schedule.planned_steps(trainer, before_train) or 0)


def _together(trainer: Trainer, batch_size: int) -> int:
    """The rows that all ranks take at a time."""
    return batch_size * (1 if trainer.accelerator.split_batches else training_loop.data_parallel_size(trainer))


def _end_of_pass(trainer: Trainer, rows: int, size: int) -> int:
    return rows - rows % size if trainer.args.dataloader_drop_last else rows


def _steps_per_epoch(trainer: Trainer) -> int:
    size = _together(trainer, training_loop.batch_size(trainer))
    rows = _end_of_pass(trainer, len(trainer.train_dataset), size)
    return max(math.ceil(rows / (size * trainer.args.gradient_accumulation_steps)), 1)


def _stretches(trainer: Trainer, steps: range) -> Iterator[tuple[int, int, int]]:
    """Each epoch to come, with the number of its steps that are done when it begins, and when it ends."""
    per_epoch, left = _steps_per_epoch(trainer), len(steps)
    epoch, first = divmod(steps.start, per_epoch)
    first = 0 if trainer.args.ignore_data_skip else first
    while left > 0:
        yield epoch, first, min(first + left, per_epoch)
        epoch, first, left = epoch + 1, 0, left - (per_epoch - first)


def _evaluation_is_due(trainer: Trainer, steps: range) -> bool:
    args = trainer.args
    if args.eval_strategy == "epoch":
        has_epochs = has_length(trainer.train_dataset)  # a stream's first may last the whole run
        return args.eval_delay <= (steps.stop / _steps_per_epoch(trainer) if has_epochs else 1) and bool(steps)
    every = args.eval_steps or 1
    every = math.ceil(every * steps.stop if every < 1 else every) or 1
    last = steps.stop if EVALUATES_LAST_STEP else steps.stop - steps.stop % every
    return args.eval_strategy == "steps" and last > steps.start and last >= args.eval_delay


def _training_sampler(trainer: Trainer, before_train: bool) -> Any:
    loader: Any = trainer.get_train_dataloader() if before_train else trainer.callback_handler.train_dataloader
    batches = loader.batch_sampler
    return getattr(getattr(batches, "batch_sampler", batches), "sampler", batches)  # inside this rank's shard


def _holds_any(sampler: Any, epoch: int, places: range, rows: Any) -> bool:
    """Whether `sampler` is known to put one of `rows` at these places. Others draw from the global generator."""
    if type(sampler) is SequentialSampler:
        return bool(np.any((rows >= places.start) & (rows < places.stop)))
    if type(sampler) is not SeedableRandomSampler:
        return False
    twin = copy.copy(sampler)
    twin.generator = None
    twin.set_epoch(epoch)
    return bool(np.isin(np.fromiter(twin, np.int64, places.stop)[places.start :], rows).any())
