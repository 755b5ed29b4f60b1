"""Reads the labels in the first batches of a model that is not causal: a seq2seq model or a classifier."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...data.batches import malformed_batch, padding_supervised
from ...data.expectations import expectations, is_stored
from ...data.special_tokens import special_tokens
from ...data.table import IGNORED, Array
from ...incidents import Incident, defaults
from ...probes.no_trace import preview_batches
from ...upstream.transformers import collation
from ..base import Check, Run

_BATCHES = 4


class FirstTargets(Check):
    name = "The check of the first labels"
    codes = defaults("padding_supervised", "malformed_row")
    follows_steps = False

    def before_training(self, run: Run) -> None:
        self._expected = expected = expectations(run.trainer)
        self._batches = self._labels = self._padding = 0
        is_read = expected.upstream_loss and collation.collates_labels(run.trainer)
        self.follows_steps = is_read and expected.target not in (None, "next token")
        self._checks_range = expected.collation is None or not is_stored(run.trainer.train_dataset)

    def on_preview(self, run: Run) -> Iterator[Incident]:
        if self.follows_steps:
            for batch in preview_batches(run.trainer, _BATCHES):
                yield from self.on_batch(run, batch)
            yield from self.on_end(run)

    def on_batch(self, run: Run, batch: Any) -> Iterator[Incident]:
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        self._batches += 1
        if isinstance(labels, torch.Tensor) and not labels.is_floating_point():
            values = labels.cpu().long().numpy()
            self._labels += int(np.count_nonzero(values != IGNORED))
            self._padding += self._on_padding(run, values, batch)
            for found in malformed_batch(batch, self._expected, "labels") if self._checks_range else ():
                self._checks_range = False
                yield found
        if self._batches >= _BATCHES:
            yield from self.on_end(run)

    def on_end(self, run: Run) -> Iterator[Incident]:
        if self.follows_steps and self._padding:
            yield padding_supervised(self._padding, self._labels)
        self.follows_steps = False

    def _on_padding(self, run: Run, labels: Array, batch: Mapping[str, Any]) -> int:
        if self._expected.target == "sequence" and labels.ndim == 2:
            tokens = special_tokens(run.tokenizer, run.model)
            runs = np.cumprod(((labels == tokens.pad) | (labels == IGNORED))[:, ::-1], 1)[:, ::-1]
            padded = (runs * (labels != IGNORED)).sum(1)
            return int(padded[padded >= (4 if tokens.pad in tokens.stops else 2)].sum())
        mask = batch.get("attention_mask")
        if self._expected.target == "class" or not isinstance(mask, torch.Tensor) or mask.shape != labels.shape:
            return 0
        return int(np.count_nonzero((labels != IGNORED) & (mask == 0).cpu().numpy()))
