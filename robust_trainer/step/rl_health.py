"""Feeds a training run's rollouts to the logs and to the rules in `rollouts.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..context import Context
from ..upstream.seams import Seams
from .meter import Share
from .rewards import Rewards
from .rollouts import RolloutHealth
from .spikes import ORDINARY_RL_NORM


class RlHealth:
    """Watches the rewards of GRPO or RLOO during training. `rollouts` counts those made so far."""

    def __init__(self, context: Context, seams: Seams) -> None:
        args = context.trainer.args
        self.rules = RolloutHealth(args.max_completion_length, args.mask_truncated_completions)
        self.rollouts = 0
        self._has_signal = True
        self._context = context
        self._rewards = Rewards(context)
        seams.around("rewards", self._score)

    def riders(self) -> list[torch.Tensor]:
        """Two counts for each new rollout, to be read with the step's tally."""
        return [count for each in self._rewards.pending for count in (each.fault_count(), each.with_signal)]

    def judge(self, riders: list[list[float]], bad_rewards: Share, step: int) -> None:
        """Takes the riders as every rank sent them."""
        context = self._context
        pending, self._rewards.pending = self._rewards.pending, []
        for index, rollout in enumerate(pending):
            faults = sum(each[2 * index] for each in riders)
            completions = len(rollout.raw) * context.ranks.world
            bad_rewards.add(faults, completions)
            if faults:
                context.post(rollout.incidents(context.trainer.reward_func_names), step)
                context.deliver()
            truncated = None if rollout.truncated is None else rollout.truncated * completions
            with_signal = riders[0][2 * index + 1]
            self._has_signal = with_signal > 0
            context.journal.record_all(self.rules.observe(step, rollout.groups, with_signal, completions, truncated))

    def telling(self, norm: float) -> float | None:
        """`norm`, unless it is only the KL term's. Such steps would make those that teach look like spikes."""
        return norm if self._has_signal or norm > ORDINARY_RL_NORM else None

    def _score(self, call: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        if not self._context.trainer.model.training:  # an evaluation keeps its own count
            return call(*args, **kwargs)
        self.rollouts += 1
        return self._rewards.score(call, *args, **kwargs)
