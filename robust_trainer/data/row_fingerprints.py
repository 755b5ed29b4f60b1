"""A fingerprint of all that a row gives the model, so that copies can be counted at a dozen bytes a row."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from .documents import BOUNDARIES, declared_pieces, fingerprints, marked_pieces
from .table import Array, Block

_IDS = {"input_ids": np.dtype(np.int32)}
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplying by it loses no bits


def row_fingerprints(block: Block, others: Sequence[str]) -> tuple[Array, Array]:
    """A fingerprint for each document, or for each row where there is no `input_ids`, and the row of each.

    Padding and packing leave it unchanged. It also covers these `others` among the columns of its row.
    """
    rows = np.arange(block.size)
    prints = np.zeros(block.size, np.uint64)
    if "input_ids" in block.columns:
        if block.columns.keys().isdisjoint(BOUNDARIES):
            pieces = declared_pieces(block, None, 0)
        else:
            pieces = marked_pieces(block)
        rows = pieces.rows
        prints = fingerprints(block, pieces, _IDS)
    for name in others:
        column = block.columns.get(name)
        if column is None:
            digests = _digests(block.cells[name])
        else:
            digests = _of_spans(column.values.astype(np.int64), column.offsets)
        prints = prints * _MIXER + digests[rows]
    return prints, block.numbered(rows).astype(np.uint32)


def _digests(array: Any) -> Array:
    """One number for each cell of an Arrow array of any type."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if isinstance(array, pa.StructArray):
        fields = sorted(zip(array.type.names, array.flatten(), strict=True), key=lambda pair: pair[0])
        by_cell = np.stack([_digests(field) for _, field in fields], axis=1)
        return _of_spans(by_cell.ravel(), np.arange(len(array) + 1) * len(fields))
    if hasattr(array, "value_lengths"):
        return _of_spans(_digests(array.flatten()), np.append(0, np.cumsum(array.value_lengths().fill_null(0))))
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or pa.types.is_boolean(array.type):
        numbers: Array = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False).view(np.uint64)
        mixed: Array = numbers ^ (numbers >> np.uint64(32))
        return mixed
    cells = (cell if isinstance(cell, bytes) else str(cell).encode() for cell in array.to_pylist())
    return np.fromiter(map(xxh3_64_intdigest, cells), np.uint64, len(array))


def _of_spans(values: Array, offsets: Array) -> Array:
    """One number for each span of `values` between two neighbouring `offsets`."""
    view = np.ascontiguousarray(values).data
    return np.array([xxh3_64_intdigest(view[start:end]) for start, end in pairwise(offsets.tolist())], np.uint64)
