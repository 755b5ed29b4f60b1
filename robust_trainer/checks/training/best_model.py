"""Checks that `metric_for_best_model` and `greater_is_better` will pick the best checkpoint.

The direction is judged by the metric's name. Where the name gives none, it is wrong if the metric has grown steadily
worse, as declared, while the evaluation loss fell. The warning does not keep `save_total_limit` from deleting.
"""

import sys
from collections.abc import Iterator, Mapping
from math import isfinite
from typing import Any

from ...curves.evaluations import against_the_loss, tied_best
from ...curves.log import number
from ...curves.metrics import direction, is_error
from ...incidents import Incident, defaults
from ...messages import training as messages
from ...upstream import user_code
from ...upstream.kinds import Trainer
from ...upstream.transformers.seams import Seam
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
        self._metric = best_metric_key(run.args)
        if (run.is_preview or self._metric == "eval_loss") and run.args.eval_strategy != "no":
            yield from self._judge_by_name(run)

    def on_log(self, run: Run, logs: Mapping[str, Any]) -> Iterator[Incident]:
        if self._metric not in logs:
            return
        value = metric_value(logs[self._metric])
        if value is None:
            return
        self._values.append(value)
        if not any(map(isfinite, self._values)):
            if len(self._values) >= _NON_FINITE_EVALUATIONS:
                yield from self._report_never_finite(run)
        elif direction(self._metric) and value > 0:  # a script may negate a metric, and keep its name
            yield from self._judge_by_name(run)
        else:
            yield from self._judge_by_loss(run)

    def on_end(self, run: Run) -> Iterator[Incident]:
        if self._metric and self._values and not any(map(isfinite, self._values)):
            yield from self._report_never_finite(run)
        elif run.trainer.state.best_model_checkpoint:
            is_shipped = run.args.load_best_model_at_end or run.args.save_strategy == "best"
            for tie in map(run.finding_from, tied_best(run.log(), best_metric_key(run.args))):
                yield tie if is_shipped else tie.with_severity("info")

    def _judge_by_name(self, run: Run) -> Iterator[Incident]:
        greater_is_better = bool(run.args.greater_is_better)
        wrong_direction = -1 if greater_is_better else 1
        if run.mends and is_default_for_error(run.trainer):
            if run.is_preview:  # in a run, the mend speaks for itself
                yield run.finding_from(messages.best_metric_turned(self._metric))
        elif direction(self._metric) == wrong_direction:
            yield run.finding_from(messages.best_metric_backwards(self._metric, greater_is_better))
        self._metric = ""

    def _judge_by_loss(self, run: Run) -> Iterator[Incident]:
        findings = list(against_the_loss(run.log(), self._metric, bool(run.args.greater_is_better)))
        if findings or len(self._values) >= _MOST_EVALUATIONS:
            self._metric = ""
        yield from map(run.finding_from, findings)

    def _report_never_finite(self, run: Run) -> Iterator[Incident]:
        yield run.finding_from(messages.best_metric_never_finite(self._metric, self._values[-1]))
        self._metric = ""


def best_metric_key(args: Any) -> str:
    """The key that `metric_for_best_model` has in an evaluation; empty if it is not set."""
    if not args.metric_for_best_model:
        return ""
    return "eval_" + str(args.metric_for_best_model).removeprefix("eval_")


def metric_value(logged: Any) -> float | None:
    """A logged value as a float, if it is a number."""
    return number(logged.item() if hasattr(logged, "item") else logged)


def is_default_for_error(trainer: Trainer) -> bool:
    """Whether the highest value of an error will count as the best, and nothing shows that the user has asked for that.

    Upstream's default is `False` for a name that ends in "loss", and `True` for any other.
    """
    metric = best_metric_key(trainer.args)
    if not trainer.args.greater_is_better or metric.endswith("loss") or not is_error(metric):
        return False
    is_on_command_line = any(each.replace("-", "_").startswith("__greater_is_better") for each in sys.argv[1:])
    return not is_on_command_line and not user_code.overrides(trainer, Seam.BEST.value)
