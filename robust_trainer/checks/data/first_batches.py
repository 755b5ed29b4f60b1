"""Looks in the first training batches for labels on padding, and for tokens or labels that the model lacks.

A seq2seq target counts as padded if it ends with two pad tokens that have labels, or four where that token also ends a
text. For a token classifier or a masked language model, padding is where `attention_mask` is 0.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...data.batches import BatchRow, rows_of
from ...data.expectations import expectations, is_stored, is_stream
from ...data.flaws import malformed_batch
from ...data.special_tokens import SpecialTokens, special_tokens
from ...data.table import IGNORED, Array
from ...incidents import Incident, defaults
from ...messages.check_skipped import check_skipped
from ...upstream.transformers import collation
from ..base import Run
from ..batch_check import BatchCheck


class FirstBatches(BatchCheck):
    """Judges the tokens and labels that a language model or a classifier really gets."""

    name = "The check of the first batches"
    codes = defaults("padding_supervised", "malformed_row")

    def begin(self, run: Run) -> bool:
        expected = expectations(run.trainer)
        dataset = run.trainer.train_dataset
        self._expected = expected
        self._labels = 0
        self._padding = 0
        rows_are_validated = is_stored(dataset) or (expected.causal and is_stream(dataset))
        self._checks_range = expected.collation is None or not rows_are_validated
        return expected.causal or (expected.upstream_loss and expected.target is not None)

    def on_preview(self, run: Run) -> Iterable[Any]:
        later = "they are checked when training starts"
        if self.follows_steps and self._expected.causal and run.trainer.train_dataset is not None:
            if is_stream(run.trainer.train_dataset):
                return [check_skipped(self.name, f"reading a stream would consume it; {later}")]
            if collation.has_own_loader(run.trainer):
                return [check_skipped(self.name, f"the trainer builds its own batches; {later}")]
        return super().on_preview(run)

    def read(self, run: Run, batch: Any) -> Iterator[Incident]:
        if self._expected.causal:
            is_read = self._read_tokens(run, batch)
            columns = ["input_ids", "labels"]
        else:
            is_read = self._read_targets(run, batch)
            columns = ["labels"]
        if is_read and self._checks_range:
            # A token that the model does not have will crash this very step, so it cannot wait for the verdict.
            found = list(malformed_batch(batch, self._expected, *columns))
            self._checks_range = not found
            yield from map(run.finding_from, found)

    def conclude(self, run: Run) -> Iterator[Incident]:
        if not self._padding:
            return
        labels = max(self._labels, self._padding)
        yield run.finding(
            "padding_supervised",
            f"{self._padding:,} of the {labels:,} labels in the first batches ({self._padding / labels:.0%}) are on "
            "padding, so the model learns to predict it, and the loss looks better than it is.\n"
            f"Set the labels of padding to {IGNORED}. Find it by attention_mask or by length, and not by its token, "
            "which may also be the one that ends a text.",
            padding_labels=self._padding,
            labels=labels,
        )

    def _read_tokens(self, run: Run, batch: Any) -> bool:
        """Counts the labels of a causal model. False if the batch has none."""
        rows = rows_of(batch)
        if rows is None:
            return False
        if self._expected.upstream_loss and "shift_labels" not in batch:
            tokens = special_tokens(run.tokenizer, run.model)
            self._labels += sum(int(np.count_nonzero(row.labels[1:] >= 0)) for row in rows)
            self._padding += sum(_padding_in_row(row, tokens) for row in rows)
        return True

    def _read_targets(self, run: Run, batch: Any) -> bool:
        """Counts the labels of any other model. False if the batch has none."""
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return False
        values = labels.cpu().long().numpy()
        self._labels += int(np.count_nonzero(values != IGNORED))
        mask = batch.get("attention_mask")
        if self._expected.target == "sequence" and values.ndim == 2:
            self._padding += _padding_in_targets(values, special_tokens(run.tokenizer, run.model))
        elif self._expected.target != "class" and isinstance(mask, torch.Tensor) and mask.shape == values.shape:
            self._padding += int(np.count_nonzero((values != IGNORED) & (mask == 0).cpu().numpy()))
        return True


def _padding_in_row(row: BatchRow, tokens: SpecialTokens) -> int:
    """How many labels of a causal model's row are on padding."""
    labelled = row.labels != IGNORED
    labelled[:1] = False
    if row.mask is not None and not row.mask.all():
        hidden = labelled & (row.mask == 0)
        # Where the pad token also ends a text, a mask made from the ids hides it, and its label is right.
        ends_text = np.isin(row.labels, list(tokens.stops)) & np.append(False, row.mask[:-1] != 0)
        return int(np.count_nonzero(hidden & ~ends_text))
    if tokens.pad is None:
        return 0
    is_labelled_pad = labelled & (row.ids == tokens.pad) & (row.labels == tokens.pad)
    trailing = int(np.cumprod(is_labelled_pad[::-1]).sum())
    if trailing >= tokens.shortest_padding:
        return trailing
    return 0


def _padding_in_targets(labels: Array, tokens: SpecialTokens) -> int:
    """How many labels of a seq2seq model are padding."""
    could_be_padding = (labels == tokens.pad) | (labels == IGNORED)
    is_trailing = np.cumprod(could_be_padding[:, ::-1], 1)[:, ::-1]
    by_row = (is_trailing * (labels != IGNORED)).sum(1)
    return int(by_row[by_row >= tokens.shortest_padding].sum())
