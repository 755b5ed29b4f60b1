"""The proof for `wrapped` packing, which marks no boundary but declares an order: the joined rows are the source."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64

from .documents import Content, Pieces, fingerprints, padding_from, shared_content
from .matching import EXAMPLES, TASK, Difference, occurrences, surplus
from .table import Array, Block, Column, Table


@dataclass
class _Stream:
    """The rows of `table`, joined. Of each row, only the first `lengths` tokens count."""

    table: Table
    content: Content
    lengths: Array

    def parts(self, start: int = 0, stop: int | None = None) -> Iterator[dict[str, Array]]:
        """The tokens from `start` to `stop`. Ends early at a row whose columns differ in length."""
        ends = np.cumsum(self.lengths)
        stop = int(self.lengths.sum()) if stop is None else stop
        first, last = int(np.searchsorted(ends, start, "right")), int(np.searchsorted(ends, stop))
        at = int(ends[first - 1]) if first else 0
        del ends
        for block in self.table.blocks(self.content, range(first, min(last + 1, len(self.lengths))), TASK):
            if any(block.beside(name) is None for name in self.content):
                return
            part = {name: block.columns[name].values.astype(kind, copy=False) for name, kind in self.content.items()}
            kept = self.lengths[block.first : block.first + len(block.ids.lengths)]
            if not np.array_equal(kept, block.ids.lengths):
                keep = block.ids.positions() < np.repeat(kept, block.ids.lengths)
                part = {name: values[keep] for name, values in part.items()}
            yield {name: values[max(start - at, 0) : stop - at] for name, values in part.items()}
            at += int(kept.sum())

    def digest(self, start: int, stop: int) -> list[int]:
        hashes = {name: xxh3_64() for name in self.content}
        for part in self.parts(start, stop):
            for name, values in part.items():
                hashes[name].update(values.data)
        return [each.intdigest() for each in hashes.values()]

    def after(self, token: int) -> Array:
        """The offsets that follow `token`."""
        offsets, at = [np.empty(0, np.int64)], 0
        for part in self.parts():
            offsets.append(at + 1 + np.flatnonzero(part["input_ids"] == token))
            at += len(part["input_ids"])
        return np.concatenate(offsets)

    def cut(self, edges: Array) -> Array:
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
            block = Block(0, {name: Column(values, np.array([0, size]), edges[:0]) for name, values in held.items()})
            pieces = Pieces(np.zeros_like(inside[1:]), inside[:-1], inside[1:])
            prints[done : done + len(inside) - 1] = fingerprints(block, pieces, self.content)
            held, done = {name: values[inside[-1] :] for name, values in held.items()}, done + len(inside) - 1
        return prints


def _stream(table: Table, content: Content) -> _Stream:
    return _Stream(table, content, table.lengths())


def _equal(left: _Stream, right: _Stream, rank: int = 0, world: int = 1) -> bool:
    tokens = int(left.lengths.sum())
    start, stop = tokens * rank // world, tokens * (rank + 1) // world
    return tokens == int(right.lengths.sum()) and left.digest(start, stop) == right.digest(start, stop)


def mismatch(source: Table, packed: Table, rank: int, world: int) -> int:
    """0 if this rank's share of the two streams is the same, and 1 otherwise."""
    content = shared_content(source, packed)
    return int(not _equal(_stream(source, content), _stream(packed, content), rank, world))


def compare(source: Table, packed: Table, pad_token_id: int | None) -> Difference:
    content = shared_content(source, packed)
    expected, readings = _stream(source, content), []
    for table in (packed, packed.unshuffled()):
        for reading in _readings(table, content, pad_token_id):
            if _equal(expected, reading):
                return Difference(int(reading.lengths.sum()))
            readings.append(reading)
    nearest = min(readings, key=lambda reading: abs(int(reading.lengths.sum() - expected.lengths.sum())))
    return _diagnose(expected, nearest)


def _readings(table: Table, content: Content, pad_token_id: int | None) -> Iterator[_Stream]:
    """The rows whole, then without padding, then with one pad token left: it may be the token that ends a text."""
    whole = _stream(table, content)
    yield whole
    starts = whole.lengths.copy()
    rectangular = len(np.unique(starts)) == 1
    for block in table.blocks(("labels", "attention_mask")):
        found = padding_from(block, pad_token_id, rectangular)
        starts[block.first : block.first + len(found)] = found
    if pad_token_id is None:
        # An unknown pad token cannot be told from the last token of a full row.
        starts = np.where(whole.lengths - starts > 1, starts, whole.lengths)
    yield _Stream(table, content, starts)
    yield _Stream(table, content, np.minimum(starts + 1, whole.lengths))


def _diagnose(expected: _Stream, actual: _Stream) -> Difference:
    """Names the documents on which two unequal streams differ."""
    rows = np.flatnonzero(expected.lengths)
    edges = np.append(0, np.cumsum(expected.lengths[rows]))
    tokens, prints = int(actual.lengths.sum()), expected.cut(edges)
    known = np.sort(prints)
    last = [int(token) for part in expected.parts(int(edges[-1]) - 1) for token in part["input_ids"]]
    if last and np.array_equal(expected.after(last[0]), edges[1:]):
        # One token ends every document and stands nowhere else, so the packed stream can be read document by document.
        cuts = np.unique(np.r_[0, actual.after(last[0]), tokens])
        found = actual.cut(cuts)
        missing, extra = surplus(known, np.sort(found)), surplus(np.sort(found), known)
        lost, duplicated = len(missing), int(np.count_nonzero(occurrences(known, extra)))
        gone, odd = occurrences(missing, prints) > 0, cuts[:-1][occurrences(extra, found) > 0]
        foreign = len(extra) - duplicated
    else:
        # A document is intact if it is in its place, counted from the start of the stream or from its end.
        growth = tokens - int(edges[-1])
        misplaced = actual.cut(edges) != prints
        gone = misplaced & (actual.cut(edges + growth) != prints)
        odd = edges[np.append(misplaced, True)][:1]
        if growth < 0 and not gone.any():
            gone[np.argmax(misplaced)] = True
        lost = int(gone.sum())
        duplicated = int(growth > 0 and occurrences(known, actual.cut(np.r_[odd, odd + growth]))[0] > 0)
        foreign = int(not lost and not duplicated)
    holders = np.minimum(np.searchsorted(np.cumsum(actual.lengths), odd, "right"), len(actual.lengths) - 1)
    packed_rows = np.unique(holders[holders >= 0])[:EXAMPLES].tolist()
    return Difference(tokens, lost, duplicated, foreign, rows[gone][:EXAMPLES].tolist(), packed_rows)
