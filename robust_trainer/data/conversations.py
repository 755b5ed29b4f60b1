"""A sample of the training conversations, each with the text that the chat template makes of it."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from ..incidents import step_aside_on_error
from ..upstream.kinds import Trainer, is_rl, tokenizer_of
from ..upstream.trl import chat
from .expectations import is_stored
from .sample import spread

_ROWS = 32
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
    numbers, found = spread(len(dataset), _ROWS), []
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
