"""Judges whether the labels of a step have a weight of 1 in all, as they do in the mean over one large batch.

Another total may be meant, as in a plain sum or in one term of several. So it is only named where it is just the number
of micro-batches or ranks, or its inverse.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ....incidents import Incident
from ....messages import loss as messages
from ....probes.label_weights import Weight
from ....upstream import user_code
from ....upstream.transformers import collation, language_model, training_loop
from ...base import Part, Run

_TOLERANCE = 0.05
_LEAST_WITH_SMOOTHING = 0.7  # of its true weight, what a label seems to have under label smoothing
_LEAST_FOR_TWO = 0.85  # a second term can add up to a factor of 2 by itself, so that needs a closer fit
_UNEVEN = 1.02  # the ratio of two micro-batches' counts that can be told from rounding


class _Share(NamedTuple):
    """One rank's micro-batches. `weights` are of those that have one, and `loss` is the sum of their losses."""

    batches: int
    weights: list[Weight]
    loss: float


def can_be_wrong(run: Run) -> bool:
    """Whether a step is put together from several losses."""
    return run.args.gradient_accumulation_steps > 1 or training_loop.loss_multiplier(run.trainer) > 1


def evidence(
    run: Run, weights: list[Weight | None], losses: list[Tensor | None], num_items: Any, batch: Mapping[str, Any]
) -> Part:
    """This rank's part of the evidence, from the weight and the loss of each of its micro-batches."""
    weighed = [
        (weight, float(loss)) for weight, loss in zip(weights, losses, strict=True) if weight and loss is not None
    ]
    share = _Share(
        batches=len(weights), weights=[weight for weight, _ in weighed], loss=sum(loss for _, loss in weighed)
    )
    adds_up = training_loop.adds_up_losses(run.trainer, num_items)
    has_token_labels = getattr(batch.get("labels"), "ndim", 0) > 1
    return Part(key="loss scale", value=share, conclude=partial(_verdict, run, adds_up, has_token_labels))


def _verdict(run: Run, adds_up: bool, has_token_labels: bool, shares: list[_Share]) -> Iterator[Incident]:
    batches = shares[0].batches
    if "loss_misscaled" in run.warned_of or any(len(share.weights) != batches for share in shares):
        return
    divisor = training_loop.backward_divisor(run.trainer)
    weights = [weight for share in shares for weight in share.weights]
    totals = [weight.total / divisor for weight in weights]
    step_total = sum(totals) / len(shares)  # the ranks' gradients are averaged
    multiplier = training_loop.loss_multiplier(run.trainer)

    for ranks in sorted({1, multiplier}):
        if adds_up and _are_own_means(totals, batches, ranks):
            yield too_large(run, batches, ranks)
            return

    has_no_other_term = _is_close(sum(weight.loss for weight in weights), sum(share.loss for share in shares))
    for parts, ranks in ((batches, 1), (1, multiplier), (batches, multiplier)):
        if parts * ranks > 1 and has_no_other_term and _is_close(step_total * parts * ranks, 1):
            yield run.finding_from(messages.loss_too_small(_author(run), parts, ranks))
            return

    if has_token_labels and _is_close(step_total, 1) and is_scripts_loss(run) and _weighs_alike(shares[0].weights):
        yield run.finding_from(messages.loss_is_mean_of_means(batches))


def too_large(run: Run, batches: int, ranks: int) -> Incident:
    """The finding that the means of so many micro-batches and ranks are added up."""
    setting = training_loop.how_to_have_the_loss_divided(run.trainer, ranks)
    return run.finding_from(messages.loss_too_large(_author(run), batches, ranks, setting))


def _are_own_means(totals: list[float], batches: int, ranks: int) -> bool:
    """Whether each micro-batch's labels have the weight of a whole step, times `ranks`."""
    factor = batches * ranks
    least = _LEAST_FOR_TWO if factor == 2 else _LEAST_WITH_SMOOTHING
    return factor > 1 and all(least <= total / ranks <= 1 + _TOLERANCE for total in totals)


def _weighs_alike(weights: list[Weight]) -> bool:
    """Whether micro-batches with different numbers of labels have the same weight."""
    counts = [weight.count for weight in weights]
    totals = [weight.total for weight in weights]
    count_ratio = max(counts) / min(counts)
    return count_ratio > _UNEVEN and max(totals) / min(totals) < count_ratio**0.25


def _is_close(left: float, right: float) -> bool:
    return math.isclose(left, right, rel_tol=_TOLERANCE)


def is_scripts_loss(run: Run) -> bool:
    """Whether code of the user's has a part in the loss."""
    is_upstreams = collation.has_upstream_loss(run.trainer) and language_model.has_upstream_forward(run.model)
    return not is_upstreams or language_model.has_own_loss(run.model)


def _author(run: Run) -> str:
    """What computes the loss, as the subject of a sentence."""
    if user_code.overrides(run.trainer, "compute_loss"):
        return "Your compute_loss"
    if run.trainer.compute_loss_func is not None:
        return "Your compute_loss_func"
    return "The model"
