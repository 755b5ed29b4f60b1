"""Whether `metric_for_best_model` and `greater_is_better` will pick the best checkpoint."""

from collections.abc import Iterator, Mapping
from math import isfinite
from typing import Any

from ...curves.evaluations import against_the_loss, backwards
from ...curves.log import number
from ...curves.meanings import direction
from ...incidents import Incident, defaults, finding
from ..base import Check, Run

_PATIENCE, _JUDGED_EVALUATIONS = 2, 16


class BestModel(Check):
    name = "The check of the best model's metric"
    codes = defaults("best_model_wrong")
    _metric = ""  # empty once there is nothing more to say

    def before_training(self, run: Run) -> Iterator[Incident]:
        name, self._values = run.args.metric_for_best_model or "", list[float]()
        self._metric = name and (name if name.startswith("eval_") else f"eval_{name}")
        if (run.is_preview or self._metric == "eval_loss") and run.args.eval_strategy != "no":
            yield from self._by_name(run)

    def on_log(self, run: Run, logs: Mapping[str, Any]) -> Iterator[Incident] | None:
        return self._judge(run, logs[self._metric]) if self._metric in logs else None

    def on_end(self, run: Run) -> Iterator[Incident]:
        if self._metric and self._values and not any(map(isfinite, self._values)):
            yield self._never_finite()

    def _judge(self, run: Run, logged: Any) -> Iterator[Incident]:
        if (value := number(logged.item() if hasattr(logged, "item") else logged)) is None:
            return
        self._values.append(value)
        if not any(map(isfinite, self._values)):
            yield from [self._never_finite()] if len(self._values) >= _PATIENCE else []
        elif direction(self._metric) and value > 0:  # a script may negate a metric, and keep its name
            yield from self._by_name(run)
        elif found := list(against_the_loss(run.log(), self._metric, bool(run.args.greater_is_better))):
            self._metric = ""
            yield from found
        elif len(self._values) >= _JUDGED_EVALUATIONS:
            self._metric = ""

    def _by_name(self, run: Run) -> Iterator[Incident]:
        metric, self._metric = self._metric, ""
        if direction(metric) == (-1 if run.args.greater_is_better else 1):
            yield backwards(metric, bool(run.args.greater_is_better))

    def _never_finite(self) -> Incident:
        metric, self._metric = self._metric, ""
        message = (
            f"{metric} has been {self._values[-1]} in every evaluation, so it cannot tell the best checkpoint from "
            "the others.\nMend the metric, or name another in metric_for_best_model."
        )
        return finding("best_model_wrong", message, metric=metric)
