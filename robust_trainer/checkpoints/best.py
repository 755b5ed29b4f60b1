"""Keeps an evaluation from winning on the strength of the batches that it failed on.

Upstream's mean may leave out non-finite batches, so scores are comparable only at the same non-finite share.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..step.metrics import FRAC_LOSS
from ..upstream.kinds import Trainer
from ..upstream.transformers.seams import Argument


class Best:
    """`share` is the non-finite share of the best evaluation so far."""

    def __init__(self, trainer: Trainer, share: float) -> None:
        self.share = share
        self._trainer = trainer

    def on_evaluate(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._bar_for(Argument.EVALUATED.of(args, kwargs)):  # early stopping compares with the best score here
            return call(*args, **kwargs)

    def determine(self, call: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        with self._bar_for(metrics := Argument.CONTENDER.of(args, kwargs)):
            is_best = call(*args, **kwargs)
        if is_best:
            self.share = self._share_of(metrics) or 0.0
        return is_best

    @contextmanager
    def _bar_for(self, metrics: Mapping[str, float]) -> Iterator[None]:
        """Makes the best score unbeatable for an evaluation with a larger share, and no bar for one with a smaller."""
        state, share = self._trainer.state, self._share_of(metrics)
        best = bar = state.best_metric
        if share is not None and share != self.share and best is not None and math.isfinite(best):
            unbeatable = math.inf if self._trainer.args.greater_is_better else -math.inf
            bar = state.best_metric = unbeatable if share > self.share else -unbeatable
        try:
            yield
        finally:
            if state.best_metric == bar:
                state.best_metric = best

    def _share_of(self, metrics: Mapping[str, float]) -> float | None:
        """The share of the evaluation set that `metric_for_best_model` is about."""
        name = self._trainer.args.metric_for_best_model or ""
        name = name if name.startswith("eval_") else f"eval_{name}"
        keys = [key for key in metrics if key.endswith(FRAC_LOSS) and name.startswith(key.removesuffix(FRAC_LOSS))]
        return metrics[max(keys, key=len)] if keys and name in metrics else None
