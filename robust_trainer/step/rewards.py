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

from ..curves.rollouts import Completion, Rollout
from ..data.search import RowSearch
from ..guard.context import Context
from ..incidents import Incident
from ..messages import steps as messages
from ..runtime.text import shorten
from ..upstream.kinds import RlTrainer, is_rl
from ..upstream.torch.tensors import edit_counts
from ..upstream.transformers.seams import Args, Argument, Kwargs, Seam, Seams
from ..upstream.trl import rl
from . import faulty_rows
from .metrics import Meter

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
    lowest = totals.nan_to_num(math.inf).amin(1)
    highest = totals.nan_to_num(-math.inf).amax(1)
    return (highest - lowest > _ROUNDING * highest.abs()).sum()


@dataclass(frozen=True, kw_only=True)
class ScoredRollout:
    """What one call of the reward functions gave.

    Attributes:
        raw: This rank's rewards before the repair.
        faulty: Which of them were NaN or Inf, as opposed to finite or `None`.
        completions: This rank's, like the dataset's `rows` that they answer.
        functions: The names of the reward functions, which have these `weights`.
        groups: Their number over all ranks, like `groups_with_signal` and `truncated_share`.
    """

    raw: torch.Tensor
    faulty: torch.Tensor
    completions: list[Any]
    rows: list[Any]
    functions: list[str]
    weights: torch.Tensor
    groups: int
    groups_with_signal: torch.Tensor
    truncated_share: float | None

    def fault_count(self) -> torch.Tensor:
        """How many of this rank's completions got a non-finite reward."""
        return self.faulty.any(1).sum()

    def read(self) -> list[Completion]:
        """This rank's completions, less those without a reward or with one that is not finite."""
        totals = (self.raw * self.weights).nansum(1).tolist()
        unusable = (self.faulty.any(1) | self.raw.isnan().all(1)).tolist()
        return [
            Completion(prompt=_text(row.get("prompt", "")), text=_text(completion), reward=total)
            for row, completion, total, is_unusable in zip(self.rows, self.completions, totals, unusable, strict=False)
            if not is_unusable
        ]

    def incidents(self, search: RowSearch | None) -> Iterator[Incident]:
        """One `non_finite_reward` for each function that failed on this rank. An evaluation has no `search`."""
        for function, values, faulty in zip(self.functions, self.raw.T.tolist(), self.faulty.T.tolist(), strict=True):
            failures = [index for index, is_faulty in enumerate(faulty) if is_faulty]
            if not failures:
                continue
            incident = messages.non_finite_reward(
                function=function,
                value=values[failures[0]],
                completion=shorten(_text(self.completions[failures[0]])),
                count=len(failures),
                completions=len(values),
            )
            if search is not None:
                rows = [self.rows[index] for index in failures]
                incident = faulty_rows.find(functools.partial(search.of_prompts, rows)).added_to(incident)
            yield incident


class Rewards:
    """Repairs the rewards of training and of evaluations, and hands each scored rollout to whichever is under way."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._collectors: list[list[ScoredRollout]] = []  # one for each open `collected` block
        self._weights = torch.empty(0)  # the functions' weights, on the rewards' device
        self._weights_version: object = None

    @contextmanager
    def collected(self) -> Iterator[list[ScoredRollout]]:
        """Yields a list that gets the rollouts scored in the block. Those of an inner block go to its list alone."""
        trainer = self._context.trainer
        with Seams(trainer) as seams:
            if is_rl(trainer) and not self._collectors:
                seams.around(Seam.REWARDS, functools.partial(self._score, trainer))
            self._collectors.append([])
            seams.callback(self._collectors.pop)
            yield self._collectors[-1]

    def _score(self, trainer: RlTrainer, call: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        functions = trainer.reward_funcs
        nones: list[list[int]] = [[] for _ in functions]
        trainer.reward_funcs = [_noting_nones(function, rows) for function, rows in zip(functions, nones, strict=True)]
        try:
            with self._context.progress.doing("reward functions"):
                rewards = call(*args, **kwargs)
        finally:
            trainer.reward_funcs = functions
        with self._context.optional("The check of the rewards"):  # a subclass may score in a shape of its own
            rewards = self._collect_and_repair(trainer, rewards, args, kwargs, nones)
        return rewards

    def _collect_and_repair(
        self, trainer: RlTrainer, gathered: torch.Tensor, args: Args, kwargs: Kwargs, nones: list[list[int]]
    ) -> torch.Tensor:
        """Takes the rewards of all ranks. `nones` lists, for each function, where it returned `None` on this one."""
        completions = Argument.COMPLETIONS.of(args, kwargs)
        raw = gathered.narrow(0, trainer.accelerator.process_index * len(completions), len(completions))
        faulty = raw.isfinite().logical_not_()
        for column, rows in enumerate(nones):
            for row in rows:
                faulty[row, column].fill_(False)

        weights = self._weights_on(trainer, gathered.device)
        group_size = rl.group_size(trainer)
        repaired = repair(gathered, group_size)
        rollout = ScoredRollout(
            raw=raw,
            faulty=faulty,
            completions=completions,
            rows=Argument.SCORED_ROWS.of(args, kwargs),
            functions=trainer.reward_func_names,
            weights=weights.clone(),
            groups=len(repaired) // group_size,
            groups_with_signal=groups_with_signal(repaired, weights, group_size),
            truncated_share=rl.truncated_share(trainer),
        )
        self._collectors[-1].append(rollout)
        return repaired

    def _weights_on(self, trainer: RlTrainer, device: torch.device) -> torch.Tensor:
        """A copy to the device is a sync, so one is made only when a schedule has changed the weights."""
        version = (id(trainer.reward_weights), edit_counts([trainer.reward_weights]))
        if version != self._weights_version:
            self._weights = trainer.reward_weights.to(device)
            self._weights_version = version
        return self._weights


class RolloutCounter:
    """Takes the rollouts of training to the logs and to the checks.

    Attributes:
        latest: The number of the latest rollout; `None` if there has been none.
        has_reward_signal: Whether any of its groups had rewards that differ.
    """

    def __init__(self, context: Context, meter: Meter, rollouts: list[ScoredRollout]) -> None:
        self._context = context
        self._meter = meter
        self._rollouts = rollouts
        self.latest: int | None = None
        self.has_reward_signal = True

    def counts(self) -> list[torch.Tensor]:
        """Two counts for each new rollout, to be read with the step: its faults, and its groups with signal."""
        return [count for rollout in self._rollouts for count in (rollout.fault_count(), rollout.groups_with_signal)]

    def take(self, counts_by_rank: list[list[float]]) -> None:
        """Takes those counts as every rank sent them. Every rank must call this."""
        checks = self._context.checks
        step = self._context.steps_done + 1
        for index, rollout in enumerate(self._rollouts):
            faults = sum(counts[2 * index] for counts in counts_by_rank)
            with_signal = counts_by_rank[0][2 * index + 1]  # the same on every rank
            completions = len(rollout.raw) * len(counts_by_rank)
            truncated = None
            if rollout.truncated_share is not None:
                truncated = rollout.truncated_share * completions
            self.latest = (self.latest or 0) + 1
            self.has_reward_signal = with_signal > 0
            self._meter.add_rewards(faults, completions)
            checks.call("on_rollout", step, Rollout(rollout.groups, with_signal, completions, truncated, rollout.read))
            if faults:
                found = [each.at_step(step) for each in rollout.incidents(self._context.rows)]
                self._context.journal.record(*found, local=True)
                checks.exchange()
        self._rollouts.clear()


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
