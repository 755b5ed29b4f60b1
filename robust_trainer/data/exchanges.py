"""Prompts with their answers, as tokens, taken from the training rows in which the boundary can be known."""

from collections.abc import Sequence
from contextlib import suppress
from statistics import median
from typing import NamedTuple

import numpy as np

from ..upstream.kinds import Trainer, tokenizer_of
from ..upstream.transformers import language_model
from ..upstream.trl import chat
from .sample import Document
from .table import Array

ANSWER_TOKENS = 32  # a prompt tells most about the start of its answer
_FEWEST_TOKENS = 8  # of a prompt or an answer, besides those that all rows share


class Exchange(NamedTuple):
    """A prompt, and the start of its answer."""

    prompt: Array
    answer: Array


def exchanges(trainer: Trainer, rows: Sequence[Document]) -> list[Exchange]:
    """The first exchange of each row. A chat whose prompts are not masked is split where its template opens a reply."""
    if language_model.is_seq2seq(trainer.model):
        return [Exchange(prompt=row.ids, answer=row.learnt[:ANSWER_TOKENS]) for row in rows if len(row.learnt)]
    opening = reply_opening(trainer)
    stop = getattr(tokenizer_of(trainer), "eos_token_id", None)
    found = []
    for row in rows:
        start = answer_start(row, opening)
        if start is None:
            continue
        exchange = split_at(row, start, stop)
        if len(exchange.answer):
            found.append(exchange)
    return found


def split_at(row: Document, start: int, stop: int | None) -> Exchange:
    """The exchange whose answer begins at `start`. It ends before the token `stop`, or one that is not learnt."""
    answer = row.ids[start : start + ANSWER_TOKENS]
    goes_on = (row.labels[start : start + ANSWER_TOKENS] == answer) & (answer != stop)
    return Exchange(prompt=row.ids[:start], answer=answer[: int(np.cumprod(goes_on).sum())])


def telling(found: Sequence[Exchange], count: int, longest: float) -> list[Exchange]:
    """Up to `count` short exchanges that all differ, shortest first. There are none if the answers are like classes.

    No prompt is cut, since its answer may rest on any part of it. With any of the answers, it fits `longest` tokens.
    """
    if not found:
        return []
    prompts = [exchange.prompt for exchange in found]
    shortest_prompt = shared_start(prompts) + shared_end(prompts) + _FEWEST_TOKENS
    shortest_answer = shared_start([exchange.answer for exchange in found]) + _FEWEST_TOKENS
    by_answer = {tuple(each.answer): each for each in found if len(each.answer) >= shortest_answer}
    by_prompt = {tuple(each.prompt): each for each in by_answer.values() if len(each.prompt) >= shortest_prompt}
    if 2 * len(by_prompt) < len(found):
        return []
    fitting = [each for each in by_prompt.values() if len(each.prompt) + ANSWER_TOKENS <= longest]
    if not fitting:
        return []
    lengths = sorted(len(each.prompt) for each in fitting)
    limit = max(median(lengths), lengths[:count][-1])
    chosen = [each for each in fitting if len(each.prompt) <= limit][:count]
    return sorted(chosen, key=lambda each: len(each.prompt))


def shared_start(texts: Sequence[Array]) -> int:
    """How many tokens all these texts begin with."""
    length = min(map(len, texts))
    starts = np.stack([text[:length] for text in texts])
    return int(np.cumprod((starts == starts[0]).all(0)).sum())


def shared_end(texts: Sequence[Array]) -> int:
    """How many tokens all these texts end with."""
    return shared_start([text[::-1] for text in texts])


def answer_start(row: Document, opening: list[int]) -> int | None:
    """Where the row's first answer begins, by its mask or else by `opening`; `None` for plain text."""
    labelled = np.flatnonzero(row.labels >= 0)
    if not len(labelled):
        return None
    if labelled[0] > 1:  # some collators mask the first token of any row
        return int(labelled[0])
    if not opening or len(row.ids) < len(opening):
        return None
    windows = np.lib.stride_tricks.sliding_window_view(row.ids, len(opening))
    places = np.flatnonzero((windows == opening).all(1))
    if not len(places):
        return None
    return int(places[0]) + len(opening)


def reply_opening(trainer: Trainer) -> list[int]:
    """The tokens that the chat template adds to ask for a reply."""
    tokenizer = tokenizer_of(trainer)
    if tokenizer is None or not chat.has_template(trainer):
        return []
    question = [{"role": "user", "content": "Why?"}]
    with suppress(Exception):  # a template may refuse a chat that it was not written for
        closed = chat.render(trainer, question, {})
        opened = chat.render(trainer, question, {}, as_prompt=True)
        if opened.startswith(closed):
            return list(tokenizer.encode(opened.removeprefix(closed), add_special_tokens=False))
    return []
