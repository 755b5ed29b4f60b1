"""Measures the weight that a micro-batch's labels have in its loss, from the gradient of the logits.

A micro-batch's own mean gives its labels a weight of 1 in all, whatever the class weights are. A sum that is divided by
the count of the whole step gives them their share of that count.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..data.table import IGNORED

_CHUNK = 1 << 20  # logits that are held in float32 at a time
_UNSURE = 0.6  # above this probability of its label, a position's gradient is too small to tell its weight
_PARALLEL = 0.99  # the cosine from which a gradient is that of a plain loss


@dataclass(frozen=True, kw_only=True)
class Weight:
    """The labels' part in one micro-batch's loss.

    Attributes:
        total: The sum of their weights.
        count: How many they are.
        loss: The loss that they alone would give.
    """

    total: float
    count: int
    loss: float


class LabelWeights(ABC):
    """What must be kept of the logits, until their gradient comes."""

    @staticmethod
    def of(logits: Tensor, labels: Any) -> LabelWeights | None:
        """`None` unless `labels` are classes, tokens or numbers that go with these logits."""
        if not isinstance(labels, Tensor) or logits.ndim < 2 or len(labels) != len(logits):
            return None
        labels = labels.to(logits.device)
        if labels.numel() == logits.numel() <= _CHUNK:
            return _Numbers(logits, labels)
        if labels.is_floating_point():
            return None
        if logits.ndim == 2 and labels.numel() == len(logits):
            return _Classes(logits, [labels.flatten()])
        if logits.ndim == 3 and labels.ndim == 2 and labels.shape[1] - logits.shape[1] in (0, 1):
            padded = nn.functional.pad(labels, (0, 1), value=IGNORED)
            return _Classes(logits, [padded[:, shift : shift + logits.shape[1]] for shift in (0, 1)])
        return None

    @abstractmethod
    def read(self, gradient: Tensor, scale: float, *, has_single_targets: bool) -> Weight | None:
        """The weight, given the logits' gradient and that of the loss itself. `None` for a loss of another form."""


class _Classes(LabelWeights):
    """For a cross-entropy. `alignments` are the labels as the loss may pair them with the logits."""

    def __init__(self, logits: Tensor, alignments: list[Tensor]) -> None:
        labels = torch.stack(alignments, -1).long()
        self._is_labelled = (labels >= 0) & (labels < logits.shape[-1])
        self._index = labels * self._is_labelled
        self._log_probabilities = logits.gather(-1, self._index).float() - _log_sums(logits).unsqueeze(-1)

    def read(self, gradient: Tensor, scale: float, *, has_single_targets: bool) -> Weight | None:
        pulls = -gradient.gather(-1, self._index).float() * self._is_labelled / scale
        alignment = int(pulls.flatten(0, -2).sum(0).argmax())
        is_labelled = self._is_labelled[..., alignment]
        pulls = pulls[..., alignment][is_labelled]
        log_probabilities = self._log_probabilities[..., alignment][is_labelled]
        if not has_single_targets or not pulls.sum() > 0:
            return None
        errors = -log_probabilities.expm1()
        is_unsure = errors > 1 - _UNSURE
        usual = pulls.sum() / errors.sum()
        if is_unsure.any():
            usual = (pulls / errors)[is_unsure].mean()
        weights = torch.where(is_unsure, pulls / errors, usual)
        return Weight(total=float(weights.sum()), count=len(weights), loss=float(-(weights * log_probabilities).sum()))


class _Numbers(LabelWeights):
    """For a squared error or a binary cross-entropy, where each logit has a label."""

    def __init__(self, logits: Tensor, labels: Tensor) -> None:
        self._logits = logits.flatten().to(torch.float32, copy=True)
        self._labels = labels.flatten().float()

    def read(self, gradient: Tensor, scale: float, *, has_single_targets: bool) -> Weight | None:
        logits = self._logits
        labels = self._labels
        found = gradient.flatten().float() / scale
        plain_losses: list[tuple[Tensor, Callable[[Tensor, Tensor], Tensor]]] = [
            (2 * (logits - labels), nn.functional.mse_loss),
            (logits.sigmoid() - labels, nn.functional.binary_cross_entropy_with_logits),
        ]
        for plain, loss in plain_losses:
            if len(found) > 2 and found @ plain > _PARALLEL * found.norm() * plain.norm():
                total = float(found @ plain / (plain @ plain)) * len(found)
                return Weight(total=total, count=len(found), loss=total * float(loss(logits, labels)))
        return None


def _log_sums(logits: Tensor) -> Tensor:
    """The logarithm of each position's softmax denominator, with no copy of all the logits."""
    positions = max(_CHUNK // logits.shape[-1], 1)
    rows = logits if logits.ndim == 3 else logits.unsqueeze(0)
    sums = [chunk.float().logsumexp(-1) for row in rows for chunk in row.split(positions)]
    return torch.cat(sums).view(logits.shape[:-1])
