"""Predicts which rows of a stored dataset upstream's loop is certain to read.

Every doubt counts as "not certain": a user's callback may stop the run, and an unknown sampler may pick any rows.
Nothing here reads a row, or moves a generator that the run draws from. `before_train` holds in `check()`, where
the run has yet to begin, and the trainer's state may be that of an earlier one.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import RandomSampler, SequentialSampler
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import has_length

from .. import user_code
from ..kinds import Trainer
from ..versions import EVALUATES_LAST_STEP, RESUMES_IN_OWN_ORDER
from . import early_stopping, schedule, training_loop

_IN_A_STEP = ("on_step_begin", "on_substep_end", "on_pre_optimizer_step", "on_optimizer_step", "on_step_end")
_AFTER_A_STEP = ("_maybe_log_save_evaluate", "log", "_save_checkpoint", "save_model", "_save")


class _EpochPart(NamedTuple):
    """The steps that the run takes in one epoch, counted from that epoch's beginning."""

    epoch: int
    steps: range


def trains_on_any(trainer: Trainer, rows: Any, before_train: bool) -> bool:
    """Whether one of these rows of the training set is certain to be in a step."""
    total = len(trainer.train_dataset)
    batch_rows = _rows_of_all_ranks(trainer, training_loop.batch_size(trainer))
    step_rows = batch_rows * trainer.args.gradient_accumulation_steps
    epoch_rows = _rows_per_epoch(trainer, total, batch_rows)
    certain = certain_steps(trainer, before_train)
    sampler = None
    for epoch, steps in _by_epoch(trainer, certain or _steps_left(trainer, before_train)[:1]):
        places = range(steps.start * step_rows, min(steps.stop * step_rows, epoch_rows))
        if not certain:  # nothing can stop the loop before its first batch
            places = places[:batch_rows]
        if len(rows) + len(places) > total:  # they must overlap, in any order
            return True
        sampler = sampler or _training_sampler(trainer, before_train)
        resumes_within_later_epoch = epoch > 0 and steps.start > 0
        is_order_known = RESUMES_IN_OWN_ORDER or not resumes_within_later_epoch
        if is_order_known and _puts_any_at(sampler, epoch, places, rows):
            return True
    return False


def evaluates_any(trainer: Trainer, dataset: Any, rows: Any, before_train: bool) -> bool:
    """Whether one of these rows of an evaluation set is certain to be evaluated in `train()`."""
    due = _next_evaluation(trainer, _steps_left(trainer, before_train))
    if not trainer.args.eval_on_start and due > certain_steps(trainer, before_train).stop:
        return False
    batch_rows = _rows_of_all_ranks(trainer, trainer.args.eval_batch_size)
    places = range(_rows_per_epoch(trainer, len(dataset), batch_rows))
    if len(rows) + len(places) > len(dataset):
        return True
    sampler = trainer._get_eval_sampler(dataset) or SequentialSampler(dataset)
    return _puts_any_at(sampler, 0, places, rows)


def certain_steps(trainer: Trainer, before_train: bool = False) -> range:
    """The planned steps up to the first turn of code that may stop the run, cut an epoch short or resize the model."""
    left = _steps_left(trainer, before_train)
    control = trainer.control
    is_stopping = not before_train and (control.should_training_stop or control.should_epoch_stop)
    has_callback = user_code.has_callback(trainer, *_IN_A_STEP, "on_log", "on_save")
    if is_stopping or has_callback or user_code.overrides(trainer, *_AFTER_A_STEP):
        return left[:0]
    ends: list[float] = [left.stop]
    if user_code.has_callback(trainer, "on_epoch_begin", "on_epoch_end") and has_length(trainer.train_dataset):
        ends.append(_rounded_up(left.start + 1, _steps_per_epoch(trainer)))
    if _may_stop_at_evaluation(trainer):
        ends.append(left.start if trainer.args.eval_on_start else _next_evaluation(trainer, left))
    return range(left.start, int(min(ends)))


def _may_stop_at_evaluation(trainer: Trainer) -> bool:
    return (
        bool(early_stopping.callbacks(trainer))
        or user_code.has_callback(trainer, "on_prediction_step", "on_evaluate")
        or user_code.overrides(trainer, "compute_metrics", "_evaluate")
        or trainer.hp_search_backend is not None  # a search may prune the trial
    )


def _steps_left(trainer: Trainer, before_train: bool) -> range:
    done = 0 if before_train else trainer.state.global_step
    return range(done, schedule.planned_steps(trainer, before_train) or 0)


def _rows_of_all_ranks(trainer: Trainer, batch_size: int) -> int:
    """The rows that all ranks take at a time."""
    if trainer.accelerator.split_batches:
        return batch_size
    return batch_size * training_loop.data_parallel_size(trainer)


def _rows_per_epoch(trainer: Trainer, rows: int, batch_rows: int) -> int:
    if trainer.args.dataloader_drop_last:
        return rows - rows % batch_rows
    return rows


def _steps_per_epoch(trainer: Trainer) -> int:
    batch_rows = _rows_of_all_ranks(trainer, training_loop.batch_size(trainer))
    rows = _rows_per_epoch(trainer, len(trainer.train_dataset), batch_rows)
    return max(math.ceil(rows / (batch_rows * trainer.args.gradient_accumulation_steps)), 1)


def _by_epoch(trainer: Trainer, steps: range) -> Iterator[_EpochPart]:
    """Divides these steps of the run among its epochs."""
    per_epoch = _steps_per_epoch(trainer)
    epoch, first = divmod(steps.start, per_epoch)
    if trainer.args.ignore_data_skip:
        first = 0
    left = len(steps)
    while left > 0:
        in_epoch = range(first, min(first + left, per_epoch))
        yield _EpochPart(epoch=epoch, steps=in_epoch)
        left -= len(in_epoch)
        epoch += 1
        first = 0


def _next_evaluation(trainer: Trainer, steps: range) -> float:
    """The first of these steps after which the loop evaluates; infinite if there is none."""
    args = trainer.args
    if args.eval_strategy == "no" or not steps:
        return math.inf
    if args.eval_strategy == "epoch":  # a stream's first may last the whole run
        every = _steps_per_epoch(trainer) if has_length(trainer.train_dataset) else steps.stop
        delay = args.eval_delay * every
        at_the_end = True
    else:
        interval = args.eval_steps or 1
        every = math.ceil(interval * steps.stop if interval < 1 else interval)
        delay = args.eval_delay
        at_the_end = EVALUATES_LAST_STEP
    due = _rounded_up(max(steps.start + 1, delay), every)
    if due <= steps.stop:
        return due
    if at_the_end and delay <= steps.stop:
        return steps.stop
    return math.inf


def _rounded_up(step: float, every: int) -> int:
    return math.ceil(step / every) * every


def is_shuffled(trainer: Trainer) -> bool:
    """Whether the loop under way draws its rows at random, so that any few batches are a fair sample."""
    if getattr(trainer.callback_handler.train_dataloader, "batch_sampler", None) is None:
        return False
    return type(_training_sampler(trainer, before_train=False)) in (RandomSampler, SeedableRandomSampler)


def _training_sampler(trainer: Trainer, before_train: bool) -> Any:
    return sampler_of(trainer.get_train_dataloader() if before_train else trainer.callback_handler.train_dataloader)


def sampler_of(loader: Any) -> Any:
    """What decides the order of a loader's rows; `None` if it has nothing of the kind."""
    batches = getattr(loader, "batch_sampler", None)
    unsharded = getattr(batches, "batch_sampler", batches)  # accelerate wraps it in this rank's shard
    return getattr(unsharded, "sampler", batches)


def draws_from_global_generator(sampler: Any) -> bool:
    """Whether it is one of the libraries' samplers that shuffle, and has been given no generator."""
    return type(sampler) in (RandomSampler, LengthGroupedSampler) and sampler.generator is None


def _puts_any_at(sampler: Any, epoch: int, places: range, rows: Any) -> bool:
    """Whether `sampler` is known to put one of `rows` at these places. Others draw from the global generator."""
    if type(sampler) is SequentialSampler:
        return bool(np.any((rows >= places.start) & (rows < places.stop)))
    if type(sampler) is not SeedableRandomSampler:
        return False
    duplicate = copy.copy(sampler)
    duplicate.generator = None
    duplicate.set_epoch(epoch)
    order = np.fromiter(duplicate, np.int64, places.stop)
    return bool(np.isin(order[places.start :], rows).any())
