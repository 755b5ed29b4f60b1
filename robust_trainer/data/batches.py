"""Faults in the collated batches of a causal language model. These are what the model really sees.

Only the first few batches are read, so each verdict needs evidence that a healthy run could not give by chance.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ..incidents import Incident, finding
from .expectations import Expectations
from .special_tokens import SpecialTokens
from .table import IGNORED, Array

_FEWEST_WITHOUT_END = 3  # documents


@dataclass(frozen=True)
class BatchRow:
    """One row of a batch, on the host. `mask` and `positions` are `None` where the batch has no plain ones."""

    ids: Array
    labels: Array
    mask: Array | None
    positions: Array | None

    def documents(self) -> Iterator[tuple[Array, Array]]:
        """The ids and labels of each document, without masked padding."""
        breaks = np.zeros(len(self.ids), bool)
        if self.positions is not None:
            breaks[1:] |= np.diff(self.positions) < 0
        if self.mask is not None:
            breaks[1:] |= np.diff(self.mask) != 0
        for start, end in pairwise([0, *np.flatnonzero(breaks), len(self.ids)]):
            if end > start and (self.mask is None or self.mask[start]):
                stop = end + 1 if self._is_hidden_but_learnt(end) else end
                yield self.ids[start:stop], self.labels[start:stop]

    def _is_hidden_but_learnt(self, place: int) -> bool:
        """A mask made from the ids hides an EOS that is also the pad token. With a label, it is still learnt."""
        if self.mask is None or place >= len(self.ids):
            return False
        return bool(not self.mask[place] and self.labels[place] >= 0)


def rows_of(batch: Any) -> list[BatchRow] | None:
    """The rows of `batch`; `None` unless it has integer `input_ids` and `labels` of one two-dimensional shape."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.is_floating_point():
        return None

    def column(name: str) -> list[Any]:
        value = batch.get(name)
        absent = [None] * len(ids)
        if not isinstance(value, torch.Tensor) or value.shape != ids.shape:
            return absent
        if value.is_floating_point() and name != "attention_mask":
            return absent
        values = value.detach().cpu().long().numpy()
        if name == "attention_mask" and values.min(initial=0) < 0:  # an additive mask
            return absent
        return list(values)

    columns = [column(name) for name in ("input_ids", "labels", "attention_mask", "position_ids")]
    rows = [
        BatchRow(ids=tokens, labels=labels, mask=mask, positions=positions)
        for tokens, labels, mask, positions in zip(*columns, strict=True)
    ]
    if rows and rows[0].labels is not None:
        return rows
    return None


class BatchEvidence:
    """Collects what the first batches show, and gives the verdict on it.

    Attributes:
        max_length: The length at which documents are cut, if known.
        rows: How many rows were seen.
        supervised: How many of their tokens the loss reads.
    """

    def __init__(self, expected: Expectations, tokens: SpecialTokens, max_length: int | None = None) -> None:
        self.expected = expected
        self.tokens = tokens
        self.max_length = max_length
        self.rows = 0
        self.supervised = 0
        self._padding_labels = 0
        self._documents = 0
        self._with_double_bos = 0
        self._with_labels = 0  # documents, as are the next two
        self._with_stop = 0
        self._with_masked_stop = 0
        self._lengths_without_stop: list[int] = []
        self._last_tokens: set[int] = set()
        self._longest = 0

    def add(self, rows: list[BatchRow]) -> None:
        """Takes in the rows of one batch."""
        for row in rows:
            self.rows += 1
            self.supervised += int(np.count_nonzero(row.labels[1:] >= 0))
            self._padding_labels += self._supervised_padding(row)
            for ids, labels in row.documents():
                if (ids == self.tokens.pad).all():
                    continue
                self._add_start(ids, row)
                self._add_ending(ids, labels)

    def _supervised_padding(self, row: BatchRow) -> int:
        pad = self.tokens.pad
        labelled = row.labels != IGNORED
        labelled[:1] = False
        if row.mask is not None and not row.mask.all():
            hidden = labelled & (row.mask == 0)
            # Where the pad token also ends a text, a mask made from the ids hides it, and its label is right.
            ends_text = np.isin(row.labels, list(self.tokens.stops)) & np.append(False, row.mask[:-1] != 0)
            return int(np.count_nonzero(hidden & ~ends_text))
        if pad is None:
            return 0
        is_labelled_pad = labelled & (row.ids == pad) & (row.labels == pad)
        trailing = int(np.cumprod(is_labelled_pad[::-1]).sum())
        if trailing >= self.tokens.shortest_padding:
            return trailing
        return 0

    def _add_start(self, ids: Array, row: BatchRow) -> None:
        bos = self.tokens.bos
        self._documents += 1
        could_be_padding = bos == self.tokens.pad and (row.mask is None or row.mask.all()) and row.positions is None
        if len(ids) > 2 and ids[0] == ids[1] == bos and (ids != bos).any() and not could_be_padding:
            self._with_double_bos += 1

    def _add_ending(self, ids: Array, labels: Array) -> None:
        self._longest = max(self._longest, len(ids))
        (labelled,) = np.nonzero(labels >= 0)
        if not len(labelled):
            return
        self._with_labels += 1
        stops = self.tokens.stops
        learnt = labels[labelled].tolist()
        predicted = labels[labelled[labelled > 0]].tolist()
        around_last_label = ids[max(labelled[-1] - 1, 1) : labelled[-1] + 2].tolist()
        if not stops.isdisjoint(predicted) or not self.tokens.markers.isdisjoint(learnt[1:][-2:]):
            self._with_stop += 1
        elif not stops.isdisjoint(around_last_label):
            self._with_masked_stop += 1
        elif len(labelled) > 1:
            self._lengths_without_stop.append(len(ids))
        self._last_tokens.update(learnt[-2:])

    def findings(self, shifts_labels: bool = True) -> list[Incident]:
        """The batch faults. `shifts_labels` is false if the batches bring `shift_labels` of their own."""
        found = [self._eos_not_supervised(), self._double_bos()]
        if self.expected.upstream_loss and shifts_labels and self._padding_labels:
            found.append(padding_supervised(self._padding_labels, self.supervised))
        return [incident for incident in found if incident is not None]

    def _eos_not_supervised(self) -> Incident | None:
        masked = self._with_masked_stop
        endings = self._with_labels
        # A document as long as the longest may be a chunk of a longer text, which rightly has no end.
        limit = min(self._longest, self.max_length or self._longest)
        absent = sum(length < limit for length in self._lengths_without_stop) if self.tokens.eos is not None else 0
        if self._with_stop or 2 * (masked + absent) <= endings or (not masked and absent < _FEWEST_WITHOUT_END):
            return None
        if not self._last_tokens.isdisjoint(self.tokens.turn_endings()):
            return None
        if not masked:
            cause = f"The texts do not end with {self.tokens.name(self.tokens.eos)}: append it to each."
        elif self.tokens.pad in self.tokens.stops:
            cause = (
                f"{self.tokens.name(self.tokens.pad)} is also the pad token, and its label is masked as padding. "
                "Use another pad token, or mask labels by attention_mask rather than by token id."
            )
        else:
            cause = "It is in the inputs, but its label is masked: extend the labels or the loss mask over it."
        return finding(
            "eos_not_supervised",
            f"none of the first {endings} documents has a label for the end-of-sequence token, so the model will "
            f"not learn to stop.\n{cause}",
            documents=endings,
            masked=masked,
            absent=absent,
        )

    def _double_bos(self) -> Incident | None:
        doubled = self._with_double_bos
        documents = self._documents
        # Where one token both starts and ends a text, a chunk may begin with two by chance.
        if not doubled or (self.tokens.bos in self.tokens.stops and (doubled < 2 or 2 * doubled <= documents)):
            return None
        return finding(
            "double_bos",
            f"{doubled} of the first {documents} documents start with {self.tokens.name(self.tokens.bos)} twice, "
            "unlike any prompt that the model will get.\nThe text holds it already, from a chat template perhaps, "
            "and the tokenizer adds another. Remove it from the text, or tokenize with add_special_tokens=False.",
            doubled=doubled,
            documents=documents,
        )


def padding_supervised(padding: int, labels: int) -> Incident:
    """The finding that `padding` of so many `labels` are on padding."""
    labels = max(labels, padding)
    return finding(
        "padding_supervised",
        f"{padding:,} of the {labels:,} labels in the first batches ({padding / labels:.0%}) are on "
        "padding, so the model learns to predict it, and the loss looks better than it is.\n"
        f"Set the labels of padding to {IGNORED}.",
        padding_labels=padding,
        labels=labels,
    )
