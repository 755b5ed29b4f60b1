"""Counts the labels that the collator delivers, where the stored rows do not show them.

The counts stay on the device. They are read after 4, 8, 16, ... steps, and after every step until there is a label.

A run without any label is stopped once it has seen a fair sample: some shuffled rows, or else one pass over the data or
half of a long run. A loss of the user's is stopped only if no step has had a gradient.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from ...data import summaries
from ...data.counts import total
from ...data.delivered import Delivered, Tally, rows_show_labels
from ...data.expectations import expectations, is_stream
from ...incidents import Incident, defaults
from ...messages import data as data_messages
from ...probes.batches import preview_batches
from ...upstream.transformers import collation, data_order
from ..base import Check, Part, Run, Step
from ..batch_check import BATCHES

_FIRST_READING = 4  # steps
_PREVIEWED_AT_MOST = 64  # batches
_FEWEST_STEPS = 32  # before a run is stopped
_FAIR_SAMPLE = 128  # random rows; if 5% of the data had labels, so many would all lack one in 1 of 700 runs
_LONG_STRETCH = 1000  # rows in an order that may be sorted
_SIGMAS = 3


class DeliveredLabels(Check):
    """Stops a run whose batches supervise nothing, and warns where many of their rows have no label."""

    name = "The count of the labels in the batches"
    codes = defaults("no_supervised_tokens", "data_truncated", "data_summary")
    follows_steps = False

    def before_training(self, run: Run) -> None:
        trainer = run.trainer
        expected = expectations(trainer)
        self._expected = expected
        self._needs_labels = expected.upstream_loss and expected.target is not None
        self._tally = Tally(expected)
        self._steps = 0
        self._next_reading = _FIRST_READING
        self._first_epoch = math.ceil(trainer.state.epoch or 0)
        self._had_gradients = False
        self._has_warned = False
        self._is_surveyed = rows_show_labels(trainer, expected, trainer.train_dataset)
        is_searched = self._is_surveyed and expected.causal  # by `Supervision`
        self.follows_steps = collation.collates_labels(trainer) and not is_searched

    def on_preview(self, run: Run) -> Iterator[Incident]:
        if not self.follows_steps or self._is_surveyed or self._expected.target is None:
            return
        for number, batch in enumerate(preview_batches(run.trainer, BATCHES, _PREVIEWED_AT_MOST), 1):
            if not self._tally.add(batch):
                return
            if number >= BATCHES and self._tally.read().supervised_tokens:
                break
        counts = self._tally.read()
        if counts.supervised_tokens:
            yield from self._share_of_rows(run, counts, is_complete=False)
            yield from self._summary(run, counts)
        elif counts.rows and self._needs_labels:
            yield run.finding_from(data_messages.no_labels_in_batches(counts.rows, is_certain=False))

    def on_batch(self, run: Run, batch: Any) -> None:
        self.follows_steps = self._tally.add(batch)

    def on_step(self, run: Run, step: Step) -> Iterator[Part]:
        self._steps += 1
        self._had_gradients |= bool(step.grad_norm)
        if self._steps >= self._next_reading:
            self._next_reading = 2 * self._steps
            yield self._part(run, is_last=False)

    def on_end(self, run: Run) -> Iterator[Part]:
        if self.follows_steps:
            yield self._part(run, is_last=True)

    def _part(self, run: Run, is_last: bool) -> Part:
        key = f"{self.name}, {self._steps}, {is_last}"
        return Part(key=key, value=self._tally.read(), conclude=partial(self._conclude, run, is_last))

    def _conclude(self, run: Run, is_last: bool, by_rank: list[Delivered]) -> Iterator[Incident]:
        counts = total(by_rank, Delivered)
        if len(by_rank) < run.world_size or not counts.rows:  # some rank's batches could not be counted
            return
        if not counts.supervised_tokens:
            yield from self._no_labels(run, counts.rows, is_last)
        elif self._is_surveyed:
            self.follows_steps = False
        else:
            is_complete = self._has_read_all(run)
            if is_last or is_complete or counts.rows >= _LONG_STRETCH or _is_shuffled(run):
                yield from self._share_of_rows(run, counts, is_complete)
            if is_last:
                yield from self._summary(run, counts)

    def _has_read_all(self, run: Run) -> bool:
        """Whether a whole pass over the data was counted. For a stream, upstream also calls the whole run an epoch."""
        passes = (run.trainer.state.epoch or 0) - self._first_epoch
        if is_stream(run.trainer.train_dataset):
            return passes > 1
        return passes >= 1

    def _no_labels(self, run: Run, rows: int, is_last: bool) -> Iterator[Incident]:
        if self._had_gradients and not self._needs_labels:  # this loss learns without them
            return
        self._next_reading = self._steps + 1
        if self._none_will_come(run, rows, is_last):
            self.follows_steps = False
            yield run.finding_from(data_messages.no_labels_in_batches(rows, is_certain=True))
        elif not self._has_warned and (is_last or rows >= _LONG_STRETCH):
            self._has_warned = True
            yield run.finding_from(data_messages.no_labels_in_batches(rows, is_certain=False))

    def _none_will_come(self, run: Run, rows: int, is_last: bool) -> bool:
        """Whether batches without any label speak for the run, and are not just one stretch of sorted data."""
        is_whole_run = run.resumed is None
        if self._steps < _FEWEST_STEPS and not is_last:
            return False
        if self._has_read_all(run):
            return True
        if _is_shuffled(run):
            return rows >= _FAIR_SAMPLE or (is_last and is_whole_run)
        is_half_spent = 2 * self._steps >= run.trainer.state.max_steps
        return is_whole_run and is_half_spent and rows >= _LONG_STRETCH

    def _share_of_rows(self, run: Run, counts: Delivered, is_complete: bool) -> Iterator[Incident]:
        """Unless the count `is_complete`, a share must be over the tolerated one by more than chance."""
        tolerated = summaries.TOLERATED_LOSS * counts.rows + counts.excused_rows
        if not is_complete or counts.excused_rows:
            tolerated += _SIGMAS * math.sqrt(tolerated)
        if self._has_warned or counts.rows - counts.supervised_rows <= tolerated:
            return
        self._has_warned = True
        found = run.finding_from(summaries.unsupervised_in_batches(counts))
        if not self._expected.upstream_loss:  # it may learn from such rows too
            found = found.with_severity("info")
        yield found

    def _summary(self, run: Run, counts: Delivered) -> Iterator[Incident]:
        if self._expected.target not in (None, "class"):  # whose labels are not known to be tokens
            yield run.finding_from(summaries.summary_of_batches(counts))


def _is_shuffled(run: Run) -> bool:
    return not is_stream(run.trainer.train_dataset) and data_order.is_shuffled(run.trainer)
