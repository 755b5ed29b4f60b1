"""Samples of the training set, as tokens and as conversations, for faults that most rows share."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..messages.check_skipped import step_aside_on_error
from ..upstream.kinds import Trainer, is_rl, tokenizer_of
from ..upstream.transformers import collation, language_model
from ..upstream.trl import chat
from .batches import rows_of, targets_of
from .expectations import expectations, is_stored, token_table
from .table import IGNORED, MASKS, Array

_ROWS = 256
_TOKENS = 1 << 18  # a sample ends here, if that comes before `_ROWS`
_PAIRS = 64
_CONVERSATIONS = 32
_FEWEST_COMPARED = 200  # letters that a cut row must share with a text
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Document(NamedTuple):
    """Tokens, and the label of each."""

    ids: Array
    labels: Array

    @property
    def learnt(self) -> Array:
        """The tokens that the loss asks for."""
        learnt: Array = self.labels[self.labels >= 0]
        return learnt


def spread(length: int, count: int) -> list[int]:
    """Up to `count` row numbers. Any first few of them cover the whole table, and follow no period in it."""
    if length <= count:
        return list(range(length))
    return list(dict.fromkeys(int(turn * _GOLDEN_RATIO % 1 * length) for turn in range(count)))


def learns_tokens(trainer: Trainer) -> bool:
    """Whether the training data holds tokens that the model is to write."""
    writes = language_model.is_causal(trainer.model) or language_model.is_seq2seq(trainer.model)
    return writes and not is_rl(trainer) and trainer.train_dataset is not None


def stored_documents(trainer: Trainer, dataset: Any = None) -> list[Document] | None:
    """A sample of the stored documents; `None` where only the batches can tell what the model gets.

    They are those of the training set, unless another `dataset` is given.
    """
    if dataset is None:
        dataset = trainer.train_dataset
    if not collation.collates_labels(trainer):
        if not is_stored(dataset):
            return []
        return _pairs(dataset)
    expected = expectations(trainer)
    if expected.collation is None or (table := token_table(dataset)) is None:
        return None
    columns = table.types.keys() & {*expected.model_columns(dataset), "seq_lengths"}
    if "labels" not in columns and not (expected.causal and expected.collation.labels_from_ids):
        return None
    documents: list[Document] = []
    tokens = 0
    for row in spread(len(table), _ROWS):
        block = table.block(columns, range(row, row + 1)).cut(expected.cut)
        values = {name: column.values for name, column in block.columns.items()}
        if expected.causal:
            documents += _split(values)
        else:
            documents.append(Document(ids=values["labels"], labels=values["labels"]))
        tokens += len(block.ids.values)
        if tokens >= _TOKENS:
            break
    return documents


def documents_in(batch: Any, model: Any) -> list[Document]:
    """The documents of a batch. For a seq2seq model, those are its labels."""
    if language_model.is_causal(model):
        return [Document(ids=ids, labels=labels) for row in rows_of(batch) or () for ids, labels in row.documents()]
    labels = targets_of(batch)
    if labels is None:
        return []
    return [Document(ids=row, labels=row) for row in labels]


def _split(row: dict[str, Array]) -> Iterator[Document]:
    """The documents of a stored row, with its masks applied to the labels."""
    ids = row["input_ids"]
    labels = row.get("labels", ids).astype(np.int64)
    masks = [row[name] for name in (*MASKS, "attention_mask") if name in row]
    if any(len(column) != len(ids) for column in (labels, *masks)):  # `Rows` reports that
        return
    for mask in masks:
        labels[mask == 0] = IGNORED
    for start, end in pairwise(np.cumsum([0, *row.get("seq_lengths", [len(ids)])])):
        yield Document(ids=ids[start:end], labels=labels[start:end])


def _pairs(dataset: Any) -> list[Document]:
    """The prompt and the first answer of some preference rows."""
    documents = []
    for row in chat.read(dataset, spread(len(dataset), _PAIRS), chat.TOKEN_COLUMNS):
        if pair := chat.prompt_and_answer(row):
            prompt, answer = pair
            labels = [IGNORED] * len(prompt) + [*answer]
            documents.append(Document(ids=np.array([*prompt, *answer], np.int64), labels=np.array(labels, np.int64)))
    return documents


class Rendered(NamedTuple):
    """A conversation, with the number of its row and the text that the chat template makes of it."""

    number: int
    row: chat.Row
    messages: list[chat.Message]
    text: str


def conversations(trainer: Trainer, templated: Any) -> list[Rendered]:
    """A sample of the conversations to which the chat template was applied.

    That holds for all of `templated`, or else for the training rows whose own tokens show it.
    """
    dataset = trainer.train_dataset if templated is None else templated
    if not chat.has_template(trainer) or not is_stored(dataset):
        return []
    numbers = spread(len(dataset), _CONVERSATIONS)
    found = []
    for number, row in zip(numbers, chat.read(dataset, numbers, (*chat.CHAT_COLUMNS, "input_ids")), strict=False):
        if messages := chat.conversation(row):
            with suppress(Exception):  # then it was not applied, or upstream says so
                text = chat.render(trainer, messages, row, as_prompt=is_rl(trainer))
                if (templated is not None and "input_ids" not in row) or _agree(text, row, tokenizer_of(trainer)):
                    found.append(Rendered(number=number, row=row, messages=messages, text=text))
    return found


def text_of(message: chat.Message) -> str:
    """What a message says, with the names of the tools that it calls."""
    content = message.get("content", "")
    with step_aside_on_error("the messages have a form that only their template knows"):
        parts = [content] if isinstance(content, str) else [part.get("text") or "" for part in content]
        calls = [(call.get("function") or call).get("name") or "" for call in message.get("tool_calls", ())]
        return "\n".join([*parts, *calls])


def without_spaces(text: str) -> str:
    """`text` without white space, which tokenizers and templates may change."""
    return re.sub(r"\s", "", text)


def _agree(text: str, row: chat.Row, tokenizer: Any) -> bool:
    """Whether the row's tokens are this text. They may have been cut, and may have a start and an end added."""
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    rendered = without_spaces(tokenizer.decode(ids, skip_special_tokens=True))
    stored = without_spaces(tokenizer.decode(row["input_ids"], skip_special_tokens=True))
    return stored == rendered or (len(stored) >= _FEWEST_COMPARED and rendered.startswith(stored))
