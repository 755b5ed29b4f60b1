"""Which rows of a stored dataset upstream's loop is certain to get to.

Nothing here reads a row, or moves a generator that the run draws from.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import SequentialSampler
from transformers import EarlyStoppingCallback
from transformers.trainer_utils import has_length

from .. import user_code
from ..kinds import Trainer
from ..versions import EVALUATES_LAST_STEP, RESUMES_IN_OWN_ORDER
from . import schedule, training_loop

_IN_A_STEP = ("on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_optimizer_step", "on_step_end")
_AFTER_A_STEP = ("_maybe_log_save_evaluate", "log", "_save_checkpoint", "save_model", "_save")


def trains_on_any(trainer: Trainer, rows: Any, before_train: bool) -> bool:
    """Whether one of these rows of the training set is certain to be in a step."""
    total, size = len(trainer.train_dataset), _together(trainer, training_loop.batch_size(trainer))
    end, sampler = _end_of_pass(trainer, total, size), None
    left, per_step = _steps_left(trainer, before_train), size * trainer.args.gradient_accumulation_steps
    steps = certain_steps(trainer, before_train)
    for epoch, first, last in _stretches(trainer, steps or left[:1]):
        places = range(first * per_step, min(last * per_step, end))
        places = places if steps else places[:size]  # nothing can stop the loop before its first batch
        if len(rows) + len(places) > total:  # in any order
            return True
        sampler = sampler or _training_sampler(trainer, before_train)
        if (RESUMES_IN_OWN_ORDER or not (first and epoch)) and _holds_any(sampler, epoch, places, rows):
            return True
    return False


def evaluates_any(trainer: Trainer, dataset: Any, rows: Any, before_train: bool) -> bool:
    """Whether one of these rows of an evaluation set is certain to be evaluated in `train()`."""
    due = _next_evaluation(trainer, _steps_left(trainer, before_train))
    if not trainer.args.eval_on_start and due > certain_steps(trainer, before_train).stop:
        return False
    places = range(_end_of_pass(trainer, len(dataset), _together(trainer, trainer.args.eval_batch_size)))
    if len(rows) + len(places) > len(dataset):
        return True
    return _holds_any(trainer._get_eval_sampler(dataset) or SequentialSampler(dataset), 0, places, rows)


def certain_steps(trainer: Trainer, before_train: bool = False) -> range:
    """The planned steps up to the first turn of code that may stop the run, cut an epoch short or resize the model."""
    left, control = _steps_left(trainer, before_train), trainer.control
    is_stopping = not before_train and (control.should_training_stop or control.should_epoch_stop)
    has_callback = user_code.has_callback(trainer, *_IN_A_STEP, "on_log", "on_save")
    if is_stopping or has_callback or user_code.overrides(trainer, *_AFTER_A_STEP):
        return left[:0]
    ends: list[float] = [left.stop]
    if user_code.has_callback(trainer, "on_epoch_begin", "on_epoch_end") and has_length(trainer.train_dataset):
        ends.append(_rounded_up(left.start + 1, _steps_per_epoch(trainer)))
    if _hears_of_evaluations(trainer):
        ends.append(left.start if trainer.args.eval_on_start else _next_evaluation(trainer, left))
    return range(left.start, int(min(ends)))


def _hears_of_evaluations(trainer: Trainer) -> bool:
    return (
        any(isinstance(each, EarlyStoppingCallback) for each in trainer.callback_handler.callbacks)
        or user_code.has_callback(trainer, "on_prediction_step", "on_evaluate")
        or user_code.overrides(trainer, "compute_metrics", "_evaluate")
        or trainer.hp_search_backend is not None  # a search may prune the trial
    )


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


def _next_evaluation(trainer: Trainer, steps: range) -> float:
    """The first of these steps after which the loop evaluates; infinite if there is none."""
    args = trainer.args
    if args.eval_strategy == "no" or not steps:
        return math.inf
    if args.eval_strategy == "epoch":  # a stream's first may last the whole run
        every = _steps_per_epoch(trainer) if has_length(trainer.train_dataset) else steps.stop
        delay, at_the_end = args.eval_delay * every, True
    else:
        interval = args.eval_steps or 1
        every = math.ceil(interval * steps.stop if interval < 1 else interval)
        delay, at_the_end = args.eval_delay, EVALUATES_LAST_STEP
    due = _rounded_up(max(steps.start + 1, delay), every)
    if due <= steps.stop:
        return due
    return steps.stop if at_the_end and delay <= steps.stop else math.inf


def _rounded_up(step: float, every: int) -> int:
    return math.ceil(step / every) * every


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
