"""Tokenizes a sample of the rows that Unsloth has cut, to measure what they have lost."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..messages.check_skipped import step_aside_on_error
from ..upstream import unsloth
from ..upstream.kinds import Trainer, tokenizer_of
from ..upstream.trl import chat
from .sample import spread
from .table import IGNORED, MASKS, Array

_ROWS = 512
_TOKENS = 1 << 20  # the sample ends here, if that comes before `_ROWS`


@dataclass
class UncutSample:
    """How many rows have each of the `lengths`, and how many of their `supervised` tokens are `kept`."""

    lengths: Counter[int] = field(default_factory=Counter)
    supervised: int = 0
    kept: int = 0

    def share_lost(self) -> float:
        """The share of the supervised tokens that is cut off."""
        return (self.supervised - self.kept) / (self.supervised or 1)


class _Texts(NamedTuple):
    """The `whole` text of a row, and the `prompt` with which it begins. A template writes its own special tokens."""

    whole: str
    prompt: str = ""
    is_templated: bool = False


def uncut_sample(trainer: Trainer, cut: unsloth.UnseenCut) -> UncutSample | None:
    """Measures rows from all over the dataset; `None` if they cannot be read without running a user's code."""
    if cut.uncut is None or cut.uncut.format["type"] == "custom":
        return None
    text_column = unsloth.text_column(trainer, cut.uncut)
    columns = [text_column] if text_column else ["input_ids", "labels", *MASKS, *chat.CHAT_COLUMNS]
    keeps_end = getattr(trainer.args, "truncation_mode", None) == "keep_end"
    sample = UncutSample()
    tokens = 0
    for number in spread(len(cut.uncut), _ROWS):
        with step_aside_on_error("a row could not be tokenized again"):
            (row,) = chat.read(cut.uncut, [number], columns)
            in_loss = _stored_flags(row) if "input_ids" in row else _flags(trainer, _texts(trainer, row, text_column))
        kept = in_loss[-cut.limit :] if keeps_end else in_loss[: cut.limit]
        sample.lengths[len(in_loss)] += 1
        sample.supervised += int(in_loss.sum())
        sample.kept += int(kept.sum())
        tokens += len(in_loss)
        if tokens >= _TOKENS:
            break
    return sample


def _stored_flags(row: chat.Row) -> Array:
    """Whether each token of a tokenized row is supervised."""
    flags: Array = np.asarray(row.get("labels", row["input_ids"])) != IGNORED
    for name in row.keys() & MASKS:
        flags &= np.not_equal(row[name], 0)
    return flags


def _texts(trainer: Trainer, row: chat.Row, text_column: str | None) -> _Texts:
    if text_column:
        return _Texts(whole=row[text_column])
    if isinstance(row.get("prompt"), str) and "completion" in row:
        return _Texts(whole=row["prompt"] + row["completion"], prompt=row["prompt"])
    whole = chat.render(trainer, chat.conversation(row), row)
    prompt = ""
    if "completion" in row:
        prompt = chat.render(trainer, chat.conversation({"prompt": row["prompt"]}), row, as_prompt=True)
    return _Texts(whole=whole, prompt=prompt, is_templated=True)


def _flags(trainer: Trainer, texts: _Texts) -> Array:
    """Whether each token of a text is supervised. Unsloth ends plain text with a special token, and starts it once."""
    tokenizer: Any = tokenizer_of(trainer)
    has_start = texts.is_templated or bool(tokenizer.bos_token and texts.whole.startswith(tokenizer.bos_token))

    def length(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=not has_start, verbose=False))

    has_end = texts.is_templated or texts.whole.rstrip().endswith(tuple(tokenizer.all_special_tokens))
    flags = np.ones(length(texts.whole) + (not has_end), bool)
    if texts.prompt and getattr(trainer.args, "completion_only_loss", None) is not False:
        flags[: length(texts.prompt)] = False
    return flags
