"""Checks that GRPO's or RLOO's rollouts give something to learn from, by the rules in `curves/rollouts.py`."""

from collections.abc import Iterator
from typing import Any

from ...curves.rollouts import Rollout, RolloutHealth
from ...incidents import Incident, defaults
from ...upstream.kinds import is_rl
from ...upstream.transformers.seams import Seams
from .. import stored_names
from ..base import Check, Run


class Rollouts(Check):
    """Passes each rollout to the rules, and keeps their state in checkpoints."""

    name = stored_names.ROLLOUTS
    codes = defaults("no_reward_signal", "completions_truncated")

    def on_start(self, run: Run, seams: Seams) -> None:
        trainer = run.trainer
        self._has_seen_rollout = False
        self._rules: RolloutHealth | None = None
        if is_rl(trainer):
            self._rules = RolloutHealth(trainer.args.max_completion_length, trainer.args.mask_truncated_completions)

    def on_rollout(self, run: Run, rollout: Rollout) -> Iterator[Incident]:
        self._has_seen_rollout = True
        if self._rules:
            yield from map(run.finding_from, self._rules.observe(run.steps_done + 1, rollout))

    def on_end(self, run: Run) -> Iterator[Incident]:
        if self._rules and self._has_seen_rollout:
            yield from map(run.finding_from, self._rules.finish(run.steps_done))

    def state_dict(self) -> dict[str, Any] | None:
        return self._rules.state() if self._rules else None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._rules:
            self._rules.restore(state)
