"""Two moments that several built-in checks wait for, and that fall in different hooks from run to run."""

from typing import Any

from ..data.sample import Document, documents_in, learns_tokens, stored_documents
from .base import Check, Findings, Run

_BATCHES = 4


class ModelCheck(Check):
    """Gets the model as late as its weights are still whole: after the callbacks, unless an engine takes it apart."""

    def on_model(self, run: Run) -> Findings:
        """The model is as the script made it."""

    def before_wrapping(self, run: Run) -> Findings:
        return self.on_model(run) if run.engine.takes_model_apart else None

    def before_training(self, run: Run) -> Findings:
        return None if run.engine.takes_model_apart else self.on_model(run)


class SampleCheck(Check):
    """Gets some training documents, once: before training if they are stored, or else from the first batches."""

    follows_steps = False
    _gathered: list[Document]
    _batches = 0

    def on_sample(self, run: Run, documents: list[Document]) -> Findings:
        """There are none where the trainer has no labels that are tokens."""

    def before_training(self, run: Run) -> Findings:
        documents = run.once(stored_documents) if learns_tokens(run.trainer) else []
        self._gathered, self.follows_steps = [], documents is None
        return None if documents is None else self.on_sample(run, documents)

    def on_batch(self, run: Run, batch: Any) -> Findings:
        self._gathered += documents_in(batch, run.model)
        self._batches += 1
        return self.on_end(run) if self._batches == _BATCHES else None

    def on_end(self, run: Run) -> Findings:
        if not self.follows_steps:
            return None
        documents, self._gathered, self.follows_steps = self._gathered, [], False
        return self.on_sample(run, documents)
