"""Has the lowest value of an error, such as `wer`, count as the best, where upstream's default takes the highest.

Once the arguments are built, that default looks like a `greater_is_better=True` that the script gave. So the metric's
name must be certain, and its values may overrule it at any evaluation. `args` is changed only while upstream compares.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback

from ..checks.training.best_model import best_metric_key, is_default_for_error, metric_value
from ..curves.metrics import is_error
from ..guard.context import Context
from ..incidents import Incident
from ..messages import training as messages
from ..upstream import user_code
from ..upstream.transformers import layout
from ..upstream.transformers.seams import Seam, Seams

_CLEAR_CHANGE = 0.05  # of the first evaluation's value


@dataclass(frozen=True, kw_only=True)
class _Evaluation:
    step: int
    value: float
    loss: float | None


class BestDirection:
    """Decides at each evaluation of one loop whether less is better, and keeps the trainer's best model in line."""

    def __init__(self, context: Context, folder: Path) -> None:
        trainer = context.trainer
        self._context = context
        self._metric = best_metric_key(trainer.args)
        self._folders = [folder]
        self._is_active = context.config.mend and is_default_for_error(trainer)
        self._evaluations: list[_Evaluation] = []
        self._takes_lowest = self._is_active
        self._has_said_lowest = False
        self._has_said_highest = False

    def resume(self, checkpoint: Path) -> None:
        """Reads the earlier evaluations, and chooses anew if the worst was the best. Every rank must call this."""
        context = self._context
        trainer = context.trainer
        if not context.config.mend or not is_error(self._metric) or user_code.overrides(trainer, Seam.BEST.value):
            return
        self._folders.insert(0, checkpoint.parent)
        for row in trainer.state.log_history:
            self._evaluations = self._with(row, int(row.get("step", 0)))
        fits_error = _fits_error(self._evaluations)
        self._takes_lowest = self._is_active and fits_error
        values = [each.value for each in self._evaluations]
        is_worst = bool(values) and min(values) < max(values) == trainer.state.best_metric
        if fits_error and is_worst and (self._is_active or not trainer.args.greater_is_better):
            self._choose_anew(lowest=True)
            self._record(messages.best_metric_chosen_anew(self._metric, max(values), trainer.state.best_metric))

    def note(self, metrics: Mapping[str, Any]) -> None:
        """Takes in an evaluation that upstream is about to compare with the best. Every rank must call this."""
        if not self._is_active:
            return
        context = self._context
        evaluations = self._with(metrics, context.steps_done)
        lowest, values = context.ranks.from_first((_fits_error(evaluations), [each.value for each in evaluations]))
        if lowest != self._takes_lowest:
            self._takes_lowest = lowest
            self._choose_anew(lowest)
        self._evaluations = evaluations
        if len(values) < 2 or min(values) < 0 or not any(values):  # so far the result is stock's
            return
        if lowest and not self._has_said_lowest:
            self._has_said_lowest = True
            self._record(messages.best_metric_turned(self._metric))
        elif not lowest and not self._has_said_highest:
            self._has_said_highest = True
            self._record(messages.best_metric_in_doubt(self._metric))

    @contextmanager
    def comparing(self, metrics: Mapping[str, Any]) -> Iterator[None]:
        """Shows the right direction to upstream and to the callbacks, while they compare `metrics` with the best."""
        trainer = self._context.trainer
        may_turn = self._is_active and trainer.args.greater_is_better
        if not may_turn or not _fits_error(self._with(metrics, self._context.steps_done)):
            yield
            return
        with _greater_is_better(trainer.args, False), Seams(trainer) as seams:
            seams.wrap(trainer, "save_model", self._save_with_own_arguments)
            yield

    def _save_with_own_arguments(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A callback may save the model, and the arguments are stored with it."""
        with _greater_is_better(self._context.trainer.args, True):
            return call(*args, **kwargs)

    def _with(self, metrics: Mapping[str, Any], step: int) -> list[_Evaluation]:
        """The evaluations so far, and this one if it has a finite value. That before the first step never counts."""
        value = metric_value(metrics.get(self._metric))
        if not step or value is None or not math.isfinite(value):
            return self._evaluations
        losses = [key for key in metrics if key.endswith("_loss") and self._metric.startswith(key.removesuffix("loss"))]
        loss = metric_value(metrics.get(max(losses, key=len, default="")))
        return [*self._evaluations, _Evaluation(step=step, value=value, loss=loss)]

    def _choose_anew(self, lowest: bool) -> None:
        """Makes the best of the earlier evaluations the trainer's best. One whose checkpoint is gone cannot be."""
        trainer = self._context.trainer
        state = trainer.state
        best, checkpoint = self._context.ranks.from_first(self._best_left(lowest))
        state.best_metric = best.value if best else None
        state.best_global_step = best.step if best and checkpoint else None
        state.best_model_checkpoint = str(checkpoint) if checkpoint else None
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, EarlyStoppingCallback):
                callback.early_stopping_patience_counter = 0

    def _best_left(self, lowest: bool) -> tuple[_Evaluation | None, Path | None]:
        ranked = sorted(self._evaluations, key=lambda each: each.value, reverse=not lowest)
        if self._context.trainer.state.best_model_checkpoint is None:
            return next(iter(ranked), None), None
        for evaluation in ranked:
            for folder in self._folders:
                checkpoint = layout.checkpoint_at(folder, evaluation.step)
                with suppress(OSError):
                    if checkpoint.is_dir() and not layout.defect(checkpoint):
                        return evaluation, checkpoint
        return None, None

    def _record(self, incident: Incident) -> None:
        self._context.journal.record(incident.at_step(self._context.steps_done), local=True)


def _fits_error(evaluations: list[_Evaluation]) -> bool:
    """Whether these may be the values of an error: none is negative, and they have not risen as the loss fell."""
    if any(each.value < 0 for each in evaluations):
        return False
    by_loss = {each.loss: each.value for each in evaluations if each.loss is not None and math.isfinite(each.loss)}
    if not by_loss:
        return True
    first_loss = next(iter(by_loss))
    lowest_loss = min(by_loss)
    loss_fell = lowest_loss < first_loss - _CLEAR_CHANGE * abs(first_loss)
    value_rose = by_loss[lowest_loss] > by_loss[first_loss] * (1 + _CLEAR_CHANGE)
    return not (loss_fell and value_rose)


@contextmanager
def _greater_is_better(args: Any, value: bool) -> Iterator[None]:
    before = args.greater_is_better
    args.greater_is_better = value
    try:
        yield
    finally:
        args.greater_is_better = before
