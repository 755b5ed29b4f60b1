"""Judges a classifier of rows or tokens, or a regression, against a model that knows only the labels' frequencies."""

from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..data.table import IGNORED
from ..messages.check_skipped import CannotCheck
from ..probes.forward import Forward
from ..upstream.transformers import language_model
from .paired import Estimate, estimate, fall
from .scorer import Judgement, Result, Scorer, affordable

_FEWEST_BATCHES = 8
_FEWEST_ROWS = 32  # to say that a model is no better than the baseline
_FEWEST_OF_OTHER_CLASSES = 5
_MOST_BEFORE = 128  # rows
_LEARNED = 0.04  # of the baseline's loss, or of its errors
_RENUMBERED = 0.3  # of the labels, that another numbering must gain
_NO_GAIN = 0.02
_COMMON = 0.15  # of the labels


class _Outputs(NamedTuple):
    """The logits and the labels of all that has a label, and the number of the row that each is from."""

    logits: Tensor
    labels: Tensor
    rows: Tensor

    def by_row(self, values: Tensor) -> list[float]:
        """Each row's part in the mean of `values`, scaled so that these parts have that mean."""
        numbers, places = self.rows.unique(return_inverse=True)
        sums = torch.zeros(len(numbers)).index_add(0, places, values.float())
        parts: list[float] = (sums * len(numbers) / len(values)).tolist()
        return parts


class _Losses(NamedTuple):
    """The loss of each label, for the model and for the baseline."""

    measure: str
    model: Tensor
    baseline: Tensor


class LabelScorer(Scorer):
    """For a head that gives classes or numbers. The baseline needs no start, so more rows are scored at the end."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def before(self, forward: Forward, steps: int) -> list[float]:
        outputs = self._outputs(forward, steps, most_rows=_MOST_BEFORE)
        if outputs is None:
            return []
        return _row_means(outputs, _losses(forward, outputs).model)

    def after(self, forward: Forward, before: list[float], steps: int) -> Judgement | None:
        outputs = self._outputs(forward, 2 * steps, most_rows=None)
        if outputs is None:
            return None
        losses = _losses(forward, outputs)
        baseline = float(losses.baseline.mean())
        after = float(losses.model.mean())
        if not baseline > 0:  # all labels are alike, which another check reports
            return None
        rows = len(outputs.rows.unique())
        gain = estimate(outputs.by_row(losses.baseline - losses.model))
        figures = f"the {losses.measure} is {after:.3g}, where a constant guess has {baseline:.3g}"
        result = _by_loss(gain, baseline, rows)
        if outputs.labels.ndim == 1 and not outputs.labels.is_floating_point():
            result, accuracies = _with_predictions(result, outputs, rows)
            figures += f", and {accuracies}"

        start = fmean(before) if before else None
        same_rows = _row_means(outputs, losses.model)[: len(before)]
        if result == "better" and before and len(same_rows) == len(before):
            was_better = fmean(before) < (1 - _LEARNED) * baseline
            if was_better and fall(before, same_rows).low <= 0:
                result = "unclear"
                figures += f". But it had {start:.3g} before training"
        return Judgement(
            result=result,
            figures=figures,
            rows=rows,
            measure=losses.measure,
            before=start,
            after=after,
            baseline=baseline,
        )

    def _outputs(self, forward: Forward, steps: int, most_rows: int | None) -> _Outputs | None:
        parts = []
        rows = 0
        for batch in affordable(_labelled(self._batches), steps=steps, fewest=_FEWEST_BATCHES):
            parts.append(_of_batch(forward, batch, first_row=rows))
            rows += len(batch["labels"])
            if most_rows is not None and rows >= most_rows:
                break
        if not any(len(part.rows) for part in parts):
            return None
        return _Outputs(*(torch.cat(columns) for columns in zip(*parts, strict=True)))


def _labelled(batches: Iterable[Any]) -> Iterator[Mapping[str, Any]]:
    return (batch for batch in batches if isinstance(batch, Mapping) and torch.is_tensor(batch.get("labels")))


def _of_batch(forward: Forward, batch: Mapping[str, Any], first_row: int) -> _Outputs:
    logits = forward.logits(batch).float().cpu()
    labels = batch["labels"].cpu()
    rows = torch.arange(len(labels)) + first_row
    if logits.ndim == 2 and labels.numel() == logits.numel():
        return _Outputs(logits=logits, labels=labels.view(logits.shape).float(), rows=rows)
    if labels.is_floating_point() or labels.numel() != logits[..., 0].numel():
        raise CannotCheck("the labels are not one class or number for each output")
    labels = labels.view(len(labels), -1)
    is_labelled = (labels != IGNORED) & (labels >= 0) & (labels < logits.shape[-1])
    logits = logits.view(*labels.shape, -1)
    return _Outputs(
        logits=logits[is_labelled], labels=labels[is_labelled].long(), rows=rows[is_labelled.nonzero()[:, 0]]
    )


def _row_means(outputs: _Outputs, values: Tensor) -> list[float]:
    counts = outputs.by_row(torch.ones_like(values))
    return [part / count for part, count in zip(outputs.by_row(values), counts, strict=True)]


def _losses(forward: Forward, outputs: _Outputs) -> _Losses:
    logits = outputs.logits
    labels = outputs.labels
    if not labels.is_floating_point():
        shares = labels.bincount() / len(labels)
        model = functional.cross_entropy(logits, labels, reduction="none")
        return _Losses(measure="loss", model=model, baseline=-shares[labels].log())
    usual = labels.mean(0).expand_as(labels)
    is_regression = language_model.base_model(forward.model).config.problem_type == "regression"
    is_binary = bool(((labels == 0) | (labels == 1)).all()) and logits.shape[1] > 1
    if is_regression or not is_binary:
        return _Losses(
            measure="squared error",
            model=(logits - labels).square().mean(1),
            baseline=(usual - labels).square().mean(1),
        )
    model = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)
    baseline = functional.binary_cross_entropy(usual, labels, reduction="none").mean(1)
    return _Losses(measure="loss", model=model, baseline=baseline)


def _by_loss(gain: Estimate, baseline: float, rows: int) -> Result:
    if gain.exceeds(_LEARNED * baseline):
        return "better"
    if rows >= _FEWEST_ROWS and gain.mean < _NO_GAIN * baseline and gain.high < 5 * _NO_GAIN * baseline:
        return "baseline"
    return "unclear"


def _with_predictions(by_loss: Result, outputs: _Outputs, rows: int) -> tuple[Result, str]:
    """The result once the predicted classes are weighed too, and their figures.

    A model that is too sure of itself has a high loss and may still be right, and one that is trained with class
    weights may be right less often than the commonest class is.
    """
    labels = outputs.labels
    predicted = outputs.logits.argmax(-1)
    is_right = (predicted == labels).float()
    is_commonest = (labels == labels.mode().values).float()
    figures = f"{is_right.mean():.0%} are right, where the commonest class has {is_commonest.mean():.0%}"
    if (
        len(predicted.unique()) == 1
        and (labels != predicted).sum() >= _FEWEST_OF_OTHER_CLASSES
        and rows >= _FEWEST_ROWS
    ):
        return "one class", f"{figures}. It gives every row the same class"
    left_out = _share_never_predicted(predicted, labels)
    if left_out:
        figures += f". It never gives a class that {left_out:.0%} of the labels have"
    more_right = estimate(outputs.by_row(is_right - is_commonest))
    if by_loss == "better" or (not left_out and more_right.exceeds(_LEARNED * float(1 - is_commonest.mean()))):
        return "better", figures
    renumbered = _renumbered(predicted, labels)
    if estimate(outputs.by_row((renumbered == labels).float() - is_commonest)).exceeds(_RENUMBERED):
        share = (renumbered == labels).float().mean()
        if share - is_right.mean() > _RENUMBERED and rows >= _FEWEST_ROWS:
            return "renumbered", f"{figures}. With its classes numbered otherwise, {share:.0%} would be right"
    by_chance = labels.bincount(minlength=outputs.logits.shape[-1])[predicted] / len(labels)
    agreement = estimate(outputs.by_row(is_right - by_chance))
    is_doubtful = agreement.mean > (agreement.high - agreement.mean) / 2
    if by_loss == "baseline" and is_doubtful:
        return "unclear", figures
    return by_loss, figures


def _share_never_predicted(predicted: Tensor, labels: Tensor) -> float:
    """The share of the labels that a common class has which the model never gives; 0 if there is no such class."""
    counts = labels[~torch.isin(labels, predicted)].bincount(minlength=1)
    most = int(counts.max())
    if most < max(_FEWEST_OF_OTHER_CLASSES, _COMMON * len(labels)):
        return 0.0
    return most / len(labels)


def _renumbered(predicted: Tensor, labels: Tensor) -> Tensor:
    """For each prediction, the label that most often goes with its class in the other half of the sample."""
    renumbered = predicted.clone()
    is_even = torch.arange(len(labels)) % 2 == 0
    for half in (is_even, ~is_even):
        for kind in predicted[half].unique():
            others = labels[~half & (predicted == kind)]
            if len(others):
                renumbered[half & (predicted == kind)] = others.mode().values
    return renumbered
