"""Whether the losses of a step's micro-batches add up to one mean, or each is a mean of its own.

Calling a user's loss once more could change the run, so the first step's own graph is read instead.
"""

import math
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any, NamedTuple

import torch

from ...data.table import IGNORED
from ...incidents import Incident, check_skipped, defaults, finding
from ...upstream import user_code
from ...upstream.torch.autograd import LossGraph, Term
from ...upstream.transformers import collation, language_model, training_loop
from ...upstream.transformers.seams import Seams
from ..base import Check, Run, Step

_CLOSE = 0.02  # a loss may be in bf16
_WHOLE = 0.9  # the least weight at which a micro-batch's means count as a whole step's


class _Loss(NamedTuple):
    graph: LossGraph
    labels: Any
    num_items: Any

    def counts(self) -> list[float]:
        """The numbers by which a loss might divide to get this micro-batch's own mean."""
        if not torch.is_tensor(self.labels) or not self.labels.ndim:
            return []
        kept = self.labels.ne(IGNORED)
        return [float(kept.sum()), float(kept[..., 1:].sum()), kept.numel(), len(kept)]


class LossScale(Check):
    name = "The check of the loss's scale"
    codes = defaults("loss_misscaled")

    def on_start(self, run: Run, seams: Seams) -> list[Incident]:
        self.follows_steps = run.args.gradient_accumulation_steps > 1 or training_loop.loss_multiplier(run.trainer) > 1
        self._losses: list[_Loss] = []
        self._labels: Any = None
        self._batches = 0
        if self.follows_steps and run.args.n_gpu > 1:
            # The graph then ends in a mean over the devices' losses, which does not show how each was scaled.
            self.follows_steps = False
            return [check_skipped(self.name, "DataParallel gathers a loss from each device")]
        return []

    def on_batch(self, run: Run, batch: Any) -> None:
        self._labels = batch.get("labels") if isinstance(batch, Mapping) else None
        self._batches += 1

    def on_loss(self, run: Run, loss: torch.Tensor, num_items: Any) -> None:
        if len(self._losses) < self._batches:
            self._losses.append(_Loss(LossGraph(loss), self._labels, num_items))

    def on_step(self, run: Run, step: Step) -> list[Incident]:
        losses, self._losses, self._labels, self._batches = self._losses, [], None, 0
        self.follows_steps = step.outcome != "applied" or step.loss is None
        return [] if self.follows_steps or not losses else list(_verdict(run, losses))


def _verdict(run: Run, losses: list[_Loss]) -> Iterator[Incident]:
    batches, first = len(losses), losses[0]
    total = None if first.num_items is None else float(torch.as_tensor(first.num_items).flatten()[0])
    factors = [*first.graph.factors(), 1 / training_loop.backward_divisor(run.trainer)]

    def has(*wanted: float) -> bool:
        telling = [each for each in wanted if not math.isclose(each, 1, rel_tol=_CLOSE)]
        return any(math.isclose(factor, each, rel_tol=_CLOSE) for factor in factors for each in telling)

    multiplier = training_loop.loss_multiplier(run.trainer)
    ranks, shares = multiplier if total and has(multiplier) else 1, [1.0, *first.counts()[:2]]
    if total and has(*(share * scale / total for share in shares for scale in {1, run.world_size / ranks})):
        return
    if (weight := _weight_of_means(losses)) is None:
        return
    if has(1 / batches):
        if _is_own(run) and first.counts() and first.labels.ndim > 1:
            message = (
                f"the loss is the mean of {batches} micro-batches' means, so a token weighs more in a micro-batch that "
                "has fewer.\nTo weigh all alike, divide the sum of the tokens' losses by num_items_in_batch."
            )
            yield finding("loss_misscaled", message, severity="info", factor=1)
    elif weight >= _WHOLE * ranks and (factor := batches * ranks) > 1:
        source = f"{batches} accumulation steps" + f" on {ranks} ranks" * (ranks > 1)
        line = training_loop.how_to_have_the_loss_divided(run.trainer) if ranks == 1 else None
        yield finding(
            "loss_misscaled",
            f"the loss and its gradients are {factor} times too large. {_author(run)} returns a micro-batch's own "
            f"mean, and with {source} the trainer adds those up, because it expects num_items_in_batch to be used.\n"
            "Divide the summed loss by num_items_in_batch, or pass that on to the model"
            + (f", or set {line}." if line else "."),
            factor=factor,
        )


def _weight_of_means(losses: list[_Loss]) -> float | None:
    """The weight that a micro-batch's own means have in its loss. `None` if the loss may not rest on those."""
    everyones = [each.graph.terms() for each in losses]
    if len({len(each) for each in everyones}) > 1:
        everyones, losses = everyones[:1], losses[:1]
    weights, has_entropy, has_other = [], False, False
    for terms in zip(*everyones, strict=True):
        if (weight := _as_mean(terms, losses)) is None:
            has_other = True
        else:
            weights.append(weight)
            has_entropy |= terms[0].is_cross_entropy
    return sum(weights) if weights and (has_entropy or not has_other) else None


def _as_mean(terms: tuple[Term, ...], losses: list[_Loss]) -> float | None:
    """A sum is a mean if it is divided by a count of its own micro-batch. One for the whole step would not vary."""
    weight = fmean(each.weight for each in terms)
    if terms[0].reduction != "sum":
        return weight if terms[0].reduction == "mean" else None
    first = losses[0]
    if not math.isclose(terms[0].weight, weight, rel_tol=_CLOSE / 4) and first.counts():
        return max(fmean(term.weight * loss.counts()[0] for term, loss in zip(terms, losses, strict=True)), 0.0)
    divisors = (count for count in first.counts() for each in first.graph.factors() if _inverse(count, each))
    return next((weight * count for count in divisors), None)


def _inverse(count: float, factor: float) -> bool:
    return count > 1 and math.isclose(count * factor, 1, rel_tol=_CLOSE)


def _is_own(run: Run) -> bool:
    upstreams = collation.has_upstream_loss(run.trainer) and language_model.has_upstream_forward(run.model)
    return collation.collates_labels(run.trainer) and (not upstreams or language_model.has_own_loss(run.model))


def _author(run: Run) -> str:
    if user_code.overrides(run.trainer, "compute_loss"):
        return "Your compute_loss"
    return "The model" if run.trainer.compute_loss_func is None else "Your compute_loss_func"
