"""Counts the rows, tokens and labels of real batches on their device, so that no step waits for a count."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from ..upstream.kinds import Trainer
from ..upstream.transformers import masking
from .expectations import Expectations, is_stored
from .table import IGNORED, Table

_TOKENS_PER_DRAW = 3  # a collator may mask whole words or spans
_UNMASKED_TOKENS = 2  # those that open and close a row


@dataclass
class Delivered:
    """The counts of some batches. Each document of a packed row counts as a row.

    Attributes:
        tokens: The input tokens, without padding.
        supervised_tokens: The labels that the loss reads.
        excused_rows: How many rows a healthy collator may be expected to leave without a label.
    """

    rows: int = 0
    tokens: int = 0
    supervised_rows: int = 0
    supervised_tokens: int = 0
    excused_rows: int = 0


def rows_show_labels(trainer: Trainer, expected: Expectations, dataset: Any) -> bool:
    """Whether the stored rows show which tokens the collator will supervise."""
    if expected.collation is None or not is_stored(dataset) or masking.draws_labels(trainer.data_collator):
        return False
    return expected.collation.labels_from_ids or not Table(dataset).names.isdisjoint({"labels", "label"})


class Tally:
    """Adds up batches. Only `read` makes the host wait for the device."""

    def __init__(self, expected: Expectations) -> None:
        self._expected = expected
        self._sums: Tensor | None = None

    def add(self, batch: Any) -> bool:
        """Counts a batch. False if it has no labels of a form that can be counted."""
        if not isinstance(batch, Mapping):
            return False
        is_shifted = "shift_labels" in batch
        labels = batch.get("shift_labels" if is_shifted else "labels")
        if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.ndim not in (1, 2):
            return False
        if not labels.numel():
            return False
        labelled = (labels != IGNORED).reshape(len(labels), -1)
        if self._expected.causal and not is_shifted:
            labelled[:, 0] = False  # nothing predicts the first token

        lengths = _lengths(batch, labelled)
        starts = _document_starts(batch, labelled)
        if starts is None:
            rows = lengths.new_full((), len(labelled))
            supervised_rows = labelled.any(1).sum()
        else:
            rows = starts.sum()
            supervised_rows = _supervised_documents(starts, labelled)
        supervised_tokens = labelled.sum()

        if is_shifted:  # the batch may be one rank's slice of each row
            excused_rows = rows
        elif self._expected.target in ("masked token", None):  # the labels may be drawn at random
            excused_rows = _unlabelled_by_chance(lengths, supervised_tokens)
        else:
            excused_rows = torch.zeros_like(rows)
        counts = torch.stack([rows, lengths.sum(), supervised_rows, supervised_tokens, excused_rows])
        self._sums = counts if self._sums is None else self._sums + counts.to(self._sums.device)
        return True

    def read(self) -> Delivered:
        """The counts so far."""
        if self._sums is None:
            return Delivered()
        return Delivered(**dict(zip((each.name for each in fields(Delivered)), self._sums.tolist(), strict=True)))


def _column(batch: Mapping[str, Any], name: str, labelled: Tensor) -> Tensor | None:
    """A column of integers or flags with a line for each row, where the labels are."""
    value = batch.get(name)
    if not isinstance(value, Tensor) or value.ndim != 2 or len(value) != len(labelled):
        return None
    return value.to(labelled.device)


def _lengths(batch: Mapping[str, Any], labelled: Tensor) -> Tensor:
    """The number of input tokens in each row, without padding. It is 0 where the inputs are no tokens."""
    ids = _column(batch, "input_ids", labelled)
    if ids is None:
        return labelled.new_zeros(len(labelled), dtype=torch.long)
    mask = _column(batch, "attention_mask", labelled)
    if mask is not None and not mask.is_floating_point():
        return (mask != 0).sum(1)
    positions = _column(batch, "position_ids", labelled)
    if positions is None:
        return labelled.new_full((len(ids),), ids.shape[1], dtype=torch.long)
    rises = positions.diff() > 0  # padding stays at one position
    return (_pad(rises, 1, 0) | _pad(rises, 0, 1)).sum(1)


def _document_starts(batch: Mapping[str, Any], labelled: Tensor) -> Tensor | None:
    """Where the positions begin to rise anew; `None` unless the batch has one position for each label."""
    positions = _column(batch, "position_ids", labelled)
    if positions is None or positions.shape != labelled.shape:
        return None
    rises = positions.diff() > 0
    return _pad(rises, 0, 1) & ~_pad(rises, 1, 0)


def _pad(flags: Tensor, left: int, right: int) -> Tensor:
    return torch.nn.functional.pad(flags, (left, right))


def _supervised_documents(starts: Tensor, labelled: Tensor) -> Tensor:
    numbers = starts.flatten().cumsum(0)  # each token's document, from 1
    labels_by_document = numbers.new_zeros(len(numbers) + 1).index_add_(0, numbers, labelled.flatten().long())
    return (labels_by_document[1:] > 0).sum()


def _unlabelled_by_chance(lengths: Tensor, supervised_tokens: Tensor) -> Tensor:
    """At most how many rows random masking leaves without a label, on average, at this batch's rate."""
    rate = supervised_tokens / lengths.sum().clamp(min=1)
    draws = (lengths - _UNMASKED_TOKENS).clamp(min=0) / _TOKENS_PER_DRAW
    return (1 - rate).clamp(min=0).pow(draws).sum().ceil().long()
