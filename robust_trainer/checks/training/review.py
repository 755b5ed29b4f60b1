"""Reads the run's own log by the rules in `curves/verdicts.py`: now and then while it trains, and at its end."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...curves import verdicts
from ...curves.facts import Facts
from ...incidents import Incident, defaults
from ...upstream import engines
from ...upstream.kinds import is_rl
from ...upstream.transformers.seams import Seams
from ...upstream.trl import rl
from ..base import Check, Run

_FIRST_REVIEW, _GROWTH = 20, 1.5  # so all the reviews of a run together read its log three times
_LEAST_PATIENCE, _PATIENCE_SHARE, _MOST_PATIENCE = 50, 0.25, 200  # steps, or this share of the planned ones


class Review(Check):
    name = "The review of the curves"
    codes = defaults(
        "loss_misscaled",
        "no_reward_signal",
        "not_learning",
        "overfitting",
        "policy_collapsed",
        "reward_function_dead",
        "rollout_mismatch",
    )

    def on_start(self, run: Run, seams: Seams) -> None:
        self._due: float = _FIRST_REVIEW
        self._standing: dict[verdicts.Rule, int] = {}
        self._done: set[verdicts.Rule] = set()

    def on_log(self, run: Run, logs: Mapping[str, Any]) -> Iterator[Incident] | None:
        if run.steps_done < self._due or run.steps_done >= run.trainer.state.max_steps:
            return None
        self._due = run.steps_done * _GROWTH
        return self._review(run, has_ended=False)

    def on_end(self, run: Run) -> Iterator[Incident]:
        return self._review(run, has_ended=True)

    def _review(self, run: Run, has_ended: bool) -> Iterator[Incident]:
        if run.rank:  # all ranks log the same
            return
        log, facts, step = run.log(), _facts(run, has_ended), run.steps_done
        patience = min(max(_LEAST_PATIENCE, _PATIENCE_SHARE * run.trainer.state.max_steps), _MOST_PATIENCE)
        for rule in (*verdicts.CERTAIN, *verdicts.PASSING):
            found = [] if rule in self._done else list(rule(log, facts))
            since = self._standing.pop(rule, step)
            warns = any(each.severity != "info" for each in found)
            if has_ended or (warns and (rule in verdicts.CERTAIN or step - since >= patience)):
                self._done.add(rule)
                yield from found
            elif warns:
                self._standing[rule] = since
                self._due = min(self._due, since + patience)


def _facts(run: Run, has_ended: bool) -> Facts:
    trainer, accumulation, ranks = run.trainer, run.args.gradient_accumulation_steps, run.world_size
    return Facts(
        keeps_best=run.args.load_best_model_at_end or run.args.save_strategy == "best",
        said=run.warned_of,
        has_ended=has_ended,
        factors={accumulation, ranks, accumulation * ranks},
        logs_true_norm=not run.engine.steps_in_backward and engines.SKIP in run.engine.features,
        weightless=rl.weightless_functions(trainer) if is_rl(trainer) else (),
        masks_truncated=is_rl(trainer) and trainer.args.mask_truncated_completions,
    )
