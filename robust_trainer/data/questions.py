"""Prompts to put to a model, each with the whole answer that its row wants."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from ..upstream.kinds import Trainer, is_preference, tokenizer_of
from ..upstream.transformers import collation, language_model
from ..upstream.trl import chat
from .exchanges import answer_start, reply_opening, shared_start
from .model_rows import stored_pairs
from .sample import Document, stored_documents
from .table import Array

_LONGEST_START = 32  # tokens of a plain text that serve as its prompt
_MASK_SLACK = 8  # tokens by which a mask may begin beside the template's opening of a reply


class Question(NamedTuple):
    """A prompt as generation gets it, and the wanted answer without its stop token.

    Attributes:
        ends: The row teaches a stop token after the answer.
        may_be_cut: It has none, and is as long as any row, so truncation may have taken its end.
        is_plain_text: The row has no prompt of its own, so its start serves as one.
    """

    prompt: Array
    answer: Array
    ends: bool
    may_be_cut: bool
    is_plain_text: bool

    @property
    def key(self) -> int:
        """A checksum, by which a resumed run knows the prompt again."""
        return zlib.crc32(self.prompt.astype("<i8").tobytes())


class _Form(NamedTuple):
    """What tells a prompt from its answer.

    Attributes:
        opening: The tokens that the chat template adds to ask for a reply.
        header: The part of them that a finished reply has too. To ask for one, a template may add a tag for thinking.
        masks_prompts: Each row has a prompt, so that even a single masked token is one.
    """

    opening: Array
    header: Array
    masks_prompts: bool


def evaluation_rows(trainer: Trainer) -> list[Document]:
    """A sample of the first evaluation set, if its rows are stored as the model gets them."""
    dataset = trainer.eval_dataset
    if isinstance(dataset, Mapping):
        dataset = next(iter(dataset.values()), None)
    if dataset is None:
        return []
    return rows_of_dataset(trainer, dataset) or []


def rows_of_dataset(trainer: Trainer, dataset: Any) -> list[Document] | None:
    """A sample of its rows; `None` where only the batches can tell what the model gets."""
    if language_model.is_causal(trainer.model):
        return stored_documents(trainer, dataset)
    if collation.collates_labels(trainer):
        return stored_pairs(trainer, dataset)
    return []


def questions(trainer: Trainer, rows: Sequence[Document], stops: Collection[int]) -> list[Question]:
    """The first question of each row, each prompt once. The shorter half comes first, since it costs less."""
    config = language_model.base_model(trainer.model).config
    pad = getattr(tokenizer_of(trainer) or config, "pad_token_id", None)
    rows = [row for row in rows if len(row.learnt)]
    if language_model.is_seq2seq(trainer.model):
        longest = max((len(row.learnt) for row in rows), default=0)
        found = [_of_pair(row, stops, pad, longest) for row in rows]
    else:
        longest = max((len(row.ids) for row in rows), default=0)
        form = _form(trainer)
        found = [_of_text(row, stops, pad, longest, form) for row in rows]
    distinct = list({each.key: each for each in found if len(each.prompt)}.values())
    if not distinct:
        return []
    usual = median(len(each.prompt) for each in distinct)
    return sorted(distinct, key=lambda each: (each.is_plain_text, len(each.prompt) > usual))


def _of_pair(row: Document, stops: Collection[int], pad: int | None, longest: int) -> Question:
    labels = row.learnt
    length = 1 + _leading(~np.isin(labels[1:], list(stops)))  # some families begin their labels with the stop token
    if len(labels) == 1 and labels[0] in stops:
        length = 0
    ends = length < len(labels)
    return Question(
        prompt=row.ids[row.ids != pad],
        answer=labels[:length],
        ends=ends,
        may_be_cut=not ends and len(labels) == longest,
        is_plain_text=False,
    )


def _form(trainer: Trainer) -> _Form:
    opening = np.array(reply_opening(trainer), np.int64)
    masks_prompts = is_preference(trainer) or bool(getattr(trainer, "completion_only_loss", False))
    return _Form(opening=opening, header=_reply_header(trainer, opening), masks_prompts=masks_prompts)


def _of_text(row: Document, stops: Collection[int], pad: int | None, longest: int, form: _Form) -> Question:
    padding = _leading((row.ids == pad) & (row.labels < 0))
    if padding > 1:  # a single pad token in front may be the start token too
        row = Document(ids=row.ids[padding:], labels=row.labels[padding:])
    else:
        padding = 0
    start = answer_start(row, form.header.tolist())
    if start is None and form.masks_prompts and row.labels[0] < 0:
        start = 1
    is_plain_text = start is None
    if start is None:
        start = min(len(row.learnt) // 2, _LONGEST_START)
    prompt = row.ids[:start]
    end = start + _leading((row.labels[start:] >= 0) & ~np.isin(row.ids[start:], list(stops)))
    if (place := _header_near(row.ids, form.header, start)) is not None and not is_plain_text:
        prompt = np.concatenate([row.ids[:place], form.opening])
        start = place + len(form.header)
    ends = end < len(row.ids) and row.labels[end] >= 0
    return Question(
        prompt=prompt,
        answer=row.ids[start:end],
        ends=bool(ends),
        may_be_cut=padding + end == longest,
        is_plain_text=is_plain_text,
    )


def _leading(flags: Array) -> int:
    """How many of the flags are true before the first that is not."""
    return int(np.cumprod(flags).sum())


def _header_near(ids: Array, header: Array, start: int) -> int | None:
    """Where the header begins that opens the reply at `start`."""
    if not len(header):
        return None
    places = range(max(start - len(header) - _MASK_SLACK, 0), start + _MASK_SLACK)
    found = [place for place in places if np.array_equal(ids[place : place + len(header)], header)]
    return min(found, key=lambda place: abs(place + len(header) - start), default=None)


def _reply_header(trainer: Trainer, opening: Array) -> Array:
    tokenizer = tokenizer_of(trainer)
    if tokenizer is None or not len(opening):
        return opening
    question = {"role": "user", "content": "Why?"}
    try:
        asked = chat.render(trainer, [question], {})
        answered = chat.render(trainer, [question, {"role": "assistant", "content": "So."}], {})
    except Exception:  # a template may refuse a chat that it was not written for
        return opening
    reply = np.array(tokenizer.encode(answered.removeprefix(asked), add_special_tokens=False), np.int64)
    return opening[: shared_start([opening, reply]) or None]
