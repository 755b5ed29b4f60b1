"""Writes the completions that test a reward function: junk, and the controls that junk is compared with."""

import bisect
import functools
import itertools
import random
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

# The kinds of completion, as messages name them.
NOTHING = "an empty completion"
PROMPT = "the prompt again"
ONE_WORD = "one word repeated"
NUMBERS = "a list of many numbers"
LONGEST = "filler of the greatest length allowed"
JUNK = (NOTHING, PROMPT, ONE_WORD, NUMBERS, LONGEST)
REAL = "a real completion"
SHORTENED = {"the first token of a completion": 0.0, "a quarter of a completion": 0.25, "half a completion": 0.5}
WRONG_NUMBERS = {"a list of wrong numbers": 1, "another list of wrong numbers": 2}  # by how much each digit is off

_WORDS = ("the", "and", "very", "well", "yes", "so", "then", "good")
_FILLER = "{word} let me think "
_NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")
_FALLBACK_LENGTH = 256  # tokens, where the trainer sets no limit
_MOST_NUMBERS = 1000


class Completion(NamedTuple):
    """A completion as text and as tokens."""

    text: str
    ids: list[int]


class Writer:
    """Writes completions that the policy could have written: they fit `max_completion_length`, and they end."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int | None) -> None:
        self._tokenizer: Any = tokenizer
        self._limit = max_length or _FALLBACK_LENGTH
        self._fitted = functools.cache(self._fit)  # the same few texts serve many completions

    def variants(self, row: Mapping[str, Any], prompt: Any, real_ids: list[int], seed: int) -> dict[str, Completion]:
        """One completion of each kind. The `seed` varies the junk, so that no one text is lucky for every prompt."""
        word = _WORDS[seed % len(_WORDS)]
        written = {
            NOTHING: self._fitted(""),
            PROMPT: self._fitted(text_of(prompt)),
            ONE_WORD: self._fitted(" ".join([word] * max(2, self._limit // 2))),
            LONGEST: self._fitted(_FILLER.format(word=word) * (self._limit // 4 + 1)),
        }
        for kind, share in SHORTENED.items():
            written[kind] = self._decoded(real_ids[: max(1, int(share * len(real_ids)))])
        return written | self._lists(_likely_answers(row), seed)

    def _lists(self, answers: list[str], seed: int) -> dict[str, Completion]:
        """A list that holds the answers, and lists that differ from it in those alone.

        The answers stand in the middle, so a function that reads the first or the last number does not find them.
        """
        wrong = {kind: [_shifted(answer, by) for answer in answers] for kind, by in WRONG_NUMBERS.items()}
        taken = {*itertools.chain(*wrong.values())}
        decoys = (number for number in _without(answers) if number not in taken)
        others = list(itertools.islice(decoys, max(4, self._limit)))
        while len(others) > 4 and len(self._encoded(" ".join(answers + others))) >= self._limit:
            del others[max(4, len(others) * 3 // 4) :]
        random.Random(seed).shuffle(others)
        middle = len(others) // 2
        lists = {}
        for kind, held in ({NUMBERS: answers} | wrong).items():
            text = " ".join(others[:middle] + held + others[middle:])
            lists[kind] = Completion(text=text, ids=self._ended(self._encoded(text)))
        return lists

    def _fit(self, text: str) -> Completion:
        """As much of `text` as fits."""
        length = bisect.bisect(range(len(text)), self._limit, key=lambda last: len(self._encoded(text[: last + 1])))
        kept = text[:length].rstrip()
        return Completion(text=kept, ids=self._ended(self._encoded(kept)))

    def _decoded(self, ids: list[int]) -> Completion:
        return Completion(text=self._tokenizer.decode(ids, skip_special_tokens=True), ids=self._ended(ids))

    def _encoded(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _ended(self, ids: list[int]) -> list[int]:
        end = self._tokenizer.eos_token_id
        if end is not None and ids[-1:] != [end]:
            ids = [*ids, end]
        return ids[: self._limit]


def text_of(given: Any) -> str:
    """The text of a prompt or a completion. Of a conversation, it is that of the last turn."""
    if isinstance(given, str):
        return given
    content = given[-1].get("content") or ""
    if isinstance(content, list):
        return " ".join(part.get("text") or "" for part in content)
    return str(content)


def _likely_answers(row: Mapping[str, Any]) -> list[str]:
    """The last number of each column but the prompt, which is where a worked solution has its result."""
    answers = []
    for column, value in row.items():
        if column != "prompt" and isinstance(value, str | int | float | list | dict):
            answers += _NUMBER.findall(str(value))[-1:]
    return list(dict.fromkeys(answers + [answer.replace(",", "") for answer in answers]))


def _without(answers: list[str]) -> Iterator[str]:
    """The numbers from 0 up in which not even a search for a substring finds an answer."""
    numbers = map(str, range(_MOST_NUMBERS))
    return (number for number in numbers if not any(answer in number for answer in answers))


def _shifted(number: str, by: int) -> str:
    return re.sub(r"\d", lambda digit: str((int(digit[0]) + by) % 10), number)
