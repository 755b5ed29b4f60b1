"""Keeps an evaluation from becoming the best on the strength of the batches that it failed on.

Upstream's mean may leave out non-finite batches, so scores are comparable only at the same non-finite share.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..curves.guard_keys import FRAC_LOSS
from ..mends.best_direction import BestDirection
from ..upstream.kinds import Trainer
from ..upstream.transformers.seams import Argument


class FairComparison:
    """Wraps the two places in which upstream compares an evaluation with the best one.

    Attributes:
        share: The non-finite share of the best evaluation so far.
    """

    def __init__(self, trainer: Trainer, share: float, direction: BestDirection) -> None:
        self.share = share
        self._direction = direction
        self._trainer = trainer

    def on_evaluate(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls the callbacks, among which early stopping compares with the best score."""
        metrics = Argument.EVALUATED.of(args, kwargs)
        with self._direction.comparing(metrics), self._bar_for(metrics):
            return call(*args, **kwargs)

    def determine(self, call: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        """Has upstream decide whether this evaluation is the new best."""
        metrics = Argument.CONTENDER.of(args, kwargs)
        self._direction.note(metrics)
        with self._direction.comparing(metrics), self._bar_for(metrics):
            is_best = call(*args, **kwargs)
        if is_best:
            self.share = self._share_of(metrics) or 0.0
        return is_best

    @contextmanager
    def _bar_for(self, metrics: Mapping[str, float]) -> Iterator[None]:
        """Makes the best score unbeatable for an evaluation with a larger share, and no bar for one with a smaller."""
        state = self._trainer.state
        share = self._share_of(metrics)
        best = state.best_metric
        if share is None or share == self.share or best is None or not math.isfinite(best):
            yield
            return
        unbeatable = math.inf if self._trainer.args.greater_is_better else -math.inf
        bar = unbeatable if share > self.share else -unbeatable
        state.best_metric = bar
        try:
            yield
        finally:
            if state.best_metric == bar:
                state.best_metric = best

    def _share_of(self, metrics: Mapping[str, float]) -> float | None:
        """The non-finite share of the evaluation set that `metric_for_best_model` is about."""
        name = "eval_" + (self._trainer.args.metric_for_best_model or "").removeprefix("eval_")
        keys = [key for key in metrics if key.endswith(FRAC_LOSS) and name.startswith(key.removesuffix(FRAC_LOSS))]
        if not keys or name not in metrics:
            return None
        return metrics[max(keys, key=len)]
