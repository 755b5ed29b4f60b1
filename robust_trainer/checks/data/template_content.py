"""Checks that what the conversations say is still there once the chat template has been applied."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ...data import origins
from ...data.expectations import is_stored
from ...data.sample import Rendered, conversations, text_of
from ...incidents import TRAINING_SET, Incident, defaults
from ...messages.check_skipped import check_skipped
from ...runtime.text import quoted
from ...upstream.kinds import is_rl
from ...upstream.trl import chat
from ..base import Check, Run

_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]+\]")
_REASONING = re.compile(r".*(</\w*(think|thought|reason)\w*>|\[/THINK\]|<channel\|>)", re.DOTALL | re.IGNORECASE)
_PIECE = 16  # letters that are looked for at a time
_MOST_PIECES = 200  # a long turn is judged by a sample of its pieces
_ROW_SHARE = 0.1  # of the conversations; where fewer lose a turn, that is only info
_ANSWER_SHARE = 0.2  # of the answers' letters


class _Turn(NamedTuple):
    """One turn of a conversation: its `letters`, the share of them that is `lost`, and an `example` of that."""

    row: int
    role: str
    letters: int
    lost: float
    example: str


class _Piece(NamedTuple):
    """A few letters of a turn, and the passage between two tags that they are from."""

    letters: str
    passage: str


class TemplateContent(Check):
    """Looks for the text of each turn in what the template makes of a sample of the conversations."""

    name = "The check that the chat template keeps the content"
    codes = defaults("template_drops_content")

    def before_training(self, run: Run) -> Iterator[Incident]:
        if run.templated is not None and not is_stored(run.templated) and chat.has_template(run.trainer):
            columns = getattr(run.templated, "column_names", None) or chat.CHAT_COLUMNS
            if not {*columns}.isdisjoint(chat.CHAT_COLUMNS):
                yield check_skipped(self.name, "the training set is a stream, which is read only once")
        sample = conversations(run.trainer, run.templated)
        turns = [turn for conversation in sample for turn in _turns(run, conversation)]
        absent = [turn for turn in turns if turn.lost == 1]
        if absent:
            yield _turns_left_out(run, absent, len(sample))
        else:
            yield from _answers_shortened(run, [turn for turn in turns if turn.role == "assistant"])


def _turns_left_out(run: Run, absent: list[_Turn], sampled: int) -> Incident:
    rows = sorted({turn.row for turn in absent})
    roles = Counter(turn.role for turn in absent)
    found = run.finding(
        "template_drops_content",
        f"the chat template leaves out whole turns, with the role {' and '.join(map(quoted, roles))}, in "
        f"{len(rows)} of {sampled} sampled conversations.\n{_shown(absent[0])}\n"
        "Use the roles that it knows, usually system, user and assistant, or a template that has these.",
        cause="turns",
        roles=roles,
        share=len(rows) / sampled,
    )
    if len(rows) < _ROW_SHARE * sampled:
        found = found.with_severity("info")
    return _with_rows(run, found, rows)


def _answers_shortened(run: Run, answers: list[_Turn]) -> Iterator[Incident]:
    letters = sum(turn.letters for turn in answers)
    share = sum(turn.letters * turn.lost for turn in answers) / (letters or 1)
    if share < _ANSWER_SHARE:
        return
    worst = max(answers, key=lambda turn: turn.letters * turn.lost)
    found = run.finding(
        "template_drops_content",
        f"the chat template leaves out {share:.0%} of the answers' text, so the model is not trained on it.\n"
        f"{_shown(worst)}\nTemplates that are written for inference often cut the reasoning. Train with one "
        "that keeps it, by setting tokenizer.chat_template.",
        cause="answers",
        share=share,
    )
    yield _with_rows(run, found, [turn.row for turn in answers if turn.lost >= _ANSWER_SHARE])


def _with_rows(run: Run, found: Incident, numbers: list[int]) -> Incident:
    record = None if run.templated is not None else origins.record_of(run.trainer, run.preparations, TRAINING_SET)
    return origins.with_rows(found, TRAINING_SET, origins.of_rows(record, numbers), is_sample=True)


def _shown(turn: _Turn) -> str:
    return f"Missing, for example: {quoted(turn.example)}"


def _turns(run: Run, rendered: Rendered) -> Iterator[_Turn]:
    """Measures what is left of each turn in the rendered text."""
    kept = _letters(rendered.text)
    for number, message in enumerate(rendered.messages, 1):
        text = _tagged_text(message)
        is_earlier_answer = message["role"] == "assistant" and number < len(rendered.messages)
        if is_earlier_answer and (reasoning := _REASONING.match(text)):
            text = text[reasoning.end() :]  # as it is at inference
        pieces = _pieces(text)
        sample = pieces[:: len(pieces) // _MOST_PIECES + 1]
        missing = [piece for piece in sample if piece.letters not in kept]
        if not missing:
            lost = 0.0
        elif _is_ignored(run, rendered, message):  # other turns may share its words
            lost = 1.0
        else:
            lost = _size(missing) / _size(sample)
        yield _Turn(
            row=rendered.number,
            role=str(message["role"]),
            letters=_size(pieces),
            lost=lost,
            example=missing[0].passage.strip() if missing else "",
        )


def _tagged_text(message: chat.Message) -> str:
    """What a message says, with a tag before each tool's name, since a template writes words of its own there."""
    calls = [text_of({"tool_calls": [call]}) for call in message.get("tool_calls", ())]
    return "<call>".join([text_of(message | {"tool_calls": ()}), *calls])


def _pieces(text: str) -> list[_Piece]:
    pieces = []
    for passage in _TAG.split(text):
        letters = _letters(passage)
        for start in range(0, len(letters), _PIECE):
            pieces.append(_Piece(letters=letters[start : start + _PIECE], passage=passage))
    return pieces


def _size(pieces: list[_Piece]) -> int:
    return sum(len(piece.letters) for piece in pieces)


def _is_ignored(run: Run, rendered: Rendered, message: chat.Message) -> bool:
    """Whether the template gives the same text without this message."""
    with suppress(Exception):  # the template may insist on the order of the roles
        others = [other for other in rendered.messages if other is not message]
        return chat.render(run.trainer, others, rendered.row, as_prompt=is_rl(run.trainer)) == rendered.text
    return False


def _letters(text: str) -> str:
    """The letters and digits of `text`. Markup, spaces and punctuation are a template's to change."""
    plain = re.sub(r"\\[nrt]", " ", _TAG.sub(" ", text))  # a tool's result may be escaped
    return "".join(re.findall(r"[^\W_]+", plain))
