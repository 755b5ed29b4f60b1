"""Whether an evaluation measured anything but its own speed."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...curves.evaluations import is_measure
from ...incidents import Incident, defaults, finding
from ...upstream import user_code
from ..base import Check, Run


class EmptyEvaluation(Check):
    name = "The check that evaluations measure something"
    codes = defaults("evaluation_empty")

    def on_evaluate(self, run: Run, metrics: Mapping[str, Any]) -> Iterator[Incident]:
        prefixes = [key.removesuffix("runtime") for key in metrics if key.endswith("_runtime")]
        if len(prefixes) != 1 or "evaluation_empty" in run.warned_of:  # each of several sets has had its own call
            return
        if any(is_measure(key) and key != "num_input_tokens_seen" for key in metrics):
            return
        if not metrics.get(f"{prefixes[0]}samples_per_second", 1):
            cause = "The evaluation set has no rows. Check the filters and the split that produced it."
        elif names := run.trainer.label_names:
            cause = f"The batches lack one of label_names, {names}. Add it to the evaluation set, or set label_names."
        else:
            cause = (
                'The trainer found no labels among the arguments of the model\'s forward. Set label_names=["labels"].'
            )
        adds_its_own = user_code.overrides(run.trainer, "evaluate") or user_code.has_callback(
            run.trainer, "on_evaluate"
        )
        yield finding(
            "evaluation_empty",
            f"the evaluation gave neither a loss nor a metric, so nothing tells how good the model is.\n{cause}",
            severity="info" if adds_its_own else None,
            prefix=prefixes[0].removesuffix("_"),
        )
