"""Reads the first training batches of a causal language model as they pass, then stands down.

Reads the labels in the first batches of a model that is not causal: a seq2seq model or a classifier.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...data.batches import BatchEvidence, malformed_batch, padding_supervised, rows_of
from ...data.expectations import expectations, is_stored, is_stream
from ...data.special_tokens import special_tokens
from ...data.table import IGNORED, Array
from ...incidents import Incident, check_skipped, defaults, finding
from ...probes.batches import preview_batches
from ...upstream.transformers import collation
from ...upstream.transformers.seams import Seams
from ..base import Check, Run

BATCHES = 4
_PATIENCE = 64  # batches without any label, before that is itself the finding


class FirstBatches(Check):
    name = "The check of the first batches"
    codes = defaults(
        "eos_not_supervised",
        "padding_supervised",
        "labels_shifted",
        "double_bos",
        "malformed_row",
        "no_supervised_tokens",
    )

    def __init__(self) -> None:
        self._evidence: BatchEvidence | None = None
        self._batches, self.follows_steps, self._shifts_labels, self._range_reported = 0, True, True, False

    def on_start(self, run: Run, seams: Seams) -> None:
        FirstBatches.__init__(self)

    def on_batch(self, run: Run, batch: Any) -> list[Incident]:
        evidence = self._evidence = self._evidence or _evidence(run)
        if evidence is None or (rows := rows_of(batch)) is None:
            return self.on_end(run)
        self._batches += 1
        self._shifts_labels &= "shift_labels" not in batch
        evidence.add(rows)
        dataset = run.trainer.train_dataset
        validated = evidence.expected.collation is not None and (is_stored(dataset) or is_stream(dataset))
        # A token that the model does not have will crash this very step, so it cannot wait for the verdict.
        names = () if validated or self._range_reported else ("input_ids", "labels")
        found = list(malformed_batch(batch, evidence.expected, *names))
        self._range_reported |= bool(found)
        has_enough = self._batches >= (_PATIENCE if _unlabelled(run, evidence) else BATCHES)
        return found + self.on_end(run) if has_enough else found

    def on_end(self, run: Run) -> list[Incident]:
        """The verdict on what was seen, once."""
        evidence, self._evidence, self.follows_steps = self._evidence, None, False
        if evidence is None or not self._batches:
            return []
        if not _unlabelled(run, evidence) or not evidence.expected.upstream_loss:
            return evidence.findings(self._shifts_labels)
        rows = evidence.counts["rows"]
        message = (
            f"the first {rows:,} rows that reached the model have no label to learn from: all are -100.\n"
            "Check that the prompts leave room under max_length, and that the collator finds the responses."
        )
        return [finding("no_supervised_tokens", message, severity="warning", cause="batches", rows=rows)]

    def on_preview(self, run: Run) -> Iterator[Incident]:
        """The verdict on batches that are collated here, from rows spread over the training set."""
        trainer, dataset, later = run.trainer, run.trainer.train_dataset, "they are checked when training starts"
        if dataset is None or _evidence(run) is None:
            return
        if is_stream(dataset):
            yield check_skipped(self.name, f"reading a stream would consume it; {later}")
        elif collation.has_own_loader(trainer):
            yield check_skipped(self.name, f"the trainer builds its own batches; {later}")
        else:
            for batch in preview_batches(trainer, BATCHES, _PATIENCE):
                yield from self.on_batch(run, batch)
                if not self.follows_steps:
                    break
            yield from self.on_end(run)


def _evidence(run: Run) -> BatchEvidence | None:
    expected = expectations(run.trainer)
    if not expected.causal or not collation.collates_labels(run.trainer):
        return None
    return BatchEvidence(expected, special_tokens(run.tokenizer, run.model), getattr(run.args, "max_length", None))


def _unlabelled(run: Run, evidence: BatchEvidence) -> bool:
    """Whether no label has been seen, here or by the search of the stored rows."""
    searched = evidence.expected.collation is not None and is_stored(run.trainer.train_dataset)
    return not evidence.counts["supervised"] and not searched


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
