"""Checks that the losses of a step's micro-batches add up to one mean, and are not each a mean of its own.

Calling a user's loss once more could change the run, so the first step's own graph is read instead.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean
from typing import Any, NamedTuple

import torch

from ...data.table import IGNORED
from ...incidents import Incident, defaults
from ...messages import training as messages
from ...messages.check_skipped import check_skipped
from ...upstream import user_code
from ...upstream.torch.autograd import LossGraph, Term
from ...upstream.transformers import collation, language_model, training_loop
from ...upstream.transformers.seams import Seams
from ..base import Check, Run, Step

_TOLERANCE = 0.02  # a loss may be in bf16
_SAME_WEIGHT_TOLERANCE = _TOLERANCE / 4  # between the micro-batches of a step
_FULL_WEIGHT = 0.9  # the least weight at which a micro-batch's means count as a whole step's


class _Loss(NamedTuple):
    """The loss of one micro-batch, with its labels and the step's `num_items_in_batch`."""

    graph: LossGraph
    labels: Any
    num_items: Any

    def token_counts(self) -> list[float]:
        """The number of supervised tokens, before and after the labels are shifted. Empty if there are no labels."""
        if not torch.is_tensor(self.labels) or not self.labels.ndim:
            return []
        supervised = self.labels.ne(IGNORED)
        return [float(supervised.sum()), float(supervised[..., 1:].sum())]

    def divisors(self) -> list[float]:
        """The numbers by which a loss might divide to get this micro-batch's own mean."""
        if counts := self.token_counts():
            return [*counts, self.labels.numel(), len(self.labels)]
        return []


class LossScale(Check):
    """Reads the graphs of the losses in the first step that is applied."""

    name = "The check of the loss's scale"
    codes = defaults("loss_misscaled")

    def on_start(self, run: Run, seams: Seams) -> Iterator[Incident]:
        self.follows_steps = run.args.gradient_accumulation_steps > 1 or training_loop.loss_multiplier(run.trainer) > 1
        self._begin_step()
        if self.follows_steps and run.args.n_gpu > 1:
            # The graph then ends in a mean over the devices' losses, which does not show how each was scaled.
            self.follows_steps = False
            yield check_skipped(self.name, "DataParallel gathers a loss from each device")

    def on_batch(self, run: Run, batch: Any) -> None:
        self._labels = batch.get("labels") if isinstance(batch, Mapping) else None
        self._batches += 1

    def on_loss(self, run: Run, loss: torch.Tensor, num_items: Any) -> None:
        if len(self._losses) < self._batches:
            self._losses.append(_Loss(graph=LossGraph(loss), labels=self._labels, num_items=num_items))

    def on_step(self, run: Run, step: Step) -> Iterator[Incident]:
        losses = self._losses
        self._begin_step()
        is_ordinary = step.outcome == "applied" and step.loss is not None
        self.follows_steps = not is_ordinary
        if is_ordinary and losses:
            yield from _verdict(run, losses)

    def _begin_step(self) -> None:
        self._losses: list[_Loss] = []
        self._labels = None
        self._batches = 0


def _verdict(run: Run, losses: list[_Loss]) -> Iterator[Incident]:
    batches = len(losses)
    first = losses[0]
    factors = [*first.graph.factors(), 1 / training_loop.backward_divisor(run.trainer)]
    multiplier = training_loop.loss_multiplier(run.trainer)
    ranks = 1  # by how many the trainer has multiplied the loss
    if num_items := _number_of_items(first):
        if _has_factor(factors, [multiplier]):
            ranks = multiplier
        # A sum is divided by `num_items`, or a mean is weighted by its share of them.
        numerators = [1.0, *first.token_counts()]
        scales = {1, run.world_size / ranks}
        if _has_factor(factors, [numerator * scale / num_items for numerator in numerators for scale in scales]):
            return
    weight = _weight_of_means(losses)
    if weight is None:
        return
    if _has_factor(factors, [1 / batches]):
        if _is_scripts_loss(run) and first.token_counts() and first.labels.ndim > 1:
            yield messages.loss_is_mean_of_means(batches)
    elif weight >= _FULL_WEIGHT * ranks and batches * ranks > 1:
        setting = training_loop.how_to_have_the_loss_divided(run.trainer) if ranks == 1 else None
        yield messages.loss_not_divided(author=_author(run), batches=batches, ranks=ranks, setting=setting)


def _number_of_items(loss: _Loss) -> float | None:
    if loss.num_items is None:
        return None
    return float(torch.as_tensor(loss.num_items).flatten()[0])


def _has_factor(factors: list[float], wanted: Iterable[float]) -> bool:
    """Whether any wanted number is among the factors. A factor of 1 shows nothing, and does not count."""
    telling = [number for number in wanted if not _is_close(number, 1)]
    return any(_is_close(factor, number) for factor in factors for number in telling)


def _is_close(left: float, right: float) -> bool:
    return math.isclose(left, right, rel_tol=_TOLERANCE)


def _weight_of_means(losses: list[_Loss]) -> float | None:
    """The weight that a micro-batch's own means have in its loss. `None` if the loss may not rest on those."""
    terms_by_batch = [loss.graph.terms() for loss in losses]
    if len({len(terms) for terms in terms_by_batch}) > 1:  # they cannot be paired, so the first stands for all
        terms_by_batch = terms_by_batch[:1]
        losses = losses[:1]
    weights = []
    has_mean_cross_entropy = False
    has_other_term = False
    for terms in zip(*terms_by_batch, strict=True):
        weight = _weight_as_mean(terms, losses)
        if weight is None:
            has_other_term = True
        else:
            weights.append(weight)
            has_mean_cross_entropy |= terms[0].is_cross_entropy
    if not weights or (has_other_term and not has_mean_cross_entropy):
        return None
    return sum(weights)


def _weight_as_mean(terms: tuple[Term, ...], losses: list[_Loss]) -> float | None:
    """The weight of one term, given for each micro-batch, if it is that micro-batch's mean.

    A sum is a mean if it is divided by a count of its own micro-batch. One for the whole step would not vary.
    """
    weight = fmean(term.weight for term in terms)
    if terms[0].reduction == "mean":
        return weight
    if terms[0].reduction != "sum":
        return None
    first = losses[0]
    varies = not math.isclose(terms[0].weight, weight, rel_tol=_SAME_WEIGHT_TOLERANCE)
    if varies and first.token_counts():
        return max(fmean(term.weight * loss.token_counts()[0] for term, loss in zip(terms, losses, strict=True)), 0.0)
    factors = first.graph.factors()
    for divisor in first.divisors():
        if divisor > 1 and any(_is_close(divisor * factor, 1) for factor in factors):
            return weight * divisor
    return None


def _is_scripts_loss(run: Run) -> bool:
    """Whether the script computes the loss itself, from labels that a collator has made."""
    is_upstreams = collation.has_upstream_loss(run.trainer) and language_model.has_upstream_forward(run.model)
    return collation.collates_labels(run.trainer) and (not is_upstreams or language_model.has_own_loss(run.model))


def _author(run: Run) -> str:
    """What computes the loss, as the subject of a sentence."""
    if user_code.overrides(run.trainer, "compute_loss"):
        return "Your compute_loss"
    if run.trainer.compute_loss_func is not None:
        return "Your compute_loss_func"
    return "The model"
