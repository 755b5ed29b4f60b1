"""Reads the first training batches of a causal language model as they pass, then stands down."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from datasets import Dataset

from ..incidents import Incident, check_skipped, finding
from ..upstream import collation
from .batches import Evidence, rows_of
from .expectations import Expectations, is_stored, is_stream, tokenizer_of
from .special_tokens import special_tokens
from .untouched import detached, generators_kept

CHECK = "The check of the first batches"
BATCHES = 4
_PATIENCE = 64  # batches without any label, before that is itself the finding


class Watcher:
    """Judges the first `BATCHES` batches. `done` says that it needs no more."""

    def __init__(self, trainer: Any, expected: Expectations) -> None:
        tokens = special_tokens(tokenizer_of(trainer), trainer.model)
        self._evidence = Evidence(expected, tokens, getattr(trainer.args, "max_length", None))
        self._rows_validated = expected.collation is not None and (
            is_stored(trainer.train_dataset) or is_stream(trainer.train_dataset)
        )
        self._stored_labels_checked = self._rows_validated and not is_stream(trainer.train_dataset)
        self._batches, self._shifts_labels, self._range_reported = 0, True, False
        self.done = False

    def see(self, batch: Any) -> list[Incident]:
        rows = rows_of(batch)
        if rows is None:
            return self.close()
        self._batches += 1
        self._shifts_labels &= "shift_labels" not in batch
        self._evidence.add(rows)
        # A token that the model does not have will crash this very step, so it cannot wait for the verdict.
        found = [] if self._rows_validated or self._range_reported else self._evidence.range_findings()
        self._range_reported |= bool(found)
        waits_for_label = not self._evidence.counts["supervised"] and not self._stored_labels_checked
        return found + self.close() if self._batches >= (_PATIENCE if waits_for_label else BATCHES) else found

    def close(self) -> list[Incident]:
        """The verdict on what was seen, once."""
        if self.done or not self._batches:
            self.done = True
            return []
        self.done = True
        counts = self._evidence.counts
        if counts["supervised"] or self._stored_labels_checked or not self._evidence.expected.upstream_loss:
            return self._evidence.findings(self._shifts_labels)
        message = (
            f"the first {counts['rows']:,} rows that reached the model have no label to learn from: all are -100.\n"
            "Check that the prompts leave room under max_length, and that the collator finds the responses."
        )
        return [finding("no_supervised_tokens", message, severity="warning", cause="batches", rows=counts["rows"])]


def preview(trainer: Any, expected: Expectations) -> list[Incident]:
    """The watcher's verdict on batches that are collated here, from rows spread over the training set."""
    dataset = trainer.train_dataset
    if is_stream(dataset):
        return [check_skipped(CHECK, "reading a stream would consume it; they are checked when training starts")]
    if collation.has_own_loader(trainer):
        return [check_skipped(CHECK, "the trainer builds its own batches; they are checked when training starts")]
    watcher, found = Watcher(trainer, expected), []
    transform = dataset.format["format_kwargs"].get("transform") if isinstance(dataset, Dataset) else dataset
    with generators_kept(trainer.args.device, trainer.data_collator, transform):
        for batch in _batches(trainer, expected):
            found += watcher.see(batch)
            if watcher.done:
                break
    return found + watcher.close()


def _batches(trainer: Any, expected: Expectations) -> Iterator[Any]:
    dataset, collator, size = trainer.train_dataset, detached(trainer.data_collator), trainer.args.train_batch_size
    kept = expected.kept
    if not isinstance(dataset, Dataset):
        dataset = dataset if is_stored(dataset) else detached(dataset)
    elif kept is not None:
        dataset, kept = dataset.remove_columns([name for name in dataset.column_names if name not in kept]), None
    stride = max(len(dataset) // (BATCHES * size), 1)
    order = chain.from_iterable(range(start, len(dataset), stride) for start in range(stride))
    while indices := list(islice(order, size)):
        yield collator([_only(dataset[index], kept) for index in indices])


def _only(row: Any, kept: frozenset[str] | None) -> Any:
    """A copy of `row`, which a collator may edit in place, with the columns that the trainer would pass."""
    if not isinstance(row, dict):
        return copy.deepcopy(row)
    return copy.deepcopy({name: cell for name, cell in row.items() if kept is None or name in kept})
