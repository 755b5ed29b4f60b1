"""The proof for `wrapped` packing, which marks no boundary but declares an order: the joined rows are the source."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64

from .documents import Content, Pieces, fingerprints, padding_starts, shared_content
from .matching import EXAMPLES, TASK, Difference, occurrences, surplus
from .table import Array, Block, Column, Table


@dataclass
class _Stream:
    """The rows of `table`, joined. Of each row, only the first `lengths` tokens count."""

    table: Table
    content: Content
    lengths: Array

    @property
    def size(self) -> int:
        """The number of tokens."""
        return int(self.lengths.sum())

    def parts(self, start: int = 0, stop: int | None = None) -> Iterator[dict[str, Array]]:
        """The tokens from `start` to `stop`. Ends early at a row whose columns differ in length."""
        ends = np.cumsum(self.lengths)
        if stop is None:
            stop = self.size
        first = int(np.searchsorted(ends, start, "right"))
        last = int(np.searchsorted(ends, stop))
        at = 0
        if first:
            at = int(ends[first - 1])
        del ends  # a generator would hold it for the whole pass
        for block in self.table.blocks(self.content, range(first, min(last + 1, len(self.lengths))), TASK):
            if any(block.per_token(name) is None for name in self.content):
                return
            part = {name: block.columns[name].values.astype(kind, copy=False) for name, kind in self.content.items()}
            kept = self.lengths[block.first : block.first + len(block.ids.lengths)]
            if not np.array_equal(kept, block.ids.lengths):
                keep = block.ids.positions() < np.repeat(kept, block.ids.lengths)
                part = {name: values[keep] for name, values in part.items()}
            yield {name: values[max(start - at, 0) : stop - at] for name, values in part.items()}
            at += int(kept.sum())

    def digest(self, start: int, stop: int) -> list[int]:
        """A hash of each column, from `start` to `stop`."""
        hashes = {name: xxh3_64() for name in self.content}
        for part in self.parts(start, stop):
            for name, values in part.items():
                hashes[name].update(values.data)
        return [digest.intdigest() for digest in hashes.values()]

    def offsets_after(self, token: int) -> Array:
        """The offsets that follow `token`."""
        offsets = [np.empty(0, np.int64)]
        at = 0
        for part in self.parts():
            offsets.append(at + 1 + np.flatnonzero(part["input_ids"] == token))
            at += len(part["input_ids"])
        return np.concatenate(offsets)

    def fingerprints_between(self, edges: Array) -> Array:
        """The fingerprint of each span between two neighbouring `edges`; 0 for one that is not in the stream."""
        prints = np.zeros(len(edges) - 1, np.uint64)
        done = int(np.searchsorted(edges, 0))
        if done >= len(prints):
            return prints
        held = {name: np.empty(0, kind) for name, kind in self.content.items()}
        for part in self.parts(int(edges[done])):
            held = {name: np.concatenate((held[name], part[name])) for name in held}
            size = len(held["input_ids"])
            inside = edges[done : np.searchsorted(edges, edges[done] + size, "right")] - edges[done]
            one_row = {name: Column(values=values, offsets=np.array([0, size])) for name, values in held.items()}
            block = Block(first=0, columns=one_row)
            pieces = Pieces(rows=np.zeros_like(inside[1:]), starts=inside[:-1], ends=inside[1:])
            prints[done : done + len(inside) - 1] = fingerprints(block, pieces, self.content)
            held = {name: values[inside[-1] :] for name, values in held.items()}
            done += len(inside) - 1
        return prints


def _stream(table: Table, content: Content) -> _Stream:
    return _Stream(table=table, content=content, lengths=table.lengths())


def _equal(left: _Stream, right: _Stream, rank: int = 0, world: int = 1) -> bool:
    start = left.size * rank // world
    stop = left.size * (rank + 1) // world
    return left.size == right.size and left.digest(start, stop) == right.digest(start, stop)


def mismatch(source: Table, packed: Table, rank: int, world: int) -> int:
    """0 if this rank's share of the two streams is the same, and 1 otherwise."""
    content = shared_content(source, packed)
    return int(not _equal(_stream(source, content), _stream(packed, content), rank, world))


def compare(source: Table, packed: Table, pad_token_id: int | None) -> Difference:
    """How the joined packed rows differ from the source, under the reading of their padding that fits best."""
    content = shared_content(source, packed)
    expected = _stream(source, content)
    readings = []
    for table in (packed, packed.unshuffled()):
        for reading in _readings(table, content, pad_token_id):
            if _equal(expected, reading):
                return Difference(tokens_out=reading.size)
            readings.append(reading)
    nearest = min(readings, key=lambda reading: abs(reading.size - expected.size))
    return _diagnose(expected, nearest)


def _readings(table: Table, content: Content, pad_token_id: int | None) -> Iterator[_Stream]:
    """The rows whole, then without padding, then with one pad token left: it may be the token that ends a text."""
    whole = _stream(table, content)
    yield whole
    starts = whole.lengths.copy()
    rectangular = len(np.unique(starts)) == 1
    for block in table.blocks(("labels", "attention_mask")):
        found = padding_starts(block, pad_token_id, rectangular)
        starts[block.first : block.first + len(found)] = found
    if pad_token_id is None:
        # An unknown pad token cannot be told from the last token of a full row.
        starts = np.where(whole.lengths - starts > 1, starts, whole.lengths)
    yield _Stream(table=table, content=content, lengths=starts)
    yield _Stream(table=table, content=content, lengths=np.minimum(starts + 1, whole.lengths))


class _Damage(NamedTuple):
    """`is_lost` has a flag for each source document, and `offsets` says where the packed stream is wrong."""

    lost: int
    duplicated: int
    foreign: int
    is_lost: Array
    offsets: Array


def _diagnose(expected: _Stream, actual: _Stream) -> Difference:
    """Names the documents on which two unequal streams differ."""
    rows = np.flatnonzero(expected.lengths)
    edges = np.append(0, np.cumsum(expected.lengths[rows]))
    prints = expected.fingerprints_between(edges)
    last = [int(token) for part in expected.parts(int(edges[-1]) - 1) for token in part["input_ids"]]
    if last and np.array_equal(expected.offsets_after(last[0]), edges[1:]):
        damage = _damage_by_end_token(actual, prints, last[0])
    else:
        damage = _damage_by_place(actual, prints, edges)
    holders = np.minimum(np.searchsorted(np.cumsum(actual.lengths), damage.offsets, "right"), len(actual.lengths) - 1)
    return Difference(
        tokens_out=actual.size,
        lost=damage.lost,
        duplicated=damage.duplicated,
        foreign=damage.foreign,
        source_rows=rows[damage.is_lost][:EXAMPLES].tolist(),
        packed_rows=np.unique(holders[holders >= 0])[:EXAMPLES].tolist(),
    )


def _damage_by_end_token(actual: _Stream, prints: Array, token: int) -> _Damage:
    """`token` ends every document and stands nowhere else, so the packed stream can be read document by document."""
    known = np.sort(prints)
    cuts = np.unique(np.r_[0, actual.offsets_after(token), actual.size])
    found = actual.fingerprints_between(cuts)
    missing = surplus(known, np.sort(found))
    extra = surplus(np.sort(found), known)
    duplicated = int(np.count_nonzero(occurrences(known, extra)))
    return _Damage(
        lost=len(missing),
        duplicated=duplicated,
        foreign=len(extra) - duplicated,
        is_lost=occurrences(missing, prints) > 0,
        offsets=cuts[:-1][occurrences(extra, found) > 0],
    )


def _damage_by_place(actual: _Stream, prints: Array, edges: Array) -> _Damage:
    """A document is intact if it is in its place, counted from the start of the stream or from its end."""
    growth = actual.size - int(edges[-1])
    misplaced = actual.fingerprints_between(edges) != prints
    is_lost = misplaced & (actual.fingerprints_between(edges + growth) != prints)
    if growth < 0 and not is_lost.any():
        is_lost[np.argmax(misplaced)] = True
    lost = int(is_lost.sum())
    first_wrong = edges[np.append(misplaced, True)][:1]
    duplicated = 0
    if growth > 0:
        inserted = actual.fingerprints_between(np.r_[first_wrong, first_wrong + growth])
        duplicated = int(occurrences(np.sort(prints), inserted)[0] > 0)
    foreign = int(not lost and not duplicated)
    return _Damage(lost=lost, duplicated=duplicated, foreign=foreign, is_lost=is_lost, offsets=first_wrong)
