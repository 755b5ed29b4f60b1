"""Reads the run's own log by the rules in `curves/rules.py`: now and then while it trains, and at its end.

Each rule reports once. A fault that more steps cannot mend is reported at the first review that finds it. One that may
pass, such as overfitting, must have been found for a quarter of the planned steps, or still hold at the end. Notes and
a loss that has risen wait for the end.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ...curves import rules
from ...curves.log import Facts
from ...incidents import Incident, defaults
from ...upstream import engines
from ...upstream.kinds import is_rl
from ...upstream.transformers.seams import Seams
from ...upstream.trl import rl
from ..base import Check, Run

_FIRST_REVIEW = 20  # the step
_GROWTH = 1.5  # of the step from one review to the next, so all the reviews of a run together read its log three times
# How long a verdict that may pass must hold before it is reported: a share of the planned steps, within limits.
_PATIENCE_SHARE = 0.25
_LEAST_PATIENCE = 50
_MOST_PATIENCE = 200


class Review(Check):
    """Reports each rule's verdict once: when it is certain, when it has held for long enough, or at the end."""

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
        self._next_review: float = _FIRST_REVIEW
        self._warning_since: dict[rules.Rule, int] = {}
        self._reported: set[rules.Rule] = set()

    def on_log(self, run: Run, logs: Mapping[str, Any]) -> Iterator[Incident]:
        if self._next_review <= run.steps_done < run.trainer.state.max_steps:
            self._next_review = run.steps_done * _GROWTH
            yield from self._review(run, has_ended=False)

    def on_end(self, run: Run) -> Iterator[Incident]:
        yield from self._review(run, has_ended=True)

    def _review(self, run: Run, has_ended: bool) -> Iterator[Incident]:
        if run.rank != 0:  # all ranks log the same
            return
        log = run.log()
        facts = _facts(run, has_ended)
        step = run.steps_done
        patience = min(max(_LEAST_PATIENCE, _PATIENCE_SHARE * run.trainer.state.max_steps), _MOST_PATIENCE)
        for rule in (*rules.CERTAIN, *rules.PASSING):
            if rule in self._reported:
                continue
            findings = [run.finding_from(verdict) for verdict in rule(log, facts)]
            since = self._warning_since.pop(rule, step)
            warns = any(finding.severity != "info" for finding in findings)
            is_settled = rule in rules.CERTAIN or step - since >= patience
            if has_ended or (warns and is_settled):
                self._reported.add(rule)
                yield from findings
            elif warns:
                self._warning_since[rule] = since
                self._next_review = min(self._next_review, since + patience)


def _facts(run: Run, has_ended: bool) -> Facts:
    trainer = run.trainer
    accumulation = run.args.gradient_accumulation_steps
    return Facts(
        keeps_best=run.args.load_best_model_at_end or run.args.save_strategy == "best",
        warned_of=run.warned_of,
        has_ended=has_ended,
        batch_factors={accumulation, run.world_size, accumulation * run.world_size},
        logs_true_norm=not run.engine.steps_in_backward and engines.SKIP in run.engine.features,
        zero_weight_functions=rl.weightless_functions(trainer) if is_rl(trainer) else (),
        masks_truncated=is_rl(trainer) and trainer.args.mask_truncated_completions,
    )
