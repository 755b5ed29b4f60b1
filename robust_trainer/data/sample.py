"""A sample of the training documents, for faults that most rows share, such as those of a chat template.

A sample of the training conversations, each with the text that the chat template makes of it.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from ..incidents import step_aside_on_error
from ..upstream.kinds import Trainer, is_rl, tokenizer_of
from ..upstream.transformers import collation, language_model
from ..upstream.trl import chat
from .batches import rows_of
from .expectations import expectations, is_stored
from .table import IGNORED, MASKS, Array, Table

_ROWS, _TOKENS = 256, 1 << 18  # whichever is reached first
_GOLDEN = (5**0.5 - 1) / 2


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
    return list(dict.fromkeys(int(turn * _GOLDEN % 1 * length) for turn in range(count)))


def learns_tokens(trainer: Trainer) -> bool:
    """Whether the training data holds tokens that the model is to write."""
    writes = language_model.is_causal(trainer.model) or language_model.is_seq2seq(trainer.model)
    return writes and not is_rl(trainer) and trainer.train_dataset is not None


def stored_documents(trainer: Trainer) -> list[Document] | None:
    """`None` where only the batches can tell what the model gets."""
    dataset = trainer.train_dataset
    if not collation.collates_labels(trainer):
        return _pairs(dataset) if is_stored(dataset) else []
    expected = expectations(trainer)
    if not is_stored(dataset) or expected.collation is None or "input_ids" not in (table := Table(dataset)).types:
        return None
    columns = table.types.keys() & {*expected.reaching(dataset), "seq_lengths"}
    if "labels" not in columns and not (expected.causal and expected.collation.labels_from_ids):
        return None
    documents, tokens = list[Document](), 0
    for row in spread(len(table), _ROWS):
        block = table.block(columns, range(row, row + 1)).cut(expected.cut)
        values = {name: column.values for name, column in block.columns.items()}
        documents += _split(values) if expected.causal else [Document(values["labels"], values["labels"])]
        if (tokens := tokens + len(block.ids.values)) >= _TOKENS:
            break
    return documents


def documents_in(batch: Any, model: Any) -> list[Document]:
    if language_model.is_causal(model):
        return [Document(*each) for row in rows_of(batch) or () for each in row.documents()]
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    is_text = torch.is_tensor(labels) and labels.ndim == 2 and not labels.is_floating_point()
    return [Document(row, row) for row in labels.cpu().numpy()] if is_text else []  # type: ignore[union-attr]


def _split(row: dict[str, Array]) -> Iterator[Document]:
    ids = row["input_ids"]
    labels = row.get("labels", ids).astype(np.int64)
    masks = [row[name] for name in (*MASKS, "attention_mask") if name in row]
    if all(len(each) == len(ids) for each in (labels, *masks)):  # `Rows` reports the others
        labels[~np.all(masks, axis=0) if masks else []] = IGNORED
        for start, end in pairwise(np.cumsum([0, *row.get("seq_lengths", [len(ids)])])):
            yield Document(ids[start:end], labels[start:end])


def _pairs(dataset: Any) -> list[Document]:
    rows = chat.read(dataset, spread(len(dataset), _ROWS // 4), chat.TOKEN_COLUMNS)
    pairs = filter(None, map(chat.prompt_and_answer, rows))
    return [
        Document(np.array([*prompt, *answer], np.int64), np.array([IGNORED] * len(prompt) + [*answer], np.int64))
        for prompt, answer in pairs
    ]


_CONVERSATIONS = 32
_COMPARED = 200  # letters


class Rendered(NamedTuple):
    number: int
    row: chat.Row
    messages: list[chat.Message]
    text: str


def conversations(trainer: Trainer, templated: Any) -> list[Rendered]:
    """Those to which the template was applied: all of `templated`, or else the rows whose own text shows it."""
    dataset = trainer.train_dataset if templated is None else templated
    if not chat.has_template(trainer) or not is_stored(dataset):
        return []
    numbers, found = spread(len(dataset), _CONVERSATIONS), []
    for number, row in zip(numbers, chat.read(dataset, numbers, (*chat.CHAT_COLUMNS, "input_ids")), strict=False):
        if messages := chat.conversation(row):
            with suppress(Exception):  # then it was not applied, or upstream says so
                text = chat.render(trainer, messages, row, as_prompt=is_rl(trainer))
                if (templated is not None and "input_ids" not in row) or _agree(text, row, tokenizer_of(trainer)):
                    found.append(Rendered(number, row, messages, text))
    return found


def text_of(message: chat.Message) -> str:
    """What a message says, with the names of the tools that it calls."""
    content = message.get("content", "")
    with step_aside_on_error("the messages have a form that only their template knows"):
        parts = [content] if isinstance(content, str) else [each.get("text") or "" for each in content]
        calls = [(each.get("function") or each).get("name") or "" for each in message.get("tool_calls", ())]
        return "\n".join([*parts, *calls])


def _agree(text: str, row: chat.Row, tokenizer: Any) -> bool:
    """Whether the row's tokens are this text. They may have been cut, and may have a start and an end added."""
    ours = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    ours, theirs = (
        re.sub(r"\s", "", tokenizer.decode(ids, skip_special_tokens=True)) for ids in (ours, row["input_ids"])
    )
    return bool(theirs == ours or (len(theirs) >= _COMPARED and ours.startswith(theirs)))
