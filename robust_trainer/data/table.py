"""Token columns as flat arrays, a block of rows at a time.

Every check reads its data through `Table`, so none holds more than a block, and none runs a user's transform.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from datasets.utils import tqdm
from numpy.typing import NDArray

from ..incidents import step_aside_on_error
from ..upstream.datasets import row_order
from ..upstream.transformers.collation import Cut
from ..upstream.trl import batch_formats, preferences

Array = NDArray[Any]

IGNORED = batch_formats.IGNORED
MASKS = ("completion_mask", "assistant_masks")
PER_TOKEN = ("input_ids", "labels", "attention_mask", "position_ids", "token_type_ids", *MASKS)
KNOWN = (*PER_TOKEN, "seq_lengths", *preferences.COLUMNS)
_LEADING = ("input_ids", *(names[0] for names in preferences.ANSWERS))

BLOCK_TOKENS = 1 << 19
_BLOCK_ROWS, _ROWS_WITHOUT_TOKENS = 1 << 13, 1 << 10
PROGRESS_DELAY = 2.0  # seconds before a pass over the data shows its progress bar


@dataclass(frozen=True)
class Column:
    """Row `i` is `values[offsets[i] : offsets[i + 1]]`. `holes` lists the rows that are, or hold, `None`."""

    values: Array
    offsets: Array
    holes: Array

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def row_of(self, index: Any) -> Any:
        """The row that holds `values[index]`."""
        return np.searchsorted(self.offsets, index, side="right") - 1

    def positions(self) -> Array:
        """Each value's index within its row."""
        positions: Array = np.arange(len(self.values)) - np.repeat(self.offsets[:-1], self.lengths)
        return positions

    def cut(self, to: Cut) -> Column:
        if self.lengths.max(initial=0) <= to.length:
            return self
        places = np.repeat(self.lengths - 1, self.lengths) - self.positions() if to.keeps_end else self.positions()
        offsets = np.append(0, np.cumsum(np.minimum(self.lengths, to.length)))
        return Column(self.values[places < to.length], offsets, self.holes)


@dataclass(frozen=True)
class Block:
    """Rows that are read together.

    Attributes:
        first: How many rows were read before.
        cells: Any Arrow arrays.
        moved: Each row's number in its dataset, where they are read in another order.
    """

    first: int
    columns: dict[str, Column]
    cells: dict[str, Any] = field(default_factory=dict)
    moved: Array | None = None

    def numbered(self, rows: Array) -> Array:
        """The numbers that these rows of the block have in their dataset."""
        return self.first + rows if self.moved is None else self.moved[rows]

    @property
    def size(self) -> int:
        return next((len(each.lengths) for each in self.columns.values()), None) or len(next(iter(self.cells.values())))

    def numbers(self, name: str) -> Array | None:
        """The cells of the column `name`, if each is one number. A missing one reads as `IGNORED`."""
        cells = self.cells.get(name)
        if cells is None or not (pa.types.is_primitive(cells.type) and cells.type != pa.null()):
            return None
        kind = pa.float64() if pa.types.is_floating(cells.type) else pa.int64()
        return np.asarray(cells.cast(kind).fill_null(IGNORED))

    @property
    def ids(self) -> Column:
        return self.columns["input_ids"]

    def only(self, names: Iterable[str]) -> Block:
        kept = {name: self.columns[name] for name in ("input_ids", *names) if name in self.columns}
        return replace(self, columns=kept)

    def cut(self, to: Cut | None) -> Block:
        """As a collator that truncates passes it on."""
        columns = {name: each.cut(to) if to and name in PER_TOKEN else each for name, each in self.columns.items()}
        return replace(self, columns=columns)

    def beside(self, name: str) -> Array | None:
        """The values of the column `name`, if it has exactly one for each token."""
        column = self.columns.get(name)
        return column.values if column is not None and np.array_equal(column.offsets, self.ids.offsets) else None


def sums(values: Array, offsets: Array) -> Array:
    """The sum of each span of `values` between two neighbouring `offsets`, of which the last is `len(values)`."""
    filled = np.diff(offsets) > 0
    totals = np.zeros(len(filled), np.int64)
    if filled.any():
        totals[filled] = np.add.reduceat(values, offsets[:-1][filled], dtype=np.int64)
    return totals


class Table:
    """The integer list columns of a `Dataset`, or of a sequence of rows (mappings, or plain lists of token ids).

    Attributes:
        names: All the columns.
        types: The dtype of each column of `KNOWN` that is there as a flat list of integers.
    """

    def __init__(self, data: Any) -> None:
        self._data = data
        self._order = row_order(data) if isinstance(data, Dataset) else None
        self._moved: Array | None = None
        if isinstance(data, Dataset):
            schema = data.data.schema
            self.names = set(schema.names)
            found = {name: _dtype(schema.field(name).type) for name in KNOWN if name in schema.names}
        else:
            sample = [_fields(row) for row in data[:16]] or [{"input_ids": []}]
            self.names = {name for name in sample[0] if isinstance(name, str)}
            found = {name: np.dtype(np.int64) for name in KNOWN if name in sample[0] and _holds_integers(sample, name)}
        self.types: dict[str, np.dtype[Any]] = {name: dtype for name, dtype in found.items() if dtype is not None}
        self._lead = next((name for name in _LEADING if name in self.types), "input_ids")

    def __len__(self) -> int:
        return len(self._data)

    def unshuffled(self) -> Table:
        """The same rows in the order in which they are stored, which is many times as quick to read."""
        table = copy.copy(self)
        if self._order is not None:
            table._moved = np.argsort(self._order)
            table._order = self._order[table._moved]
        return table

    def share(self, rank: int, world: int) -> range:
        return range(len(self) * rank // world, len(self) * (rank + 1) // world)

    def bytes_in(self, names: Iterable[str]) -> int:
        """About how large these columns are, leaving out those of tokens."""
        others = [name for name in names if name not in self.types]
        if isinstance(self._data, Dataset):
            stored = self._data.data
            return sum(int(stored.column(name).nbytes) for name in others) * len(self) // len(stored)
        return sum(int(_gather(self._data[:1], name).nbytes) for name in others) * len(self)

    def lengths(self) -> Array:
        """The number of tokens in each row, without reading one."""
        if not isinstance(self._data, Dataset):
            cells = (_fields(row).get(self._lead) for row in self._data)
            with step_aside_on_error(f"some rows' {self._lead} is no list"):
                return np.fromiter((0 if cell is None else len(cell) for cell in cells), np.int64, len(self))
        stored = _lengths(self._data.data.column(self._lead))
        return stored if self._order is None else stored[self._order]

    def blocks(
        self, names: Iterable[str], rows: range | None = None, task: str | None = None, cells: Iterable[str] = ()
    ) -> Iterator[Block]:
        """`input_ids` and those of `names` and `cells` that exist. With a `task`, a long pass shows a progress bar."""
        rows = range(len(self)) if rows is None else rows
        wanted = [name for name in dict.fromkeys(("input_ids", *names)) if name in self.types]
        others = [name for name in dict.fromkeys(cells) if name in self.names and name not in wanted]
        with tqdm(total=len(rows), desc=task, unit=" rows", delay=PROGRESS_DELAY, disable=task is None) as bar:
            for start, stop in self._spans(rows):
                for arrays in self._read(wanted + others, start, stop):
                    columns = {name: _column(arrays[name], self.types[name]) for name in wanted}
                    block = Block(start, columns, {name: arrays[name] for name in others})
                    yield block if self._moved is None else replace(block, moved=self._moved[start:][: block.size])
                    start += block.size
                    bar.update(block.size)

    def block(self, names: Iterable[str], rows: range | None = None) -> Block:
        """A few rows in one block."""
        rows = range(len(self)) if rows is None else rows
        wanted = [name for name in dict.fromkeys(("input_ids", *names)) if name in self.types]
        (arrays,) = self._read(wanted, rows.start, rows.stop, whole=True)
        return Block(rows.start, {name: _column(arrays[name], self.types[name]) for name in wanted})

    def _spans(self, rows: range) -> Iterator[tuple[int, int]]:
        if not rows or self._lead not in self.types:
            yield from pairwise([*rows[::_ROWS_WITHOUT_TOKENS], rows.stop])
            return
        ends = np.cumsum(self.lengths()[rows.start : rows.stop])
        by_tokens = np.searchsorted(ends, np.arange(BLOCK_TOKENS, ends[-1], BLOCK_TOKENS))
        del ends
        edges = (np.unique([*by_tokens, *range(0, len(rows), _BLOCK_ROWS), len(rows)]) + rows.start).tolist()
        yield from pairwise(edges)

    def _read(self, names: list[str], start: int, stop: int, whole: bool = False) -> list[dict[str, Any]]:
        if not isinstance(self._data, Dataset):
            return [{name: _gather(self._data[start:stop], name) for name in names}]
        stored = self._data.data
        order = np.arange(start, stop) if self._order is None else self._order[start:stop]
        low, span = int(order.min()), int(np.ptp(order)) + 1
        if span > 4 * len(order):
            table = stored.fast_gather(order).select(names)
        else:
            table = stored.fast_slice(low, span).select(names)
            if (np.diff(order) != 1).any():
                table = table.take(order - low)
        # Chunks of a useful size are read in place; joining them would copy every token.
        if whole or table.column(0).num_chunks > 8:
            table = table.combine_chunks()
        return [dict(zip(names, batch.columns, strict=True)) for batch in table.to_batches() if len(batch)]


def _fields(row: Any) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    return {"input_ids": row} if isinstance(row, list | tuple) or hasattr(row, "__array__") else {}


def _holds_integers(rows: list[Mapping[str, Any]], name: str) -> bool:
    cell = next((row[name] for row in rows if row.get(name) is not None), None)
    if not isinstance(cell, list | tuple) and not getattr(cell, "ndim", 0):
        return False
    return _dtype(_gather([{name: cell[:8]}], name).type) is not None  # type: ignore[index]


def _gather(rows: Any, name: str) -> Any:
    cells = [_fields(row).get(name) for row in rows]
    with step_aside_on_error(f"the rows' values for {name} do not form a column"):
        return pa.array([_cell(cell) if hasattr(cell, "__array__") else cell for cell in cells])


def _cell(cell: Any) -> Any:
    array = np.asarray(cell.cpu() if hasattr(cell, "cpu") else cell)
    if array.ndim == 1 and (array.dtype.kind in "iub" or not array.size):
        return array.astype(np.int64, copy=False)
    return array.tolist()


def _dtype(kind: Any) -> np.dtype[Any] | None:
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)):
        return None
    if pa.types.is_signed_integer(kind.value_type):
        return np.dtype(f"i{kind.value_type.byte_width}")
    widened = pa.types.is_integer, pa.types.is_boolean, pa.types.is_null
    return np.dtype(np.int64) if any(test(kind.value_type) for test in widened) else None


def _lengths(array: Any) -> Array:
    lengths = pc.list_value_length(array)
    return np.asarray(lengths.fill_null(0) if lengths.null_count else lengths, dtype=np.int64)


def _column(array: Any, dtype: np.dtype[Any]) -> Column:
    if isinstance(array, pa.ListArray | pa.LargeListArray) and array.type.value_type == pa.from_numpy_dtype(dtype):
        edges = array.offsets.to_numpy().astype(np.int64) if not array.null_count else None
        if edges is not None and not (values := array.values[edges[0] : edges[-1]]).null_count:
            return Column(values.to_numpy(), edges - edges[0], edges[:0])
    if pa.types.is_null(array.type):
        array = array.cast(pa.list_(pa.int64()))
    offsets = np.concatenate(([0], np.cumsum(_lengths(array))))
    flat = array.flatten().cast(pa.from_numpy_dtype(dtype))
    holes = np.empty(0, np.int64)
    if array.null_count or flat.null_count:
        inside = np.searchsorted(offsets, np.flatnonzero(np.asarray(flat.is_null())), side="right") - 1
        holes = np.union1d(np.flatnonzero(np.asarray(array.is_null())), inside)
        flat = flat.fill_null(-1)
    return Column(flat.to_numpy(), offsets, holes)
