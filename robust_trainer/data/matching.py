"""Matches the documents of a packing with those of its source, whatever their order."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .documents import (
    BOUNDARIES,
    Content,
    Pieces,
    declared,
    ending_at,
    fingerprints,
    marked,
    padding_from,
    shared_content,
)
from .table import IGNORED, Array, Block, Table

EXAMPLES = 5
TASK = "Auditing packing"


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
        return self.lost + self.duplicated + self.foreign


class _Found(NamedTuple):
    """The pieces of one block. A `spare` one may be a short document, or may be padding."""

    prints: Array
    rows: Array
    lengths: Array
    spare: Array


def occurrences(ordered: Array, values: Array) -> Array:
    """How often each of `values` is in the sorted array `ordered`."""
    counts: Array = np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values, "left")
    return counts


def surplus(ordered: Array, other: Array) -> Array:
    """What is left of the sorted array `ordered` when each element of the sorted `other` cancels one equal to it."""
    left = [ordered[:0]]
    for start in range(0, len(ordered), 1 << 14):
        part = ordered[start : start + (1 << 14)]
        earlier_copies = np.arange(start, start + len(part)) - np.searchsorted(ordered, part)
        left.append(part[earlier_copies >= occurrences(other, part)])
    return np.concatenate(left)


def source_prints(block: Block, content: Content, strategy: str, max_length: int) -> tuple[Array, Array]:
    """Each piece's fingerprint and row. With `packed_checksum`, an honest packing's add up to 0, modulo 2**64."""
    pieces = declared(block, strategy, max_length)
    return fingerprints(block, pieces, content), block.numbered(pieces.rows).astype(np.uint32)


def packed_checksum(block: Block, content: Content) -> int:
    return -int(fingerprints(block, marked(block), content).sum())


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
    _seen: set[str] = field(init=False, default_factory=set)

    def compare(self) -> Difference:
        expected = _sorted(found.prints for found in self._expected())
        tokens, firm, spare = 0, [], []
        for found in self._found(expected):
            tokens += int(found.lengths[~found.spare].sum())
            firm.append(found.prints[~found.spare])
            spare.append((found.prints[found.spare], found.lengths[found.spare]))
        actual = _sorted(firm)
        del firm
        if np.array_equal(expected, actual):
            return Difference(tokens)

        missing, extra = surplus(expected, actual), surplus(actual, expected)
        sizes = {key: size for keys, lengths in spare for key, size in zip(keys, lengths, strict=True)}
        lost = surplus(missing, _sorted(keys for keys, _ in spare))
        tokens += sum(int(sizes[key]) for key in surplus(missing, lost))
        duplicated = int(np.count_nonzero(occurrences(expected, extra)))
        source_count, source_rows = _locate(lost, self._expected)
        _, packed_rows = _locate(extra, lambda: self._found(expected))
        foreign = len(extra) - duplicated
        return Difference(tokens, min(len(lost), source_count), duplicated, foreign, source_rows, packed_rows)

    def _expected(self) -> Iterator[_Found]:
        content = shared_content(self.source, self.packed)
        for block in self.source.blocks(content, task=TASK):
            pieces = declared(block, self.strategy, self.max_length)
            if self.eos_token_id is not None:
                pieces = _split(block, pieces, self.eos_token_id)
            prints = fingerprints(block, pieces, content, self.first_label)
            yield _Found(prints, block.first + pieces.rows, pieces.lengths, np.zeros(len(prints), bool))

    def _found(self, expected: Array) -> Iterator[_Found]:
        content = shared_content(self.source, self.packed)
        widths = np.unique(self.packed.lengths())
        rectangular = len(widths) == 1 or np.gcd.reduce(widths, initial=0) % 8 == 0
        for block in self.packed.blocks([*content, "labels", *BOUNDARIES], task=TASK):
            pieces = marked(block) if self.eos_token_id is None else ending_at(block, self.eos_token_id)
            prints = fingerprints(block, pieces, content, self.first_label)
            by_lengths = "seq_lengths" in block.columns
            padding = np.zeros(len(prints), bool)
            if not by_lengths or len(prints) != len(block.columns["seq_lengths"].values):
                starts = padding_from(block, self.pad_token_id, rectangular)[pieces.rows]
                padding = pieces.starts >= starts
                if by_lengths:
                    padding[: np.count_nonzero(block.columns["seq_lengths"].values)] = False
                elif self.pad_token_id is not None or "labels" in block.columns:
                    self._trim(block, pieces, prints, starts, expected)
            known = occurrences(expected, prints) > 0 if self.strategy is None or padding.any() else ~padding
            self._observe(block, pieces.where(~padding), ~known[~padding], by_lengths)
            keep = ~padding | known
            yield _Found(prints[keep], block.first + pieces.rows[keep], pieces.lengths[keep], padding[keep])

    def _trim(self, block: Block, pieces: Pieces, prints: Array, padding_starts: Array, expected: Array) -> None:
        """Shortens, in place, the pieces that run into the padding. The pad token may be a document's last, too."""
        content = shared_content(self.source, self.packed)
        for kept in range(3):
            ends = padding_starts + kept
            open_ = np.flatnonzero((pieces.starts < ends) & (ends < pieces.ends) & (occurrences(expected, prints) == 0))
            shorter = Pieces(pieces.rows[open_], pieces.starts[open_], ends[open_])
            candidates = fingerprints(block, shorter, content, self.first_label)
            fits = occurrences(expected, candidates) > 0
            prints[open_[fits]], pieces.ends[open_[fits]] = candidates[fits], shorter.ends[fits]

    def _observe(self, block: Block, pieces: Pieces, foreign: Array, by_lengths: bool) -> None:
        mask, labels = block.beside("attention_mask"), block.beside("labels")
        starts = block.ids.offsets[pieces.rows] + pieces.starts
        follows = (pieces.starts > 0) & (starts < len(block.ids.values))
        if mask is not None and not by_lengths:
            follows[follows] = mask[starts[follows] - 1] != 0
        self.bounded |= by_lengths or bool(follows.any())
        if self.strategy is None and labels is not None and len(labels):
            labelled = labels[np.clip(starts, 0, len(labels) - 1)] != IGNORED
            seen = {"follower labelled": follows & labelled, "leader labelled": ~follows & labelled}
            seen["leader foreign"] = ~follows & foreign
            self._seen |= {what for what, where in seen.items() if where.any()}

    @property
    def masks_first_labels(self) -> bool:
        """Whether the packer masks the first label of every document, or of every one that follows another."""
        return "follower labelled" not in self._seen and not {"leader labelled", "leader foreign"} <= self._seen


def _split(block: Block, kept: Pieces, token: int) -> Pieces:
    """`kept`, cut after each `token`."""
    ids = block.ids
    low, high = ids.offsets[kept.rows] + kept.starts, ids.offsets[kept.rows] + kept.ends
    edges = np.unique(np.r_[low, high, np.flatnonzero(ids.values == token) + 1])
    owner = np.searchsorted(low, edges[:-1], side="right") - 1
    rows = kept.rows[owner]
    return Pieces(rows, edges[:-1] - ids.offsets[rows], edges[1:] - ids.offsets[rows]).where(edges[1:] <= high[owner])


def _sorted(parts: Iterable[Array]) -> Array:
    joined = np.concatenate([np.empty(0, np.uint64), *parts])
    joined.sort()
    return joined


def _locate(wanted: Array, scan: Callable[[], Iterator[_Found]]) -> tuple[int, list[int]]:
    """How many rows hold one of the sorted fingerprints `wanted`, and the first few of them."""
    count = 0
    examples: list[int] = []
    for found in scan() if len(wanted) else ():
        rows = np.unique(found.rows[occurrences(wanted, found.prints) > 0])
        count += len(rows)
        examples += rows[: EXAMPLES - len(examples)].tolist()
    return count, examples
