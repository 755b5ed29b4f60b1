"""The base class of checks that use a pretrained language model as an instrument on a few training rows."""

from collections.abc import Iterator
from typing import Any

from ..data import model_rows
from ..data.sample import Document, stored_documents
from ..incidents import Incident
from ..probes.batches import preview_batches
from ..upstream.kinds import is_rl
from ..upstream.transformers import collation, language_model, pretrained
from .base import Check, Run

_MOST_BATCHES = 32


def can_be_scored(run: Run) -> bool:
    """Whether the run is at its start, with a model of text that may have come from a checkpoint."""
    model = run.model
    if run.resumed or run.trainer.train_dataset is None or is_rl(run.trainer) or not pretrained.origin(model):
        return False
    writes_tokens = language_model.target(model) in ("next token", "sequence", "masked token")
    return writes_tokens and language_model.is_text_only(model)


def stored_rows(run: Run) -> list[Document] | None:
    """A sample of the stored rows; `None` where only the batches can tell what the model gets."""
    rows = None
    if language_model.is_causal(run.model):
        rows = run.once(stored_documents)
    elif language_model.is_seq2seq(run.model) and collation.collates_labels(run.trainer):
        rows = run.once(model_rows.stored_pairs)
    if rows is None:
        return None
    return model_rows.without_padding(run.trainer, rows)


class PretrainedRowsCheck(Check):
    """A check of rank 0 that gets some rows: before training if they are stored, and else from the first batches.

    Attributes:
        rows_needed: How many rows it waits for, when they come in batches.
    """

    follows_steps = False
    rows_needed = 1
    _awaits_rows = False

    def on_rows(self, run: Run, rows: list[Document]) -> Iterator[Incident]:
        """Called at most once."""
        raise NotImplementedError

    def before_training(self, run: Run) -> Iterator[Incident]:
        self._gathered: list[Document] = []
        self._batches = 0
        if run.rank != 0 or not can_be_scored(run):
            return
        rows = stored_rows(run)
        if rows is None:
            self._awaits_rows = True
            self.follows_steps = True
        elif rows:
            yield from self.on_rows(run, rows)

    def on_preview(self, run: Run) -> Iterator[Incident]:
        if not self._awaits_rows:
            return
        for batch in preview_batches(run.trainer, 1, at_most=_MOST_BATCHES):
            yield from self.on_batch(run, batch)
            if not self._awaits_rows:
                return
        yield from self._hand_over(run)

    def on_batch(self, run: Run, batch: Any) -> Iterator[Incident]:
        if not self._awaits_rows:
            return
        self._gathered += model_rows.without_padding(run.trainer, model_rows.rows_in(batch, run.model))
        self._batches += 1
        if len(self._gathered) >= self.rows_needed or self._batches >= _MOST_BATCHES:
            yield from self._hand_over(run)

    def on_end(self, run: Run) -> Iterator[Incident]:
        if self._awaits_rows:
            yield from self._hand_over(run)

    def _hand_over(self, run: Run) -> Iterator[Incident]:
        rows = self._gathered
        self._gathered = []
        self._awaits_rows = False
        self.follows_steps = False
        if rows:
            yield from self.on_rows(run, rows)
