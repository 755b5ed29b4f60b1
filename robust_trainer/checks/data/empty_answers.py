"""Checks that the rows have answers for the model to learn, and that these hold more than their ending."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from ...data import origins
from ...data.counts import supervised
from ...data.exchanges import answer_start, reply_opening
from ...data.expectations import expectations, is_stored, token_table
from ...data.rendering import decode
from ...data.sample import Document, spread, text_of
from ...data.special_tokens import special_tokens
from ...data.table import IGNORED, MASKS, Array, span_sums
from ...incidents import TRAINING_SET, Incident, defaults
from ...messages import data as data_messages
from ...upstream import unsloth
from ...upstream.kinds import is_rl
from ...upstream.trl import chat
from ..base import Run
from ..extra_hooks import SampleCheck

_TOLERATED_SHARE = 0.5
_FEWEST_ROWS = 4
_SAMPLED_CONVERSATIONS = 64
_SAMPLED_TEXTS = 32
_ROWS_AT_ONCE = 1024
_LONGEST_ENDING = 4  # tokens, as is the next
_LONGEST_CUE = 12
# A word and a colon, as in "### Response:", perhaps with a placeholder that was not filled in.
_CUE = re.compile(r"[^\W\d_]+ ?[:\uff1a](\s*\{ ?[^\W\d]\w* ?\})?$")
_ASKING_ROLES = {"system", "user", "human"}


class EmptyAnswers(SampleCheck):
    """Reads a sample's labels. Where the loss also covers the prompts, it reads the conversations or the texts."""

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

        @cache
        def is_blank(token: int) -> bool:
            return token in endings() or not decode([token], tokenizer).strip()

        answers = [document.learnt.tolist() for document in documents if len(document.learnt)]
        empty = [answer for answer in answers if len(answer) <= _LONGEST_ENDING and all(map(is_blank, answer))]
        if _are_too_many(len(empty), len(answers)):
            blanks = {token for answer in empty for token in answer}
            yield _finding(run, len(empty) / len(answers), _rows_with_only(run, blanks))
        elif is_stored(run.templated) and not is_rl(run.trainer) and (silent := _silent_conversations(run)):
            yield silent
        elif expectations(run.trainer).causal:
            sample = [documents[number] for number in spread(len(documents), _SAMPLED_TEXTS)]
            yield from _texts_without_answers(run, sample, is_blank)


def _are_too_many(empty: int, sampled: int) -> bool:
    return empty >= _FEWEST_ROWS and empty > _TOLERATED_SHARE * sampled


def _texts_without_answers(run: Run, documents: list[Document], is_blank: Callable[[int], bool]) -> Iterator[Incident]:
    """Finds texts that all end with the words that ask for an answer, as a template for inference does."""
    opening = reply_opening(run.trainer)
    texts = [document for document in documents if answer_start(document, []) is None]
    cues = Counter(_unanswered_cue(run, text, opening, is_blank) for text in texts)
    del cues[""]
    for cue, count in cues.most_common(1):
        if _are_too_many(count, len(documents)):
            yield run.finding_from(data_messages.texts_without_answers(count / len(documents), cue))


def _unanswered_cue(run: Run, text: Document, opening: list[int], is_blank: Callable[[int], bool]) -> str:
    """The cue with which a text ends; empty if there is none. One that it has had before may end a dialogue's turn."""
    if (start := answer_start(text, opening)) is not None:
        reply = Document(ids=text.ids[start:], labels=text.labels[start:]).learnt.tolist()
        return decode(opening, run.tokenizer).strip() if all(map(is_blank, reply)) else ""
    ids = text.learnt.tolist()
    while ids and is_blank(ids[-1]):
        ids.pop()
    cue = _CUE.search(decode(ids[-_LONGEST_CUE:], run.tokenizer).rstrip())
    if cue is None or decode(ids, run.tokenizer).count(cue[0]) > 1:
        return ""
    return cue[0]


def _silent_conversations(run: Run) -> Incident | None:
    """Reads all the conversations only if too many in a sample are silent."""
    size = len(run.templated)
    in_sample = _silent_rows(run, spread(size, _SAMPLED_CONVERSATIONS))
    if not _are_too_many(len(in_sample), min(size, _SAMPLED_CONVERSATIONS)):
        return None
    rows = []
    for start in range(0, size, _ROWS_AT_ONCE):
        rows += _silent_rows(run, list(range(start, min(start + _ROWS_AT_ONCE, size))))
    return _finding(run, len(rows) / size, np.array(rows))


def _silent_rows(run: Run, numbers: list[int]) -> list[int]:
    """Those of these rows whose assistant says nothing, in any field of any turn, or has no turn."""
    is_tokenized_by_trl = token_table(run.templated) is None and not unsloth.text_column(run.trainer, run.templated)
    needs_answers = is_tokenized_by_trl and expectations(run.trainer).upstream_loss  # a student may write its own

    def is_silent(row: chat.Row) -> bool:
        conversation = chat.conversation(row)
        turns = [turn for turn in conversation if turn["role"] == "assistant"]
        if turns:
            return not any(text_of(turn).strip() or turn.keys() - {"role", "content"} for turn in turns)
        roles = {turn["role"] for turn in conversation}
        return needs_answers and bool(roles) and roles <= _ASKING_ROLES

    rows = chat.read(run.templated, numbers, chat.CHAT_COLUMNS)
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
