"""Whether the rollouts of GRPO or RLOO give the run anything to learn from, by the rules in `curves/rollouts.py`."""

from typing import Any

from ...curves.rollouts import Rollout, RolloutHealth
from ...incidents import Incident, defaults
from ...upstream.kinds import is_rl
from ...upstream.transformers.seams import Seams
from ..base import Check, Run


class Rollouts(Check):
    name = "The check of the rollouts"
    codes = defaults("no_reward_signal", "completions_truncated")

    def on_start(self, run: Run, seams: Seams) -> None:
        trainer, self._seen, self._rules = run.trainer, False, None
        if is_rl(trainer):
            self._rules = RolloutHealth(trainer.args.max_completion_length, trainer.args.mask_truncated_completions)

    def on_rollout(self, run: Run, rollout: Rollout) -> list[Incident]:
        self._seen = True
        return self._rules.observe(run.steps_done + 1, rollout) if self._rules else []

    def on_end(self, run: Run) -> list[Incident]:
        return self._rules.finish(run.steps_done) if self._rules and self._seen else []

    def state_dict(self) -> dict[str, Any] | None:
        return self._rules.state() if self._rules else None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._rules:
            self._rules.restore(state)
