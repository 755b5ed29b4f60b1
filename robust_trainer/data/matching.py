"""Matches the documents of a packing with those of its source, whatever their order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .documents import (
    BOUNDARIES,
    Content,
    Pieces,
    declared_pieces,
    fingerprints,
    marked_pieces,
    padding_starts,
    pieces_ending_at,
    shared_content,
)
from .table import IGNORED, Array, Block, Table

EXAMPLES = 5  # rows that a finding names
TASK = "Auditing packing"  # the title of the progress bar
_PRINTS_AT_ONCE = 1 << 14
_PADDED_TO_MULTIPLE = 8
_MOST_CLOSING_PADS = 2  # pad tokens with which a document itself may end


@dataclass
class Difference:
    """How a packing differs from what its strategy declares.

    Attributes:
        lost: Source documents that are not there intact.
        duplicated: Surplus copies of source documents.
        foreign: Packed documents that are in no source row, as an altered one is.
        source_rows, packed_rows: The first few rows concerned, on each side.
    """

    tokens_out: int
    lost: int = 0
    duplicated: int = 0
    foreign: int = 0
    source_rows: list[int] = field(default_factory=list)
    packed_rows: list[int] = field(default_factory=list)

    @property
    def size(self) -> int:
        """How many documents are wrong in any way."""
        return self.lost + self.duplicated + self.foreign


class _Prints(NamedTuple):
    """The fingerprinted pieces of one block. An `ambiguous` one may be a short document, or may be padding."""

    prints: Array
    rows: Array
    lengths: Array
    ambiguous: Array


def occurrences(ordered: Array, values: Array) -> Array:
    """How often each of `values` is in the sorted array `ordered`."""
    counts: Array = np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values, "left")
    return counts


def surplus(ordered: Array, other: Array) -> Array:
    """What is left of the sorted array `ordered` when each element of the sorted `other` cancels one equal to it."""
    left = [ordered[:0]]
    for start in range(0, len(ordered), _PRINTS_AT_ONCE):
        part = ordered[start : start + _PRINTS_AT_ONCE]
        earlier_copies = np.arange(start, start + len(part)) - np.searchsorted(ordered, part)
        left.append(part[earlier_copies >= occurrences(other, part)])
    return np.concatenate(left)


def source_prints(block: Block, content: Content, strategy: str, max_length: int) -> tuple[Array, Array]:
    """Each piece's fingerprint and row. With `packed_checksum`, an honest packing's add up to 0, modulo 2**64."""
    pieces = declared_pieces(block, strategy, max_length)
    return fingerprints(block, pieces, content), block.numbered(pieces.rows).astype(np.uint32)


def packed_checksum(block: Block, content: Content) -> int:
    """The negated sum of the fingerprints of a packed block's documents."""
    return -int(fingerprints(block, marked_pieces(block), content).sum())


@dataclass
class Matcher:
    """One reading of a packing: by its boundary columns or, if `eos_token_id` is set, by that token on both sides.

    Attributes:
        first_label: Whether the label of a document's first token is compared.
        bounded: After `compare`, whether the packed rows marked any boundary.
    """

    source: Table
    packed: Table
    strategy: str | None
    max_length: int
    pad_token_id: int | None
    eos_token_id: int | None = None
    first_label: bool = True
    bounded: bool = field(init=False, default=False)
    # Of a row's documents, the leader is the first and the followers are the others.
    _follower_has_first_label: bool = field(init=False, default=False)
    _leader_has_first_label: bool = field(init=False, default=False)
    _leader_is_foreign: bool = field(init=False, default=False)

    def compare(self) -> Difference:
        """Compares the two sides as multisets. What may be padding counts as a document only where one is missing."""
        expected = _sorted(found.prints for found in self._source_pieces())
        tokens = 0
        certain = []
        ambiguous = []
        ambiguous_lengths: dict[int, int] = {}
        for found in self._packed_pieces(expected):
            tokens += int(found.lengths[~found.ambiguous].sum())
            certain.append(found.prints[~found.ambiguous])
            ambiguous.append(found.prints[found.ambiguous])
            ambiguous_lengths.update(zip(ambiguous[-1], found.lengths[found.ambiguous], strict=True))
        actual = _sorted(certain)
        del certain  # it is as large as `actual`
        if np.array_equal(expected, actual):
            return Difference(tokens_out=tokens)

        missing = surplus(expected, actual)
        extra = surplus(actual, expected)
        lost = surplus(missing, _sorted(ambiguous))
        tokens += sum(int(ambiguous_lengths[key]) for key in surplus(missing, lost))
        duplicated = int(np.count_nonzero(occurrences(expected, extra)))
        source_count, source_rows = _locate(lost, self._source_pieces)
        _, packed_rows = _locate(extra, lambda: self._packed_pieces(expected))
        return Difference(
            tokens_out=tokens,
            lost=min(len(lost), source_count),
            duplicated=duplicated,
            foreign=len(extra) - duplicated,
            source_rows=source_rows,
            packed_rows=packed_rows,
        )

    def _source_pieces(self) -> Iterator[_Prints]:
        content = shared_content(self.source, self.packed)
        for block in self.source.blocks(content, task=TASK):
            pieces = declared_pieces(block, self.strategy, self.max_length)
            if self.eos_token_id is not None:
                pieces = _split(block, pieces, self.eos_token_id)
            prints = fingerprints(block, pieces, content, self.first_label)
            yield _Prints(
                prints=prints,
                rows=block.first + pieces.rows,
                lengths=pieces.lengths,
                ambiguous=np.zeros(len(prints), bool),
            )

    def _packed_pieces(self, expected: Array) -> Iterator[_Prints]:
        content = shared_content(self.source, self.packed)
        widths = np.unique(self.packed.lengths())
        rectangular = len(widths) == 1 or np.gcd.reduce(widths, initial=0) % _PADDED_TO_MULTIPLE == 0
        for block in self.packed.blocks([*content, "labels", *BOUNDARIES], task=TASK):
            if self.eos_token_id is None:
                pieces = marked_pieces(block)
            else:
                pieces = pieces_ending_at(block, self.eos_token_id)
            prints = fingerprints(block, pieces, content, self.first_label)
            by_lengths = "seq_lengths" in block.columns
            padding = np.zeros(len(prints), bool)
            if not by_lengths or len(prints) != len(block.columns["seq_lengths"].values):
                starts = padding_starts(block, self.pad_token_id, rectangular)[pieces.rows]
                padding = pieces.starts >= starts
                if by_lengths:  # only the tails that it leaves uncovered can be padding
                    padding[: np.count_nonzero(block.columns["seq_lengths"].values)] = False
                elif self.pad_token_id is not None or "labels" in block.columns:
                    self._trim(block, pieces, prints, starts, expected)
            known = ~padding
            if self.strategy is None or padding.any():  # else nothing depends on this costly look-up
                known = occurrences(expected, prints) > 0
            self._note_boundaries(block, pieces.where(~padding), ~known[~padding], by_lengths)
            keep = ~padding | known
            yield _Prints(
                prints=prints[keep],
                rows=block.first + pieces.rows[keep],
                lengths=pieces.lengths[keep],
                ambiguous=padding[keep],
            )

    def _trim(self, block: Block, pieces: Pieces, prints: Array, padding: Array, expected: Array) -> None:
        """Shortens, in place, the pieces that run into the padding. The pad token may be a document's last, too."""
        content = shared_content(self.source, self.packed)
        for kept in range(_MOST_CLOSING_PADS + 1):
            ends = padding + kept
            runs_on = (pieces.starts < ends) & (ends < pieces.ends)
            unmatched = np.flatnonzero(runs_on & (occurrences(expected, prints) == 0))
            shorter = Pieces(rows=pieces.rows[unmatched], starts=pieces.starts[unmatched], ends=ends[unmatched])
            candidates = fingerprints(block, shorter, content, self.first_label)
            fits = occurrences(expected, candidates) > 0
            prints[unmatched[fits]] = candidates[fits]
            pieces.ends[unmatched[fits]] = shorter.ends[fits]

    def _note_boundaries(self, block: Block, pieces: Pieces, foreign: Array, by_lengths: bool) -> None:
        """Notes whether the rows mark boundaries, and what the packer does with a document's first label."""
        mask = block.per_token("attention_mask")
        labels = block.per_token("labels")
        starts = block.ids.offsets[pieces.rows] + pieces.starts
        follows = (pieces.starts > 0) & (starts < len(block.ids.values))
        if mask is not None and not by_lengths:
            follows[follows] = mask[starts[follows] - 1] != 0
        self.bounded |= by_lengths or bool(follows.any())
        if self.strategy is None and labels is not None and len(labels):
            labelled = labels[np.clip(starts, 0, len(labels) - 1)] != IGNORED
            self._follower_has_first_label |= bool((follows & labelled).any())
            self._leader_has_first_label |= bool((~follows & labelled).any())
            self._leader_is_foreign |= bool((~follows & foreign).any())

    @property
    def masks_first_labels(self) -> bool:
        """Whether the packer masks the first label of every document, or of every one that follows another."""
        return not self._follower_has_first_label and not (self._leader_has_first_label and self._leader_is_foreign)


def _split(block: Block, kept: Pieces, token: int) -> Pieces:
    """`kept`, cut after each `token`."""
    ids = block.ids
    low = ids.offsets[kept.rows] + kept.starts
    high = ids.offsets[kept.rows] + kept.ends
    edges = np.unique(np.r_[low, high, np.flatnonzero(ids.values == token) + 1])
    owner = np.searchsorted(low, edges[:-1], side="right") - 1
    rows = kept.rows[owner]
    pieces = Pieces(rows=rows, starts=edges[:-1] - ids.offsets[rows], ends=edges[1:] - ids.offsets[rows])
    return pieces.where(edges[1:] <= high[owner])


def _sorted(parts: Iterable[Array]) -> Array:
    joined = np.concatenate([np.empty(0, np.uint64), *parts])
    joined.sort()
    return joined


def _locate(wanted: Array, scan: Callable[[], Iterator[_Prints]]) -> tuple[int, list[int]]:
    """How many rows hold one of the sorted fingerprints `wanted`, and the first few of them."""
    if not len(wanted):
        return 0, []
    count = 0
    examples: list[int] = []
    for found in scan():
        rows = np.unique(found.rows[occurrences(wanted, found.prints) > 0])
        count += len(rows)
        examples += rows[: EXAMPLES - len(examples)].tolist()
    return count, examples
