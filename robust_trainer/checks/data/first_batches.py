"""Reads the first training batches as they pass, and then stands down. `check()` makes stand-ins for them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ...data.batches import BatchEvidence, padding_supervised, rows_of
from ...data.expectations import expectations, is_stored, is_stream
from ...data.flaws import malformed_batch
from ...data.special_tokens import special_tokens
from ...data.table import IGNORED, Array
from ...incidents import Incident, defaults
from ...messages import data as data_messages
from ...messages.check_skipped import check_skipped
from ...probes.batches import preview_batches
from ...upstream.transformers import collation
from ...upstream.transformers.seams import Seams
from ..base import Check, Run

_BATCHES = 4
_PATIENCE = 64  # batches without any label, before that is itself the finding


class FirstBatches(Check):
    """Judges the tokens and labels that a causal language model really gets."""

    name = "The check of the first batches"
    codes = defaults(
        "eos_not_supervised",
        "padding_supervised",
        "double_bos",
        "malformed_row",
        "no_supervised_tokens",
    )

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self.follows_steps = True
        self._evidence: BatchEvidence | None = None
        self._batches = 0
        self._shifts_labels = True
        self._range_reported = False

    def on_start(self, run: Run, seams: Seams) -> None:
        self._reset()

    def on_batch(self, run: Run, batch: Any) -> list[Incident]:
        if self._evidence is None:
            self._evidence = _new_evidence(run)
        evidence = self._evidence
        if evidence is None or (rows := rows_of(batch)) is None:
            return self.on_end(run)
        self._batches += 1
        if "shift_labels" in batch:
            self._shifts_labels = False
        evidence.add(rows)

        found: list[Incident] = []
        dataset = run.trainer.train_dataset
        rows_are_validated = evidence.expected.collation is not None and (is_stored(dataset) or is_stream(dataset))
        if not rows_are_validated and not self._range_reported:
            # A token that the model does not have will crash this very step, so it cannot wait for the verdict.
            found += malformed_batch(batch, evidence.expected, "input_ids", "labels")
            self._range_reported = bool(found)
        needed = _PATIENCE if _is_unlabelled(run, evidence) else _BATCHES
        if self._batches >= needed:
            found += self.on_end(run)
        return found

    def on_end(self, run: Run) -> list[Incident]:
        """Gives the verdict on what was seen, once."""
        evidence = self._evidence
        self._evidence = None
        self.follows_steps = False
        if evidence is None or not self._batches:
            return []
        if _is_unlabelled(run, evidence) and evidence.expected.upstream_loss:
            return [data_messages.no_labels_in_first_batches(evidence.rows)]
        return evidence.findings(self._shifts_labels)

    def on_preview(self, run: Run) -> Iterator[Incident]:
        dataset = run.trainer.train_dataset
        if dataset is None or _new_evidence(run) is None:
            return
        later = "they are checked when training starts"
        if is_stream(dataset):
            yield check_skipped(self.name, f"reading a stream would consume it; {later}")
        elif collation.has_own_loader(run.trainer):
            yield check_skipped(self.name, f"the trainer builds its own batches; {later}")
        else:
            yield from _preview(self, run, at_most=_PATIENCE)


def _new_evidence(run: Run) -> BatchEvidence | None:
    """`None` unless the batches are the tokens and labels of a causal language model."""
    expected = expectations(run.trainer)
    if not expected.causal or not collation.collates_labels(run.trainer):
        return None
    return BatchEvidence(expected, special_tokens(run.tokenizer, run.model), getattr(run.args, "max_length", None))


def _is_unlabelled(run: Run, evidence: BatchEvidence) -> bool:
    """Whether no label has been seen, here or by the search of the stored rows."""
    searched = evidence.expected.collation is not None and is_stored(run.trainer.train_dataset)
    return not evidence.supervised and not searched


class FirstTargets(Check):
    """Judges the labels of a model that is not causal: a seq2seq model or a classifier."""

    name = "The check of the first labels"
    codes = defaults("padding_supervised", "malformed_row")
    follows_steps = False

    def before_training(self, run: Run) -> None:
        expected = expectations(run.trainer)
        self._expected = expected
        self._batches = 0
        self._labels = 0
        self._padding = 0
        is_read = expected.upstream_loss and collation.collates_labels(run.trainer)
        self.follows_steps = is_read and expected.target not in (None, "next token")
        self._checks_range = expected.collation is None or not is_stored(run.trainer.train_dataset)

    def on_preview(self, run: Run) -> Iterator[Incident]:
        if self.follows_steps:
            yield from _preview(self, run, at_most=_BATCHES)

    def on_batch(self, run: Run, batch: Any) -> Iterator[Incident]:
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        self._batches += 1
        if isinstance(labels, torch.Tensor) and not labels.is_floating_point():
            values = labels.cpu().long().numpy()
            self._labels += int(np.count_nonzero(values != IGNORED))
            self._padding += self._labels_on_padding(run, values, batch)
            if self._checks_range:
                found = list(malformed_batch(batch, self._expected, "labels"))
                self._checks_range = not found
                yield from found
        if self._batches >= _BATCHES:
            yield from self.on_end(run)

    def on_end(self, run: Run) -> Iterator[Incident]:
        if self.follows_steps and self._padding:
            yield padding_supervised(self._padding, self._labels)
        self.follows_steps = False

    def _labels_on_padding(self, run: Run, labels: Array, batch: Mapping[str, Any]) -> int:
        if self._expected.target == "sequence" and labels.ndim == 2:
            tokens = special_tokens(run.tokenizer, run.model)
            could_be_padding = (labels == tokens.pad) | (labels == IGNORED)
            is_trailing = np.cumprod(could_be_padding[:, ::-1], 1)[:, ::-1]
            by_row = (is_trailing * (labels != IGNORED)).sum(1)
            return int(by_row[by_row >= tokens.shortest_padding].sum())
        mask = batch.get("attention_mask")
        if self._expected.target == "class" or not isinstance(mask, torch.Tensor) or mask.shape != labels.shape:
            return 0
        return int(np.count_nonzero((labels != IGNORED) & (mask == 0).cpu().numpy()))


def _preview(check: FirstBatches | FirstTargets, run: Run, at_most: int) -> Iterator[Incident]:
    """Shows `check` batches from all over the training set, as training would, until it has seen enough."""
    for batch in preview_batches(run.trainer, _BATCHES, at_most):
        yield from check.on_batch(run, batch)
        if not check.follows_steps:
            break
    yield from check.on_end(run)
