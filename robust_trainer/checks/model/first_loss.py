"""Names the cause when a pretrained model starts near the loss of chance."""

from collections.abc import Iterator
from typing import Any

from ...data.expectations import expectations
from ...data.sample import Document
from ...incidents import NAMED, Incident, defaults
from ...probes.first_loss import BadStart, bad_start
from ...runtime.text import listed
from ...upstream.transformers import language_model, pretrained
from ..base import Run, Step
from ..pretrained_rows import PretrainedRowsCheck


class FirstLoss(PretrainedRowsCheck):
    """Reports the tokenizer and the weights at once, and the labels after the first step, which may show a shift."""

    name = "The check of the first loss"
    codes = defaults("tokenizer_mismatch", "weights_not_loaded", "labels_mismatch")
    rows_needed = 2
    _held: Incident | None = None
    _has_waited = False
    _brings_shifted_labels = False

    def on_rows(self, run: Run, rows: list[Document]) -> Iterator[Incident]:
        start = bad_start(run.trainer, rows, run.is_rehearsal)
        if start is None:
            return
        if start.cause == "weights":
            yield _weights_not_loaded(run, start)
        elif start.cause != "labels":
            yield _tokenizer_mismatch(run, start)
        elif expectations(run.trainer).upstream_loss and not self._brings_shifted_labels:
            self._held = _labels_mismatch(run, start)
            self.follows_steps = True
            if run.is_preview:
                yield from self._release(run)

    def on_batch(self, run: Run, batch: Any) -> Iterator[Incident]:
        if hasattr(batch, "keys") and "shift_labels" in batch:  # the loss takes those instead
            self._brings_shifted_labels = True
        yield from super().on_batch(run, batch)

    def on_step(self, run: Run, step: Step) -> Iterator[Incident]:
        """A finding of the first step is among `warned_of` only in the second."""
        if self._held and self._has_waited:
            yield from self._release(run)
        self._has_waited = True

    def on_end(self, run: Run) -> Iterator[Incident]:
        yield from super().on_end(run)
        yield from self._release(run)

    def _release(self, run: Run) -> Iterator[Incident]:
        if self._held and "labels_shifted" not in run.warned_of:
            yield self._held
        self._held = None
        self.follows_steps = False


def _symptom(start: BadStart) -> str:
    return f"the model starts with a loss of {start.loss:.1f} on a few rows, where chance gives {start.chance:.1f}"


def _evidence(start: BadStart) -> dict[str, float | None]:
    return {"loss": start.loss, "chance": start.chance, "control_loss": start.control}


def _tokenizer_mismatch(run: Run, start: BadStart) -> Incident:
    own = f"AutoTokenizer.from_pretrained({pretrained.origin(run.model)!r})"
    if start.cause == "tokenized rows":
        cause = "The rows seem to have been made by another model's tokenizer"
    elif start.control is None:
        cause = "The tokenizer seems to be another model's: through it, the model cannot read plain English either"
    else:
        cause = f"The tokenizer is another model's: through the model's own, the same text has {start.control:.1f}"
    return run.finding(
        "tokenizer_mismatch",
        f"{_symptom(start)}. {cause}.\nUse {own}, and tokenize the data again with it. "
        "If you have replaced the vocabulary on purpose, the embedding and the head must be trained.",
        **_evidence(start),
    )


def _weights_not_loaded(run: Run, start: BadStart) -> Incident:
    return run.finding(
        "weights_not_loaded",
        f"{_symptom(start)}. {pretrained.origin(run.model)} does not have {listed(list(start.weights))}, "
        "so from_pretrained has filled them with random values.\nLoad the checkpoint with the class that saved it. "
        'If its names begin with a prefix such as "_orig_mod." or "module.", save it again from the unwrapped model.',
        weights=list(start.weights[:NAMED]),
        count=len(start.weights),
        **_evidence(start),
    )


def _labels_mismatch(run: Run, start: BadStart) -> Incident:
    remedy = "Give each masked place the token that it hides as its label, and every other place -100."
    if language_model.is_causal(run.model):
        remedy = (
            "Put the prompt and the answer together in input_ids, and make labels a copy of it, "
            "with -100 where nothing is to be learnt. The model shifts them itself."
        )
    return run.finding(
        "labels_mismatch",
        f"{_symptom(start)}. The labels are not the tokens of input_ids, on which it has {start.control:.1f}.\n"
        f"{remedy}",
        **_evidence(start),
    )
