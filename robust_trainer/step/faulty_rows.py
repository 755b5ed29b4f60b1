"""Names the rows behind a faulty batch: their indices in the dataset, their lengths, and text to search the data for.

Nothing here raises, because it runs when something else has already gone wrong.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..data.origins import with_rows
from ..data.search import Passage, RowSearch, Unknown, passages
from ..incidents import TRAINING_SET, Incident
from ..runtime.text import shorten
from ..upstream.trl import batch_formats

_EXCERPTS = 3
_HEAD_TOKENS = 64  # shown from the start
_TOKENS_AROUND = 16  # shown on either side of the fault
_SHORT_OPENING = 8  # tokens; a longer opening that all rows share is left out
_LONGEST_EXCERPT = 480  # characters
_LONGEST_HEAD = 315  # which leaves room for the text around the fault


@dataclass(frozen=True, kw_only=True)
class FaultyRows:
    """Indices in the training set as the user passed it; or `None`, and the reason why they are not known."""

    indices: list[int] | None = None
    reason: str = ""

    def added_to(self, incident: Incident) -> Incident:
        """The incident, with these rows in its message and its details."""
        return with_rows(incident, TRAINING_SET, self.indices, self.reason)


def find(search: Callable[[], list[int]]) -> FaultyRows:
    """Runs a search for rows. It calls a user's dataset and collator, and must not fail the run."""
    try:
        return FaultyRows(indices=search())
    except Unknown as reason:
        return FaultyRows(reason=str(reason))
    except Exception as error:
        return FaultyRows(reason=f"the search for it raised {type(error).__name__}")


def merged(by_rank: list[FaultyRows]) -> FaultyRows:
    """The rows that any rank has found."""
    indices = sorted(index for rows in by_rank for index in rows.indices or ())
    return FaultyRows(indices=indices or None, reason=by_rank[0].reason)


def lengths(batch: Any) -> list[int]:
    """The number of tokens in each row of a batch, or in each document of a packed one; empty if it has none."""
    try:
        rows, _ = batch_formats.shape(batch)
        return [len(passage.tokens) for row in range(rows) for passage in passages(batch, row)]
    except Exception:
        return []


def excerpts(
    search: RowSearch, batches: list[Any], micro_batch: int, positions: dict[int, list[int]], tokenizer: Any
) -> list[str]:
    """The text of the first few documents that hold these `positions`, by row, of one of the step's `batches`."""
    try:
        found = [passage for row in positions for passage in passages(batches[micro_batch], row, positions[row])]
        return [
            _excerpt(passage, search.shared_opening(passage.tokens, batches), tokenizer)
            for passage in found[:_EXCERPTS]
        ]
    except Exception:  # no tokenizer, or ids that it does not know
        return []


def _excerpt(passage: Passage, shared_opening: int, tokenizer: Any) -> str:
    """The document from where it differs from other rows, and the place of the fault if that lies further on."""

    def text(start: int, end: int) -> str:
        return str(tokenizer.decode([token for token in passage.tokens[max(start, 0) : end] if token >= 0]))

    start = 0
    if shared_opening > _SHORT_OPENING:
        start = min(shared_opening, len(passage.tokens) - 1)
    ellipsis = "... " if start else ""
    head_end = start + _HEAD_TOKENS
    fault = passage.places[0]
    if fault < head_end + _TOKENS_AROUND:
        return shorten(ellipsis + text(start, head_end + 2 * _TOKENS_AROUND), _LONGEST_EXCERPT)
    head = shorten(ellipsis + text(start, head_end), _LONGEST_HEAD)
    around_fault = shorten(text(fault - _TOKENS_AROUND, fault + _TOKENS_AROUND))
    return f"{head} ... {around_fault}"
