"""Faults in the collated batches of a causal language model. These are what the model really sees.

Only the first few batches are read, so each verdict needs evidence that a healthy run could not give by chance.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ..incidents import Incident, finding
from .expectations import Expectations
from .flaws import out_of_range, range_problem
from .special_tokens import SpecialTokens
from .table import IGNORED, Array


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
                # A mask made from the ids hides an EOS that is also the pad token. With a label, it is still learnt.
                hidden = self.mask is not None and end < len(self.ids) and not self.mask[end] and self.labels[end] >= 0
                yield self.ids[start : end + hidden], self.labels[start : end + hidden]


def rows_of(batch: Any) -> list[BatchRow] | None:
    """The rows of `batch`; `None` unless it has integer `input_ids` and `labels` of one two-dimensional shape."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.is_floating_point():
        return None

    def column(name: str) -> list[Any]:
        value = batch.get(name)
        plain = isinstance(value, torch.Tensor) and value.shape == ids.shape
        if not plain or (value.is_floating_point() and name != "attention_mask"):
            return [None] * len(ids)
        values = value.detach().cpu().long().numpy()
        return [None] * len(ids) if name == "attention_mask" and values.min(initial=0) < 0 else list(values)

    rows = list(map(BatchRow, *map(column, ("input_ids", "labels", "attention_mask", "position_ids"))))
    return rows if rows and rows[0].labels is not None else None


def malformed_batch(batch: Any, expected: Expectations, *names: str) -> Iterator[Incident]:
    """For the values of `input_ids` or `labels`, as named, that the model reads and does not have."""
    for name in names:
        limit = expected.classes if name == "labels" else expected.vocabulary
        values = batch.get(name) if isinstance(batch, Mapping) else None
        if limit is None or not isinstance(values, torch.Tensor) or values.is_floating_point():
            continue
        if name == "labels" and expected.causal:
            values = values[..., :0] if "shift_labels" in batch else values[..., 1:]
        values = values.cpu().long().numpy().ravel()
        if len(outside := values[out_of_range(name, values, limit)]):
            problem, remedy = range_problem(int(outside[0]), limit, name == "labels" and expected.labels_are_classes)
            message = f"a training batch is malformed: {name} {problem}.\n{remedy}"
            yield finding("malformed_row", message, severity="warning", column=name, value=int(outside[0]))


class BatchEvidence:
    """What the batches seen so far say. `max_length` is the length at which documents are cut, if known."""

    def __init__(self, expected: Expectations, tokens: SpecialTokens, max_length: int | None = None) -> None:
        self.expected, self.tokens, self.max_length = expected, tokens, max_length
        self.counts: Counter[str] = Counter()
        self._open_lengths: list[int] = []
        self._last_tokens: set[int] = set()
        self._longest = 0

    def add(self, rows: list[BatchRow]) -> None:
        for row in rows:
            self.counts["rows"] += 1
            self.counts["supervised"] += int(np.count_nonzero(row.labels[1:] >= 0))
            self.counts["padding"] += self._supervised_padding(row)
            for ids, labels in row.documents():
                if (ids == self.tokens.pad).all():
                    continue
                self._add_shift(ids, labels)
                self._add_start(ids, row)
                self._add_ending(ids, labels)

    def _supervised_padding(self, row: BatchRow) -> int:
        labelled, pad = row.labels != IGNORED, self.tokens.pad
        labelled[:1] = False
        if row.mask is not None and not row.mask.all():
            hidden = labelled & (row.mask == 0)
            # Where the pad token also ends a text, a mask made from the ids hides it, and its label is right.
            ends_text = np.isin(row.labels, list(self.tokens.stops)) & np.append(False, row.mask[:-1] != 0)
            return int(np.count_nonzero(hidden & ~ends_text))
        if pad is None:
            return 0
        run = int(np.cumprod((labelled & (row.ids == pad) & (row.labels == pad))[::-1]).sum())
        return run if run >= (4 if pad in self.tokens.stops else 2) else 0

    def _add_shift(self, ids: Array, labels: Array) -> None:
        telling = ids[:-1] != ids[1:]
        for direction, label, token in (("left", labels[:-1], ids[1:]), ("right", labels[1:], ids[:-1])):
            self.counts[f"could be {direction}"] += int(np.count_nonzero(telling & (label >= 0)))
            self.counts[direction] += int(np.count_nonzero(telling & (label == token)))

    def _add_start(self, ids: Array, row: BatchRow) -> None:
        bos = self.tokens.bos
        self.counts["documents"] += 1
        could_be_padding = bos == self.tokens.pad and (row.mask is None or row.mask.all()) and row.positions is None
        if len(ids) > 2 and ids[0] == ids[1] == bos and (ids != bos).any() and not could_be_padding:
            self.counts["double bos"] += 1

    def _add_ending(self, ids: Array, labels: Array) -> None:
        self._longest = max(self._longest, len(ids))
        (labelled,) = np.nonzero(labels >= 0)
        if not len(labelled):
            return
        self.counts["endings"] += 1
        stops, learnt = self.tokens.stops, labels[labelled].tolist()
        if not stops.isdisjoint(learnt[int(labelled[0] == 0) :]) or not self.tokens.markers.isdisjoint(learnt[1:][-2:]):
            self.counts["stops"] += 1
        elif not stops.isdisjoint(ids[max(labelled[-1] - 1, 1) : labelled[-1] + 2].tolist()):
            self.counts["masked stops"] += 1
        elif len(labelled) > 1:
            self._open_lengths.append(len(ids))
        self._last_tokens.update(learnt[-2:])

    def findings(self, shifts_labels: bool = True) -> list[Incident]:
        """The batch faults. `shifts_labels` is false if the batches bring `shift_labels` of their own."""
        found = [self._eos_not_supervised(), self._double_bos()]
        if self.expected.upstream_loss and shifts_labels:
            padding = self.counts["padding"]
            found += [padding_supervised(padding, self.counts["supervised"])] if padding else []
            found.append(self._labels_shifted())
        return [incident for incident in found if incident is not None]

    def _eos_not_supervised(self) -> Incident | None:
        masked, endings = self.counts["masked stops"], self.counts["endings"]
        # A document as long as the longest may be a chunk of a longer text, which rightly has no end.
        limit = min(self._longest, self.max_length or self._longest)
        absent = sum(length < limit for length in self._open_lengths) if self.tokens.eos is not None else 0
        if self.counts["stops"] or 2 * (masked + absent) <= endings or (not masked and absent < 3):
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

    def _labels_shifted(self) -> Incident | None:
        effects = {"left": "learns to predict the token after next", "right": "learns to repeat its input"}
        for direction, effect in effects.items():
            shifted, telling = self.counts[direction], self.counts[f"could be {direction}"]
            if shifted >= 4 and shifted > 0.9 * telling:
                return finding(
                    "labels_shifted",
                    f"the labels in the first batches are the inputs shifted {direction} by one. The loss shifts them "
                    f"itself, so the model {effect}.\nPass labels that line up with input_ids.",
                    direction=direction,
                    share=shifted / telling,
                )
        return None

    def _double_bos(self) -> Incident | None:
        doubled, documents = self.counts["double bos"], self.counts["documents"]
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
    labels = max(labels, padding)
    return finding(
        "padding_supervised",
        f"{padding:,} of the {labels:,} labels in the first batches ({padding / labels:.0%}) are on "
        "padding, so the model learns to predict it, and the loss looks better than it is.\n"
        f"Set the labels of padding to {IGNORED}.",
        padding_labels=padding,
        labels=labels,
    )
