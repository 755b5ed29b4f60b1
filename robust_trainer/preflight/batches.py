"""Chooses and makes the batches of a rehearsal."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset

from ..data.expectations import token_table
from ..data.sample import spread
from ..guard.context import Progress
from ..probes.batches import batch_maker
from ..step import pieces
from ..upstream import engines
from ..upstream.kinds import RlTrainer, Trainer, is_rl
from ..upstream.transformers.seams import Seam, Seams
from ..upstream.trl import batch_formats, rl
from .trial import timed

_MEASURED_ROWS = 256  # among which the longest are sought, if their tokens are not stored


class Batches(NamedTuple):
    """Two micro-batches on the device, and the seconds that a step spends on generating its own."""

    longest: Any
    typical: Any
    generation_seconds: float = 0.0


def for_training(trainer: Trainer, progress: Progress) -> Batches:
    """The longest micro-batch and a typical one. `progress` is told when generation and the rewards run."""
    if is_rl(trainer):
        return _generated(trainer, progress)
    size = trainer.args.train_batch_size
    longest_rows = _longest_rows(trainer, size)
    with batch_maker(trainer) as collate:
        longest = collate(longest_rows)
        typical = collate(spread(len(trainer.train_dataset), size))
    return Batches(longest=_prepared(trainer, longest), typical=_prepared(trainer, typical))


def one_of(trainer: Trainer, dataset: Any) -> Any:
    """As many rows of an evaluation set as make one batch on each rank."""
    rows = trainer.args.eval_batch_size * trainer.args.world_size
    if is_rl(trainer):
        rows = math.ceil(rows / rl.group_size(trainer))
    numbers = spread(len(dataset), rows)
    if isinstance(dataset, Dataset):
        return dataset.select(numbers, keep_in_memory=True)
    return torch.utils.data.Subset(dataset, numbers)


def _generated(trainer: RlTrainer, progress: Progress) -> Batches:
    """Generates for the longest prompts, which calls each reward function once."""

    def score(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with progress.doing("reward functions"):
            return call(*args, **kwargs)

    args: Any = trainer.args
    completions = args.train_batch_size * args.steps_per_generation
    group_size = trainer.num_generations
    prompts = _longest_rows(trainer, math.ceil(completions / group_size))
    with batch_maker(trainer) as collate:
        rows = collate([prompts[number // group_size % len(prompts)] for number in range(completions)])
    with Seams(trainer) as seams, progress.doing("generation"):
        seams.wrap(trainer, Seam.REWARDS.value, score)
        batch, seconds = timed(engines.devices(trainer), lambda: _prepared(trainer, rows))
    return Batches(
        longest=batch_formats.at_full_length(batch, args.max_completion_length),
        typical=batch,
        generation_seconds=seconds * args.gradient_accumulation_steps / rl.batches_a_rollout(trainer),
    )


def _prepared(trainer: Trainer, batch: Any) -> Any:
    """Moves a batch to the device as the trainer does. GRPO and RLOO also generate and score there."""
    return Seams(trainer).current(Seam.PREPARE)(batch)


def _longest_rows(trainer: Trainer, count: int) -> list[int]:
    """The numbers of the longest rows: of all rows if their tokens are stored, and else of a sample."""
    dataset = trainer.train_dataset
    if (table := token_table(dataset)) is not None:
        return list(np.argsort(-table.lengths(), kind="stable")[:count].tolist())
    with batch_maker(trainer) as collate:
        batches = ((number, collate([number])) for number in spread(len(dataset), max(_MEASURED_ROWS, count)))
        measured = {number: pieces.size(batch) or len(str(batch)) for number, batch in batches}
    return sorted(measured, key=measured.__getitem__, reverse=True)[:count]
