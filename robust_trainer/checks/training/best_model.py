"""Checks that `metric_for_best_model` and `greater_is_better` will pick the best checkpoint."""

from collections.abc import Iterator, Mapping
from math import isfinite
from typing import Any

from ...curves.evaluations import against_the_loss
from ...curves.log import number
from ...curves.metrics import direction
from ...incidents import Incident, defaults
from ...messages import training as messages
from ..base import Check, Run

_NON_FINITE_EVALUATIONS = 2  # after so many, the metric is taken to be never finite
_MOST_EVALUATIONS = 16  # that are compared with the loss


class BestModel(Check):
    """Judges the metric by its name if that tells which way is better, and else by how it moves with the loss."""

    name = "The check of the best model's metric"
    codes = defaults("best_model_wrong")
    _metric = ""  # empty once there is nothing more to say

    def before_training(self, run: Run) -> Iterator[Incident]:
        self._values: list[float] = []
        self._metric = run.args.metric_for_best_model or ""
        if self._metric and not self._metric.startswith("eval_"):
            self._metric = f"eval_{self._metric}"
        if (run.is_preview or self._metric == "eval_loss") and run.args.eval_strategy != "no":
            yield from self._judge_by_name(run)

    def on_log(self, run: Run, logs: Mapping[str, Any]) -> Iterator[Incident]:
        if self._metric not in logs:
            return
        logged = logs[self._metric]
        value = number(logged.item() if hasattr(logged, "item") else logged)
        if value is None:
            return
        self._values.append(value)
        if not any(map(isfinite, self._values)):
            if len(self._values) >= _NON_FINITE_EVALUATIONS:
                yield from self._report_never_finite()
        elif direction(self._metric) and value > 0:  # a script may negate a metric, and keep its name
            yield from self._judge_by_name(run)
        else:
            yield from self._judge_by_loss(run)

    def on_end(self, run: Run) -> Iterator[Incident]:
        if self._metric and self._values and not any(map(isfinite, self._values)):
            yield from self._report_never_finite()

    def _judge_by_name(self, run: Run) -> Iterator[Incident]:
        greater_is_better = bool(run.args.greater_is_better)
        wrong_direction = -1 if greater_is_better else 1
        if direction(self._metric) == wrong_direction:
            yield messages.best_metric_backwards(self._metric, greater_is_better)
        self._metric = ""

    def _judge_by_loss(self, run: Run) -> Iterator[Incident]:
        findings = list(against_the_loss(run.log(), self._metric, bool(run.args.greater_is_better)))
        if findings or len(self._values) >= _MOST_EVALUATIONS:
            self._metric = ""
        yield from findings

    def _report_never_finite(self) -> Iterator[Incident]:
        yield messages.best_metric_never_finite(self._metric, self._values[-1])
        self._metric = ""
