"""Says which rows a faulty micro-batch blames: their indices, and text that a user can search their data for."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ..data.origins import with_rows
from ..data.search import Passage, RowSearch, Unknown, passages
from ..incidents import TRAINING_SET, Incident, shorten
from ..upstream import batch_formats

_SAMPLES, _LENGTHS = 3, 8
_HEAD, _AROUND = 64, 16  # tokens shown from the start, and on either side of the fault
_LONGEST, _SHORT_OPENING = 480, 8


class Blame(NamedTuple):
    """Indices in the training set as the user passed it; or `None`, and why they are not known."""

    rows: list[int] | None
    reason: str = ""

    def added_to(self, incident: Incident) -> Incident:
        return with_rows(incident, TRAINING_SET, self.rows, self.reason)


def blame(find: Callable[[], list[int]]) -> Blame:
    """A search runs a user's dataset and collator, and must not fail the run."""
    try:
        return Blame(find())
    except Unknown as reason:
        return Blame(None, str(reason))
    except Exception as error:
        return Blame(None, f"the search for it raised {type(error).__name__}")


def together(everyones: list[Blame]) -> Blame:
    return Blame(sorted(row for each in everyones for row in each.rows or ()) or None, everyones[0].reason)


def lengths(batch: Any) -> list[int]:
    """The tokens in each row of a batch, or in each document of a packed one."""
    with suppress(Exception):
        return [len(each.tokens) for row in range(batch_formats.shape(batch)[0]) for each in passages(batch, row)]
    return []


def length_words(found: list[int]) -> str:
    """Such as "3 rows of 120, 9, 8 tokens"."""
    longest = [f"{each:,}" for each in sorted(found, reverse=True)]
    shown = ", ".join(longest[:_LENGTHS]) + ", ..." * (len(found) > _LENGTHS)
    return f"{len(found):,} row{'s' * (len(found) > 1)} of {shown} tokens"


def quotes(search: RowSearch, batches: list[Any], at: int, places: dict[int, list[int]], tokenizer: Any) -> list[str]:
    """The first few documents that are concerned, each from where it differs from other rows."""
    try:
        found = [each for row, positions in places.items() for each in passages(batches[at], row, positions)]
        return [_excerpt(each, search.shared_opening(each.tokens, batches), tokenizer) for each in found[:_SAMPLES]]
    except Exception:  # no tokenizer, or ids that it does not know
        return []


def _excerpt(passage: Passage, shared: int, tokenizer: Any) -> str:
    def text(start: int, end: int) -> str:
        return str(tokenizer.decode([each for each in passage.tokens[max(start, 0) : end] if each >= 0]))

    start, at = min(shared, len(passage.tokens) - 1) if shared > _SHORT_OPENING else 0, passage.places[0]
    opening = "... " * bool(start)
    if at < start + _HEAD + _AROUND:
        return shorten(opening + text(start, start + _HEAD + 2 * _AROUND), _LONGEST)
    head, near = opening + text(start, start + _HEAD), text(at - _AROUND, at + _AROUND)
    return f"{shorten(head, _LONGEST - 165)} ... {shorten(near)}"
