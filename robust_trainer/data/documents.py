"""Where the documents of a block are, and a 64-bit fingerprint of each.

A fingerprint covers a document's tokens and labels in order, so two collections of documents are equal if their
fingerprints are, at eight bytes a document.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from .table import IGNORED, MASKS, Array, Block, Table, span_sums

BOUNDARIES = ("seq_lengths", "position_ids", "attention_mask")
Content = Mapping[str, np.dtype[Any]]  # the columns that a fingerprint covers, with the dtype that each is read as


class Pieces(NamedTuple):
    """Spans of tokens: piece `i` goes from `starts[i]` to `ends[i]` in the block's row `rows[i]`."""

    rows: Array
    starts: Array
    ends: Array

    @property
    def lengths(self) -> Array:
        """The number of tokens in each piece."""
        return np.subtract(self.ends, self.starts)

    def where(self, keep: Array) -> Pieces:
        """The pieces that these flags or indices pick."""
        return Pieces(rows=self.rows[keep], starts=self.starts[keep], ends=self.ends[keep])


def shared_content(source: Table, packed: Table) -> Content:
    """The columns that packing must conserve, each with a dtype in which both sides have the same bytes."""
    names = [name for name in ("input_ids", "labels", *MASKS) if name in source.types and name in packed.types]
    return {name: np.promote_types(source.types[name], packed.types[name]) for name in names}


def fingerprints(block: Block, pieces: Pieces, content: Content, first_label: bool = True) -> Array:
    """One fingerprint for each piece. Without `first_label`, the label of a piece's first token is left out."""
    tokens = block.ids.lengths[pieces.rows]
    # A piece that overruns its row, or whose columns differ in length, must match nothing that is well-formed.
    flaws = np.maximum(pieces.ends - tokens, 0)
    for name in content:
        flaws += np.abs(block.columns[name].lengths[pieces.rows] - tokens)
    digests = flaws.tolist()
    for name, dtype in content.items():
        column = block.columns[name]
        low = column.offsets[pieces.rows]
        high = column.offsets[pieces.rows + 1]
        skipped = int(name == "labels" and not first_label)
        starts = np.clip(low + pieces.starts + skipped, low, high).tolist()
        ends = np.clip(low + pieces.ends, low, high).tolist()
        view = column.values.astype(dtype, copy=False).data
        spans = zip(starts, ends, digests, strict=True)
        digests = [xxh3_64_intdigest(view[start:end], seed) for start, end, seed in spans]
    return np.array(digests, np.uint64)


def declared_pieces(block: Block, strategy: str | None, max_length: int) -> Pieces:
    """What a packer that follows `strategy` must make of the source rows in `block`."""
    lengths = block.ids.lengths
    rows = np.flatnonzero(lengths)
    if strategy == "bfd_split":
        counts = (lengths[rows] + max_length - 1) // max_length
        starts = (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)) * max_length
        rows = np.repeat(rows, counts)
        return Pieces(rows=rows, starts=starts, ends=np.minimum(starts + max_length, lengths[rows]))
    ends = lengths[rows]
    if strategy == "bfd":
        ends = np.minimum(ends, max_length)
    return Pieces(rows=rows, starts=np.zeros_like(rows), ends=ends)


def marked_pieces(block: Block) -> Pieces:
    """The pieces that the boundary columns mark, without those that the attention mask hides."""
    if "seq_lengths" in block.columns:
        return _by_lengths(block)
    breaks = np.zeros(len(block.ids.values), bool)
    if (positions := block.per_token("position_ids")) is not None:
        breaks[1:] = np.diff(positions) != 1
    return _by_breaks(block, breaks)


def pieces_ending_at(block: Block, token: int) -> Pieces:
    """The pieces that end with `token` or with their row."""
    breaks = np.zeros(len(block.ids.values), bool)
    breaks[1:] = block.ids.values[:-1] == token
    return _by_breaks(block, breaks)


def _by_lengths(block: Block) -> Pieces:
    """The pieces of `seq_lengths`, followed by the tails of the rows that it does not cover."""
    sizes = block.columns["seq_lengths"]
    tokens = block.ids.lengths
    rows = np.repeat(np.arange(len(tokens)), sizes.lengths)
    totals = span_sums(sizes.values, sizes.offsets)
    ends = np.cumsum(sizes.values, dtype=np.int64) - (np.cumsum(totals) - totals)[rows]
    tails = np.flatnonzero(totals < tokens)
    pieces = Pieces(
        rows=np.r_[rows, tails],
        starts=np.r_[ends - sizes.values, totals[tails]],
        ends=np.r_[ends, tokens[tails]],
    )
    return pieces.where(pieces.lengths != 0)


def _by_breaks(block: Block, breaks: Array) -> Pieces:
    """The pieces that begin at `breaks`, at a new row, or where the attention mask changes."""
    ids = block.ids
    mask = block.per_token("attention_mask")
    if mask is not None:
        breaks[1:] |= mask[1:] != mask[:-1]
    breaks[ids.offsets[:-1][ids.lengths > 0]] = True
    edges = np.append(np.flatnonzero(breaks), len(breaks))
    rows = ids.row_of(edges[:-1])
    pieces = Pieces(rows=rows, starts=edges[:-1] - ids.offsets[rows], ends=edges[1:] - ids.offsets[rows])
    if mask is None:
        return pieces
    return pieces.where(mask[edges[:-1]] != 0)


def padding_starts(block: Block, pad_token_id: int | None, rectangular: bool) -> Array:
    """For each row, where the trailing tokens begin that could be padding.

    With no `pad_token_id`, that is a run of one token which has no label or, where there are no labels, which
    stands in rows that are `rectangular`, as padded rows are.
    """
    ids = block.ids
    labels = block.per_token("labels")
    mask = block.per_token("attention_mask")
    filled = ids.lengths > 0
    if pad_token_id is not None:
        padding = ids.values == pad_token_id
    else:
        padding = ids.values == np.repeat(ids.values[ids.offsets[1:][filled] - 1], ids.lengths[filled])
        if labels is None:
            padding &= rectangular
        else:
            padding &= labels == IGNORED
    if mask is not None:
        padding |= mask == 0
    content = np.append(-1, np.flatnonzero(~padding))
    last = content[np.searchsorted(content, ids.offsets[1:]) - 1]
    starts: Array = np.maximum(last + 1 - ids.offsets[:-1], 0)
    return starts


def packed_rows(block: Block) -> Array:
    """The rows in which the boundary columns mark more than one document."""
    if "seq_lengths" in block.columns:
        return np.flatnonzero(block.columns["seq_lengths"].lengths > 1)
    ids = block.ids
    in_later_document = np.zeros(len(ids.values), bool)
    if (mask := block.per_token("attention_mask")) is not None:
        in_later_document |= mask > 1
    if (positions := block.per_token("position_ids")) is not None:
        # Padding may restart at 0 too, but it is masked, or repeats one token.
        restarts = (positions[1:-1] == 0) & (positions[:-2] > 0) & (positions[2:] == 1)
        restarts &= (ids.values[1:-1] != ids.values[2:]) & (ids.positions()[1:-1] > 0)
        if mask is not None:
            restarts &= (mask[1:-1] != 0) & (mask[:-2] != 0)
        in_later_document[1:-1] |= restarts
    return np.flatnonzero(span_sums(in_later_document, ids.offsets))
