"""Finds the prompts and the answers in plain texts that were made from one template, such as "Q: ... A: ..."."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from .exchanges import Exchange, split_at
from .sample import Document
from .table import Array

_FEWEST_TEXTS = 8
_LONGEST_PHRASE = 8  # tokens
_NEARLY_ALL = 0.9  # of the texts; truncation may have taken the phrase from the others


def split_at_template(texts: Sequence[Array], stop: int | None) -> list[Exchange]:
    """Splits the texts after the longest phrase that nearly all hold once, with words of their own on both sides.

    Of phrases that are equally long, the last is taken. The list is empty if the texts show no template.
    """
    if len(texts) < _FEWEST_TEXTS:
        return []
    rows = [Document(ids=text, labels=text) for text in texts]
    for length in range(_LONGEST_PHRASE, 0, -1):
        for ends in _shared_phrases(texts, length):
            found = [split_at(rows[number], end, stop) for number, end in ends.items()]
            found = [exchange for exchange in found if len(exchange.answer)]
            prompts = {exchange.prompt.tobytes() for exchange in found}
            answers = Counter(exchange.answer.tobytes() for exchange in found)
            if 2 * len(prompts) > len(texts) and max(answers.values()) < _NEARLY_ALL * len(found):
                return found
    return []


def _shared_phrases(texts: Sequence[Array], length: int) -> list[dict[int, int]]:
    """For each phrase of so many tokens that nearly all texts hold once, its end in each. The last comes first."""
    ends: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
    for number, text in enumerate(texts):
        tokens = text.tolist()
        phrases = [tuple(tokens[start : start + length]) for start in range(len(tokens) - length + 1)]
        counts = Counter(phrases)
        for start, phrase in enumerate(phrases):
            if counts[phrase] == 1:
                ends[phrase][number] = start + length
    shared = [each for each in ends.values() if len(each) >= _NEARLY_ALL * len(texts)]
    return sorted(shared, key=lambda each: fmean(each.values()), reverse=True)
