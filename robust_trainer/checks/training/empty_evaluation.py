"""Checks that an evaluation measured more than its own speed.

`predict` is not judged. It is a note where a script overrides `evaluate` or has `on_evaluate`, since either may add
metrics afterwards.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ...curves.metrics import is_measure
from ...incidents import Incident, defaults
from ...upstream import user_code
from ..base import Check, Run


class EmptyEvaluation(Check):
    """Reports the first evaluation that gives neither a loss nor a metric."""

    name = "The check that evaluations measure something"
    codes = defaults("evaluation_empty")

    def on_evaluate(self, run: Run, metrics: Mapping[str, Any]) -> Iterator[Incident]:
        prefixes = [key.removesuffix("_runtime") for key in metrics if key.endswith("_runtime")]
        if len(prefixes) != 1 or "evaluation_empty" in run.warned_of:  # each of several sets has had its own call
            return
        if any(is_measure(key) and key != "num_input_tokens_seen" for key in metrics):
            return
        cause = _cause(run, metrics, prefixes[0])
        finding = run.finding(
            "evaluation_empty",
            f"the evaluation gave neither a loss nor a metric, so nothing tells how good the model is.\n{cause}",
            prefix=prefixes[0],
        )
        trainer = run.trainer
        may_add_metrics = user_code.overrides(trainer, "evaluate") or user_code.has_callback(trainer, "on_evaluate")
        yield finding.with_severity("info") if may_add_metrics else finding


def _cause(run: Run, metrics: Mapping[str, Any], prefix: str) -> str:
    if not metrics.get(f"{prefix}_samples_per_second", 1):
        return "The evaluation set has no rows. Check the filters and the split that produced it."
    if names := run.trainer.label_names:
        return f"The batches lack one of label_names, {names}. Add it to the evaluation set, or set label_names."
    return 'The trainer found no labels among the arguments of the model\'s forward. Set label_names=["labels"].'
