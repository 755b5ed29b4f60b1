"""Looks in the first training batches for a start token that comes twice."""

from collections.abc import Iterator
from typing import Any

from ...data.batches import BatchRow, rows_of, targets_of
from ...data.special_tokens import special_tokens
from ...incidents import Incident, defaults
from ...messages.check_skipped import step_aside_on_error
from ...upstream.transformers import language_model, seq2seq
from ..base import Run
from ..batch_check import BatchCheck

_SHARE_OF_TARGETS = 0.25


class DoubleStart(BatchCheck):
    """Reads the first two tokens that a causal model, or the decoder of a seq2seq model, is given."""

    name = "The check of the start token"
    codes = defaults("double_bos")

    def begin(self, run: Run) -> bool:
        self._is_causal = language_model.is_causal(run.model)
        if not self._is_causal and not language_model.is_seq2seq(run.model):
            return False
        self._tokens = special_tokens(run.tokenizer, run.model)
        self._documents = 0
        self._with_double_bos = 0
        self._repeated_starts: list[int] = []  # the decoder's start token, for each target that begins with it
        return True

    def read(self, run: Run, batch: Any) -> None:
        if self._is_causal:
            for row in rows_of(batch) or ():
                self._read_row(row)
        else:
            self._read_targets(run, batch)

    def _read_row(self, row: BatchRow) -> None:
        bos = self._tokens.bos
        shows_padding = (row.mask is not None and not row.mask.all()) or row.positions is not None
        could_be_padding = bos == self._tokens.pad and not shows_padding
        for ids, _ in row.documents():
            if (ids == self._tokens.pad).all():
                continue
            self._documents += 1
            if len(ids) > 2 and ids[0] == ids[1] == bos and (ids != bos).any() and not could_be_padding:
                self._with_double_bos += 1

    def _read_targets(self, run: Run, batch: Any) -> None:
        targets = targets_of(batch)
        if targets is None or targets.shape[1] < 2:
            return
        with step_aside_on_error("the model cannot make its decoder's inputs from the labels"):
            starts = seq2seq.first_decoder_inputs(run.model, batch)
        if starts is None or len(starts) != len(targets):
            return
        forced = seq2seq.forced_token(run.model, "forced_bos_token_id")
        for start, target in zip(starts, targets.tolist(), strict=True):
            first, second = target[:2]
            self._documents += 1
            is_empty = all(token < 0 or token in (first, self._tokens.pad) for token in target)
            is_padded_on_the_left = first == self._tokens.pad and first == second
            if is_empty or is_padded_on_the_left:
                continue
            if first == start and first != forced:  # a forced token follows the start in generation too
                self._repeated_starts.append(start)
            elif first == second == self._tokens.bos:
                self._with_double_bos += 1

    def conclude(self, run: Run) -> Iterator[Incident]:
        tokens = self._tokens
        documents = self._documents
        repeated = len(self._repeated_starts)
        if repeated > _SHARE_OF_TARGETS * documents:
            yield run.finding(
                "double_bos",
                f"{repeated} of the first {documents} targets begin with {tokens.name(self._repeated_starts[0])}, the "
                "decoder's start token. The model puts it before the labels by itself, so the decoder reads it twice "
                "and learns to write it.\nLeave it out of each row's labels: labels = labels[1:].",
                cause="decoder",
                doubled=repeated,
                documents=documents,
            )
        doubled = self._with_double_bos
        # Where one token both starts and ends a text, a chunk may begin with two by chance.
        could_be_chance = tokens.bos in tokens.stops and (doubled < 2 or 2 * doubled <= documents)
        if doubled and not could_be_chance:
            yield run.finding(
                "double_bos",
                f"{doubled} of the first {documents} documents start with {tokens.name(tokens.bos)} twice, "
                "unlike any prompt that the model will get.\nThe text holds it already, from a chat template perhaps, "
                "and the tokenizer adds another. Remove it from the text, or tokenize with add_special_tokens=False.",
                doubled=doubled,
                documents=documents,
            )
