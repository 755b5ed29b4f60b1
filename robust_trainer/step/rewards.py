"""Repairs infinite rewards, and counts what GRPO's and RLOO's reward functions returned.

The counts stay on the device until the step's one host sync reads them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..context import Context
from ..incidents import Incident, check_skipped, finding, printable, shorten
from ..upstream import rl
from ..upstream.tensors import edit_counts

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
class Rollout:
    """One call of the reward functions.

    Attributes:
        raw: This rank's rewards before the repair.
        faulty: Which of them were NaN or Inf, as opposed to finite or `None`.
        completions: This rank's.
        groups: Over all ranks, like `with_signal` and `truncated`.
    """

    raw: torch.Tensor
    faulty: torch.Tensor
    completions: list[Any]
    groups: int
    with_signal: torch.Tensor
    truncated: float | None

    def fault_count(self) -> torch.Tensor:
        return self.faulty.any(1).sum()

    def incidents(self, names: list[str]) -> list[Incident]:
        """One `non_finite_reward` for each function that failed on this rank."""
        found = []
        for name, values, faulty in zip(names, self.raw.T.tolist(), self.faulty.T.tolist(), strict=True):
            if rows := [row for row, bad in enumerate(faulty) if bad]:
                text = shorten(_text(self.completions[rows[0]]))
                found.append(
                    finding(
                        "non_finite_reward",
                        f"the reward function {name} returned {values[rows[0]]} for {len(rows)} of {len(values)} "
                        f'completions, such as "{printable(text)}".\n'
                        "An infinity counts as the function's lowest or highest finite reward in the group, and NaN "
                        "as None. Return a finite number, or None where the function does not apply.",
                        function=name,
                        value=values[rows[0]],
                        completion=text,
                        completions=len(rows),
                    )
                )
        return found


class Rewards:
    """The `rewards` seam. Each rollout waits in `pending` for whoever logs it."""

    def __init__(self, context: Context) -> None:
        self.pending: list[Rollout] = []
        self._context, self._trainer = context, context.trainer
        self._weights: tuple[object, torch.Tensor] | None = None

    def score(
        self, call: Callable[..., torch.Tensor], inputs: Any, prompts: Any, completions: Any, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        trainer = self._trainer
        functions = trainer.reward_funcs
        nones: list[list[int]] = [[] for _ in functions]
        trainer.reward_funcs = [_noting_nones(*pair) for pair in zip(functions, nones, strict=True)]
        try:
            gathered = call(inputs, prompts, completions, *args, **kwargs)
        finally:
            trainer.reward_funcs = functions
        try:
            return self._inspect(gathered, completions, nones)
        except Exception as error:  # a subclass that scores in a shape of its own, and does so on every rank
            self._context.journal.record(check_skipped("The check of the rewards", error))
            return gathered

    def _device_weights(self, device: torch.device) -> torch.Tensor:
        """A copy to the device is a sync, so one is made only when a schedule has changed the weights."""
        weights = self._trainer.reward_weights
        edition = id(weights), edit_counts([weights])
        if self._weights is None or self._weights[0] != edition:
            self._weights = edition, weights.to(device)
        return self._weights[1]

    def _inspect(self, gathered: torch.Tensor, completions: list[Any], nones: list[list[int]]) -> torch.Tensor:
        trainer = self._trainer
        raw = gathered.narrow(0, trainer.accelerator.process_index * len(completions), len(completions))
        faulty = raw.isfinite().logical_not_()
        for column, rows in enumerate(nones):
            for row in rows:
                faulty[row, column].fill_(False)
        size = rl.group_size(trainer)
        rewards = repair(gathered, size)
        with_signal = groups_with_signal(rewards, self._device_weights(rewards.device), size)
        self.pending.append(
            Rollout(raw, faulty, completions, len(rewards) // size, with_signal, rl.truncated_share(trainer))
        )
        return rewards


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
