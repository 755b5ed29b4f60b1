"""Checks that the answers that the model is to learn hold more than their ending."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from ...data import origins
from ...data.counts import supervised
from ...data.expectations import expectations, is_stored, token_table
from ...data.rendering import decode
from ...data.sample import Document, spread, text_of
from ...data.special_tokens import special_tokens
from ...data.table import IGNORED, MASKS, Array, span_sums
from ...incidents import TRAINING_SET, Incident, defaults
from ...messages import data as data_messages
from ...upstream.kinds import is_rl
from ...upstream.trl import chat
from ..base import Run
from ..extra_hooks import SampleCheck

_TOLERATED_SHARE = 0.5
_FEWEST_ROWS = 4
_SAMPLED_CONVERSATIONS = 64
_ROWS_AT_ONCE = 1024
_LONGEST_ENDING = 4  # tokens


class EmptyAnswers(SampleCheck):
    """Reads a sample's labels. Where the loss also covers the prompts, only the conversations show an empty answer."""

    name = "The search for empty answers"
    codes = defaults("nothing_to_learn")

    def on_sample(self, run: Run, documents: list[Document]) -> Iterator[Incident]:
        tokenizer = run.tokenizer
        if tokenizer is None or not documents:
            return

        @cache
        def endings() -> frozenset[int | None]:
            tokens = special_tokens(tokenizer, run.model)
            return tokens.stops | tokens.turn_endings() | {tokens.bos}

        def is_blank(token: int) -> bool:
            return token in endings() or not decode([token], tokenizer).strip()

        answers = [document.learnt.tolist() for document in documents if len(document.learnt)]
        empty = [answer for answer in answers if len(answer) <= _LONGEST_ENDING and all(map(is_blank, answer))]
        if _are_too_many(len(empty), len(answers)):
            blanks = {token for answer in empty for token in answer}
            yield _finding(run, len(empty) / len(answers), _rows_with_only(run, blanks))
        elif is_stored(run.templated) and not is_rl(run.trainer):
            yield from _silent_conversations(run, run.templated)


def _are_too_many(empty: int, sampled: int) -> bool:
    return empty >= _FEWEST_ROWS and empty > _TOLERATED_SHARE * sampled


def _silent_conversations(run: Run, dataset: Any) -> Iterator[Incident]:
    """Reads all the conversations only if too many in a sample are silent."""
    size = len(dataset)
    in_sample = _silent_rows(dataset, spread(size, _SAMPLED_CONVERSATIONS))
    if not _are_too_many(len(in_sample), min(size, _SAMPLED_CONVERSATIONS)):
        return
    rows = []
    for start in range(0, size, _ROWS_AT_ONCE):
        rows += _silent_rows(dataset, list(range(start, min(start + _ROWS_AT_ONCE, size))))
    yield _finding(run, len(rows) / size, np.array(rows))


def _silent_rows(dataset: object, numbers: list[int]) -> list[int]:
    """Those of these rows whose assistant says nothing, in any field of any turn."""

    def is_silent(row: chat.Row) -> bool:
        turns = [turn for turn in chat.conversation(row) if turn["role"] == "assistant"]
        return bool(turns) and not any(text_of(turn).strip() or turn.keys() - {"role", "content"} for turn in turns)

    rows = chat.read(dataset, numbers, chat.CHAT_COLUMNS)
    return [number for number, row in zip(numbers, rows, strict=False) if is_silent(row)]


def _rows_with_only(run: Run, blanks: set[int]) -> Array | None:
    """The user's indices of the rows whose labels are all among `blanks`; `None` if they cannot be looked up."""
    record = origins.record_of(run.trainer, run.preparations, TRAINING_SET)
    causal = expectations(run.trainer).causal
    dataset = origins.source_of(record, run.trainer.train_dataset)
    table = token_table(dataset)
    if table is None:
        return None
    rows = []
    for block in table.blocks(("labels", *MASKS)):
        if causal:
            column = block.ids
            learnt = supervised(block)
        else:
            column = block.columns.get("labels", block.ids)
            learnt = column.values != IGNORED
        said = span_sums(learnt & ~np.isin(column.values, list(blanks)), column.offsets)
        rows += (block.first + np.flatnonzero(said == 0)).tolist()
    if not rows:
        return None
    return origins.of_source(record, rows)


def _finding(run: Run, share: float, rows: Array | None) -> Incident:
    found = run.finding_from(data_messages.empty_answers(share))
    return origins.with_rows(found, TRAINING_SET, rows, "only a sample of its rows was read")
