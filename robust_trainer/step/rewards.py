"""Repairs infinite rewards, and counts what GRPO's and RLOO's reward functions returned.

The counts stay on the device until the step's one host sync reads them.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..curves.rollouts import Rollout
from ..data.search import RowSearch
from ..guard.context import Context
from ..incidents import Incident, shorten
from ..messages import steps as messages
from ..upstream.kinds import RlTrainer, is_rl
from ..upstream.torch.tensors import edit_counts
from ..upstream.transformers.seams import Args, Argument, Kwargs, Seam, Seams
from ..upstream.trl import rl
from .metrics import Meter
from .nan_source import blame

_ROUNDING = 1e-6  # totals that differ by less than this share of their size are the same reward


def repair(rewards: torch.Tensor, group_size: int) -> torch.Tensor:
    """Replaces -Inf by the function's lowest finite reward in the group and +Inf by its highest, or by NaN if none.

    `rewards` has a row a completion and a column a function. NaN is how TRL holds `None`. Finite values stay exact.
    """
    groups = rewards.reshape(-1, group_size, rewards.shape[1])
    lowest = groups.nan_to_num(math.inf, math.inf, math.inf).amin(1, keepdim=True)
    highest = groups.nan_to_num(-math.inf, -math.inf, -math.inf).amax(1, keepdim=True)
    repaired = torch.where(groups.isneginf(), lowest, torch.where(groups.isposinf(), highest, groups))
    return repaired.nan_to_num(math.nan, math.nan, math.nan).reshape_as(rewards)


def groups_with_signal(rewards: torch.Tensor, weights: torch.Tensor, group_size: int) -> torch.Tensor:
    """How many groups hold completions whose total rewards differ. Advantages would not do: rounding makes some."""
    totals = (rewards * weights).nansum(1).masked_fill(rewards.isnan().all(1), math.nan).view(-1, group_size)
    lowest, highest = totals.nan_to_num(math.inf).amin(1), totals.nan_to_num(-math.inf).amax(1)
    return (highest - lowest > _ROUNDING * highest.abs()).sum()


@dataclass
class Scored:
    """One call of the reward functions.

    Attributes:
        raw: This rank's rewards before the repair.
        faulty: Which of them were NaN or Inf, as opposed to finite or `None`.
        completions: This rank's, like the dataset's `rows` that they answer.
        names: Of the functions.
        groups: Over all ranks, like `with_signal` and `truncated`.
    """

    raw: torch.Tensor
    faulty: torch.Tensor
    completions: list[Any]
    rows: list[Any]
    names: list[str]
    groups: int
    with_signal: torch.Tensor
    truncated: float | None

    def fault_count(self) -> torch.Tensor:
        return self.faulty.any(1).sum()

    def incidents(self, search: RowSearch | None) -> Iterator[Incident]:
        """One `non_finite_reward` for each function that failed on this rank. An evaluation has no `search`."""
        for name, values, faulty in zip(self.names, self.raw.T.tolist(), self.faulty.T.tolist(), strict=True):
            if rows := [row for row, bad in enumerate(faulty) if bad]:
                value, text, count = values[rows[0]], shorten(_text(self.completions[rows[0]])), len(rows)
                found = messages.non_finite_reward(
                    function=name, value=value, completion=text, count=count, completions=len(values)
                )
                if search is not None:
                    guilty = [self.rows[row] for row in rows]
                    found = blame(functools.partial(search.of_prompts, guilty)).added_to(found)
                yield found


class Rewards:
    """Repairs the rewards of training and of evaluations, and hands each scored rollout to whichever is under way."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lists: list[list[Scored]] = []
        self._weights: tuple[object, torch.Tensor] | None = None

    @contextmanager
    def collected(self) -> Iterator[list[Scored]]:
        """A list that gets the rollouts scored in the block. Those of an inner block go to its list alone."""
        trainer = self._context.trainer
        with Seams(trainer) as seams:
            if is_rl(trainer) and not self._lists:
                seams.around(Seam.REWARDS, functools.partial(self._score, trainer))
            self._lists.append([])
            seams.callback(self._lists.pop)
            yield self._lists[-1]

    def _score(self, trainer: RlTrainer, call: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        functions = trainer.reward_funcs
        nones: list[list[int]] = [[] for _ in functions]
        trainer.reward_funcs = [_noting_nones(*pair) for pair in zip(functions, nones, strict=True)]
        try:
            with self._context.progress.doing("reward functions"):
                gathered = call(*args, **kwargs)
        finally:
            trainer.reward_funcs = functions
        with self._context.checks.optional("The check of the rewards"):  # a subclass may score in a shape of its own
            gathered = self._inspect(trainer, gathered, args, kwargs, nones)
        return gathered

    def _inspect(
        self, trainer: RlTrainer, gathered: torch.Tensor, args: Args, kwargs: Kwargs, nones: list[list[int]]
    ) -> torch.Tensor:
        completions, inputs = Argument.COMPLETIONS.of(args, kwargs), Argument.SCORED_ROWS.of(args, kwargs)
        raw = gathered.narrow(0, trainer.accelerator.process_index * len(completions), len(completions))
        faulty = raw.isfinite().logical_not_()
        for column, rows in enumerate(nones):
            for row in rows:
                faulty[row, column].fill_(False)
        # A copy to the device is a sync, so one is made only when a schedule has changed the weights.
        edition = id(trainer.reward_weights), edit_counts([trainer.reward_weights])
        if self._weights is None or self._weights[0] != edition:
            self._weights = edition, trainer.reward_weights.to(gathered.device)
        size, names = rl.group_size(trainer), trainer.reward_func_names
        rewards = repair(gathered, size)
        with_signal = groups_with_signal(rewards, self._weights[1], size)
        groups, truncated = len(rewards) // size, rl.truncated_share(trainer)
        self._lists[-1].append(Scored(raw, faulty, completions, inputs, names, groups, with_signal, truncated))
        return rewards


class RolloutCounter:
    """Takes the rollouts of training to the logs and to the checks.

    Attributes:
        latest: The number of the latest rollout; `None` if there has been none.
        has_signal: Whether any of its groups had rewards that differ.
    """

    def __init__(self, context: Context, meter: Meter, scored: list[Scored]) -> None:
        self._context, self._meter, self._scored = context, meter, scored
        self.latest: int | None = None
        self.has_signal = True

    def counts(self) -> list[torch.Tensor]:
        """Two for each new rollout, to be read with the step."""
        return [count for each in self._scored for count in (each.fault_count(), each.with_signal)]

    def take(self, counts: list[list[float]]) -> None:
        """Takes the `counts` as every rank sent them."""
        checks, step = self._context.checks, self._context.steps_done + 1
        for index, scored in enumerate(self._scored):
            faults, with_signal = sum(each[2 * index] for each in counts), counts[0][2 * index + 1]
            completions = len(scored.raw) * len(counts)
            self.latest, self.has_signal = (self.latest or 0) + 1, with_signal > 0
            self._meter.add_rewards(faults, completions)
            truncated = None if scored.truncated is None else scored.truncated * completions
            checks.call("on_rollout", step, Rollout(scored.groups, with_signal, completions, truncated))
            if faults:
                checks.post(scored.incidents(self._context.rows), step)
                checks.exchange()
        self._scored.clear()


def _noting_nones(function: Any, rows: list[int]) -> Any:
    """`function`, noting in `rows` where it returns `None`, which TRL at once makes a NaN like any other."""
    if isinstance(function, nn.Module):
        return function

    def note(rewards: Any) -> list[Any]:
        listed = list(rewards)
        rows.extend(row for row, reward in enumerate(listed) if reward is None)
        return listed

    async def awaited(*args: Any, **kwargs: Any) -> list[Any]:
        return note(await function(*args, **kwargs))

    def called(*args: Any, **kwargs: Any) -> list[Any]:
        return note(function(*args, **kwargs))

    return functools.wraps(function)(awaited if rl.is_async(function) else called)


def _text(completion: Any) -> str:
    if isinstance(completion, list):
        return " ".join(str(message.get("content", "")) for message in completion)
    return str(completion)
