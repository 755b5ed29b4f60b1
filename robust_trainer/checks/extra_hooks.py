"""Base classes that give built-in checks two more hooks, `on_model` and `on_sample`.

Which hook of `Check` is the right time for either differs from run to run.
"""

from typing import Any

from ..data.sample import Document, documents_in, learns_tokens, stored_documents
from .base import Check, Findings, Run

_BATCHES = 4


class ModelCheck(Check):
    """A check that gets the model as late as it is whole: after the callbacks, unless an engine takes it apart."""

    def on_model(self, run: Run) -> Findings:
        """Called once, with the model as the script made it."""

    def before_wrapping(self, run: Run) -> Findings:
        if not run.engine.takes_model_apart:
            return None
        return self.on_model(run)

    def before_training(self, run: Run) -> Findings:
        if run.engine.takes_model_apart:
            return None
        return self.on_model(run)


class SampleCheck(Check):
    """A check that gets some training documents: before training if they are stored, else from the first batches."""

    follows_steps = False
    _gathered: list[Document]
    _batches = 0

    def on_sample(self, run: Run, documents: list[Document]) -> Findings:
        """Called once. There are no documents where the trainer has no labels that are tokens."""

    def before_training(self, run: Run) -> Findings:
        documents = run.once(stored_documents) if learns_tokens(run.trainer) else []
        self._gathered = []
        self.follows_steps = documents is None
        if documents is None:
            return None
        return self.on_sample(run, documents)

    def on_batch(self, run: Run, batch: Any) -> Findings:
        self._gathered += documents_in(batch, run.model)
        self._batches += 1
        if self._batches != _BATCHES:
            return None
        return self.on_end(run)

    def on_end(self, run: Run) -> Findings:
        if not self.follows_steps:
            return None
        documents = self._gathered
        self._gathered = []
        self.follows_steps = False
        return self.on_sample(run, documents)
