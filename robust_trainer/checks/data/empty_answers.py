"""Whether the answers that the model is to learn hold anything but their ending."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from ...data import origins
from ...data.counts import supervised
from ...data.expectations import expectations, is_stored
from ...data.rendering import decode
from ...data.sample import Document, spread, text_of
from ...data.special_tokens import special_tokens
from ...data.table import IGNORED, MASKS, Array, Table, sums
from ...incidents import TRAINING_SET, Incident, defaults, finding
from ...upstream.kinds import is_rl
from ...upstream.trl import chat
from ..base import Run
from ..extra_hooks import SampleCheck

_MOST, _FEWEST_ROWS, _CONVERSATIONS = 0.5, 4, 64
_LONGEST_ENDING = 4  # tokens


class EmptyAnswers(SampleCheck):
    name = "The search for empty answers"
    codes = defaults("nothing_to_learn")

    def on_sample(self, run: Run, documents: list[Document]) -> Iterator[Incident]:
        """Where the loss also covers the prompts, only the conversations themselves show that an answer is empty."""
        if (tokenizer := run.tokenizer) is None or not documents:
            return

        @cache
        def endings() -> frozenset[int | None]:
            tokens = special_tokens(tokenizer, run.model)
            return tokens.stops | tokens.turn_endings() | {tokens.bos}

        def is_blank(token: int) -> bool:
            return token in endings() or not decode([token], tokenizer).strip()

        answers = [each.learnt.tolist() for each in documents if len(each.learnt)]
        empty = [each for each in answers if len(each) <= _LONGEST_ENDING and all(map(is_blank, each))]
        if len(empty) >= _FEWEST_ROWS and len(empty) > _MOST * len(answers):
            yield _empty(len(empty) / len(answers), _rows_with_only(run, {token for each in empty for token in each}))
        elif (given := run.templated) is not None and is_stored(given) and not is_rl(run.trainer):
            sample = _silent(given, spread(len(given), _CONVERSATIONS))
            if len(sample) >= _FEWEST_ROWS and len(sample) > _MOST * min(len(given), _CONVERSATIONS):
                parts = (range(at, min(at + 1024, len(given))) for at in range(0, len(given), 1024))
                rows = [row for part in parts for row in _silent(given, list(part))]
                yield _empty(len(rows) / len(given), np.array(rows))


def _silent(dataset: object, numbers: list[int]) -> list[int]:
    """Those of these rows whose assistant says nothing, in any field of any turn."""

    def is_silent(row: chat.Row) -> bool:
        turns = [each for each in chat.conversation(row) if each["role"] == "assistant"]
        return bool(turns) and not any(text_of(each).strip() or each.keys() - {"role", "content"} for each in turns)

    rows = chat.read(dataset, numbers, chat.CHAT_COLUMNS)
    return [number for number, row in zip(numbers, rows, strict=False) if is_silent(row)]


def _rows_with_only(run: Run, blanks: set[int]) -> Array | None:
    record, causal = origins.record_of(run.trainer, run.preparations, TRAINING_SET), expectations(run.trainer).causal
    dataset = run.trainer.train_dataset if record is None or record.source is None else record.source
    if not is_stored(dataset) or "input_ids" not in (table := Table(dataset)).types:
        return None
    rows = []
    for block in table.blocks(("labels", *MASKS)):
        column = block.ids if causal else block.columns.get("labels", block.ids)
        learnt = supervised(block) if causal else column.values != IGNORED
        said = sums(learnt & ~np.isin(column.values, list(blanks)), column.offsets)
        rows += (block.first + np.flatnonzero(said == 0)).tolist()
    return origins.of_source(record, rows) if rows else None


def _empty(share: float, rows: Array | None) -> Incident:
    message = (
        f"about {share:.0%} of the answers in {TRAINING_SET} are empty, so the model learns to stop at once.\n"
        "Check the column that the answers are read from, and the code that formats the rows."
    )
    found = finding("nothing_to_learn", message, cause="empty answers", share=share)
    return origins.with_rows(found, TRAINING_SET, rows, "only a sample of its rows was read")
