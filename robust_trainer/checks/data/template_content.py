"""Whether what the conversations say is still there once the chat template has been applied."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ...data import origins
from ...data.expectations import is_stored
from ...data.sample import Rendered, conversations, text_of
from ...incidents import TRAINING_SET, Incident, check_skipped, defaults, finding, quoted
from ...upstream.kinds import is_rl
from ...upstream.trl import chat
from ..base import Check, Run

_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]+\]")
_REASONING = re.compile(r".*(</\w*(think|thought|reason)\w*>|\[/THINK\]|<channel\|>)", re.DOTALL | re.IGNORECASE)
_PIECE, _MOST_PIECES = 16, 200  # letters; a long turn is judged by a sample of its pieces
_ROW_SHARE, _ANSWER_SHARE = 0.1, 0.2


class _Turn(NamedTuple):
    row: int
    role: str
    letters: int
    lost: float
    example: str


class TemplateContent(Check):
    name = "The check that the chat template keeps the content"
    codes = defaults("template_drops_content")

    def before_training(self, run: Run) -> Iterator[Incident]:
        if run.templated is not None and not is_stored(run.templated) and chat.has_template(run.trainer):
            columns = getattr(run.templated, "column_names", None) or chat.CHAT_COLUMNS
            if not {*columns}.isdisjoint(chat.CHAT_COLUMNS):
                yield check_skipped(self.name, "the training set is a stream, which is read only once")
        sample = conversations(run.trainer, run.templated)
        turns = [turn for each in sample for turn in _turns(run, each)]
        answers = [each for each in turns if each.role == "assistant"]
        share = sum(each.letters * each.lost for each in answers) / (sum(each.letters for each in answers) or 1)
        absent = [each for each in turns if each.lost == 1]
        if rows := {each.row for each in absent}:
            roles = Counter(each.role for each in absent)
            remedy = "Use the roles that it knows, usually system, user and assistant, or a template that has these"
            found = finding(
                "template_drops_content",
                f"the chat template leaves out whole turns, with the role {' and '.join(map(quoted, roles))}, in "
                f"{len(rows)} of {len(sample)} sampled conversations.\n{_shown(absent[0])}\n{remedy}.",
                severity="warning" if len(rows) >= _ROW_SHARE * len(sample) else "info",
                cause="turns",
                roles=roles,
                share=len(rows) / len(sample),
            )
            yield _with_rows(run, found, sorted(rows))
        elif share >= _ANSWER_SHARE:
            worst = max(answers, key=lambda each: each.letters * each.lost)
            found = finding(
                "template_drops_content",
                f"the chat template leaves out {share:.0%} of the answers' text, so the model is not trained on it.\n"
                f"{_shown(worst)}\nTemplates that are written for inference often cut the reasoning. Train with one "
                "that keeps it, by setting tokenizer.chat_template.",
                cause="answers",
                share=share,
            )
            yield _with_rows(run, found, [each.row for each in answers if each.lost >= _ANSWER_SHARE])


def _with_rows(run: Run, found: Incident, numbers: list[int]) -> Incident:
    record = None if run.templated is not None else origins.record_of(run.trainer, run.preparations, TRAINING_SET)
    return origins.with_rows(found, TRAINING_SET, origins.of_rows(record, numbers), is_sample=True)


def _shown(turn: _Turn) -> str:
    return f"Missing, for example: {quoted(turn.example)}"


def _turns(run: Run, rendered: Rendered) -> Iterator[_Turn]:
    """Markup, spaces and punctuation are a template's to change, so only letters and digits are compared."""
    kept = "".join(_letters(rendered.text))
    for number, message in enumerate(rendered.messages, 1):
        text = text_of(message)
        if message["role"] == "assistant" and number < len(rendered.messages):
            text = text[match.end() :] if (match := _REASONING.match(text)) else text  # as it is at inference
        parts = [(part, "".join(_letters(part))) for part in _TAG.split(text)]
        pieces = [(part, each[at : at + _PIECE]) for part, each in parts for at in range(0, len(each), _PIECE)]
        sample = pieces[:: len(pieces) // _MOST_PIECES + 1]
        if lost := [(part, piece) for part, piece in sample if piece not in kept]:
            share, example = sum(len(each) for _, each in lost) / sum(len(each) for _, each in sample), lost[0][0]
            share = 1.0 if _leaves_no_trace(run, rendered, message) else share  # other turns may share its words
        else:
            share, example = 0.0, ""
        yield _Turn(rendered.number, str(message["role"]), sum(len(each) for _, each in parts), share, example.strip())


def _leaves_no_trace(run: Run, rendered: Rendered, message: chat.Message) -> bool:
    with suppress(Exception):  # the template may insist on the order of the roles
        others = [each for each in rendered.messages if each is not message]
        return chat.render(run.trainer, others, rendered.row, as_prompt=is_rl(run.trainer)) == rendered.text
    return False


def _letters(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"\\[nrt]", " ", _TAG.sub(" ", text)))  # a tool's result may be escaped
