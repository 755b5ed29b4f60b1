"""Chooses and makes the batches of a rehearsal."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


class RewardCall(NamedTuple):
    """The scoring of a rollout: this rank's rows, prompts, completions and their tokens, and all ranks' rewards."""

    arguments: tuple[Any, ...]
    rewards: torch.Tensor


class Batches(NamedTuple):
    """Two micro-batches on the device. In RL, also the seconds that a step spends on generating, and their scoring."""

    longest: Any
    typical: Any
    generation_seconds: float = 0.0
    reward_call: RewardCall | None = None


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


def prompts_a_rollout(trainer: RlTrainer) -> int:
    """How many prompts this rank's share of a rollout has."""
    return math.ceil(_completions_a_rollout(trainer) / trainer.num_generations)


def scored_rollout(trainer: RlTrainer, prompts: list[int]) -> RewardCall:
    """Generates and scores one more rollout, for these rows of the training set."""
    with _reward_calls(trainer, Progress()) as calls:
        Seams(trainer).current(Seam.ROLLOUT)(_rollout_rows(trainer, prompts))
    return calls[-1]


def _generated(trainer: RlTrainer, progress: Progress) -> Batches:
    """Generates for the longest prompts, which calls each reward function once."""
    args: Any = trainer.args
    rows = _rollout_rows(trainer, _longest_rows(trainer, prompts_a_rollout(trainer)))
    with _reward_calls(trainer, progress) as calls, progress.doing("generation"):
        batch, seconds = timed(engines.devices(trainer), lambda: _prepared(trainer, rows))
    return Batches(
        longest=batch_formats.at_full_length(batch, args.max_completion_length),
        typical=batch,
        generation_seconds=seconds * args.gradient_accumulation_steps / rl.batches_a_rollout(trainer),
        reward_call=next(iter(calls), None),
    )


def _completions_a_rollout(trainer: RlTrainer) -> int:
    args: Any = trainer.args
    return int(args.train_batch_size * args.steps_per_generation)


def _rollout_rows(trainer: RlTrainer, prompts: list[int]) -> Any:
    groups = (number // trainer.num_generations for number in range(_completions_a_rollout(trainer)))
    with batch_maker(trainer) as collate:
        return collate([prompts[group % len(prompts)] for group in groups])


@contextmanager
def _reward_calls(trainer: RlTrainer, progress: Progress) -> Iterator[list[RewardCall]]:
    """Yields a list that gets each scoring of the block."""
    calls: list[RewardCall] = []

    def score(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with progress.doing("reward functions"):
            rewards = call(*args, **kwargs)
        calls.append(RewardCall(arguments=args, rewards=rewards))
        return rewards

    with Seams(trainer) as seams:
        seams.wrap(trainer, Seam.REWARDS.value, score)
        yield calls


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
