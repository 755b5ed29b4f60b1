"""Reads token columns as flat arrays, a block of rows at a time.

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

from ..messages.check_skipped import step_aside_on_error
from ..upstream.datasets import row_order
from ..upstream.transformers.collation import Cut
from ..upstream.trl import batch_formats, preferences

Array = NDArray[Any]

IGNORED = batch_formats.IGNORED
MASKS = ("completion_mask", "assistant_masks")
PER_TOKEN = ("input_ids", "labels", "attention_mask", "position_ids", "token_type_ids", *MASKS)
KNOWN = (*PER_TOKEN, "seq_lengths", *preferences.COLUMNS)
_MAIN_COLUMNS = ("input_ids", *(names[0] for names in preferences.ANSWERS))  # the first present gives a row's length

BLOCK_TOKENS = 1 << 19
_BLOCK_ROWS = 1 << 13
_BLOCK_ROWS_WITHOUT_TOKENS = 1 << 10  # such rows may hold images
_SAMPLED_ROWS = 16  # of a list, to learn its columns
_SAMPLED_VALUES = 8  # of a cell, to learn its type
_WIDEST_SLICE = 4  # times the wanted rows; those that are spread wider are gathered one by one
_MOST_CHUNKS = 8
PROGRESS_DELAY = 2.0  # seconds before a pass over the data shows its progress bar


@dataclass(frozen=True)
class Column:
    """A column of integer lists: row `i` is `values[offsets[i] : offsets[i + 1]]`.

    `null_rows` lists the rows that are, or hold, `None`.
    """

    values: Array
    offsets: Array
    null_rows: Array = field(default_factory=lambda: np.empty(0, np.int64))

    @cached_property
    def lengths(self) -> Array:
        """The number of values in each row."""
        return np.diff(self.offsets)

    def row_of(self, index: Any) -> Any:
        """The row that holds `values[index]`."""
        return np.searchsorted(self.offsets, index, side="right") - 1

    def positions(self) -> Array:
        """Each value's index within its row."""
        positions: Array = np.arange(len(self.values)) - np.repeat(self.offsets[:-1], self.lengths)
        return positions

    def cut(self, to: Cut) -> Column:
        """The column with each row truncated."""
        if self.lengths.max(initial=0) <= to.length:
            return self
        places = self.positions()
        if to.keeps_end:
            places = np.repeat(self.lengths - 1, self.lengths) - places
        offsets = np.append(0, np.cumsum(np.minimum(self.lengths, to.length)))
        return Column(values=self.values[places < to.length], offsets=offsets, null_rows=self.null_rows)


@dataclass(frozen=True)
class Block:
    """Rows that are read together.

    Attributes:
        first: How many rows were read before.
        columns: The columns of integer lists.
        cells: Other columns, as Arrow arrays.
        row_numbers: Each row's number in its dataset, where they are read in another order.
    """

    first: int
    columns: dict[str, Column]
    cells: dict[str, Any] = field(default_factory=dict)
    row_numbers: Array | None = None

    def numbered(self, rows: Array) -> Array:
        """The numbers that these rows of the block have in their dataset."""
        if self.row_numbers is None:
            return self.first + rows
        return self.row_numbers[rows]

    @property
    def size(self) -> int:
        """The number of rows."""
        if self.columns:
            return len(next(iter(self.columns.values())).lengths)
        return len(next(iter(self.cells.values())))

    def scalars(self, name: str) -> Array | None:
        """The cells of the column `name`, if each is one number. A missing one reads as `IGNORED`."""
        cells = self.cells.get(name)
        if cells is None or not (pa.types.is_primitive(cells.type) and cells.type != pa.null()):
            return None
        kind = pa.float64() if pa.types.is_floating(cells.type) else pa.int64()
        return np.asarray(cells.cast(kind).fill_null(IGNORED))

    @property
    def ids(self) -> Column:
        """The column `input_ids`."""
        return self.columns["input_ids"]

    def only(self, names: Iterable[str]) -> Block:
        """The block with `input_ids` and these columns."""
        kept = {name: self.columns[name] for name in ("input_ids", *names) if name in self.columns}
        return replace(self, columns=kept)

    def cut(self, to: Cut | None) -> Block:
        """The block as a collator that truncates passes it on."""
        if to is None:
            return self
        truncated = {name: column.cut(to) for name, column in self.columns.items() if name in PER_TOKEN}
        return replace(self, columns=self.columns | truncated)

    def per_token(self, name: str) -> Array | None:
        """The values of the column `name`, if it has exactly one for each token."""
        column = self.columns.get(name)
        if column is None or not np.array_equal(column.offsets, self.ids.offsets):
            return None
        return column.values


def span_sums(values: Array, offsets: Array) -> Array:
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
        self._row_numbers: Array | None = None
        if isinstance(data, Dataset):
            schema = data.data.schema
            self.names = set(schema.names)
            found = {name: _dtype(schema.field(name).type) for name in KNOWN if name in schema.names}
        else:
            sample = [_fields(row) for row in data[:_SAMPLED_ROWS]] or [{"input_ids": []}]
            self.names = {name for name in sample[0] if isinstance(name, str)}
            found = {name: np.dtype(np.int64) for name in KNOWN if name in sample[0] and _holds_integers(sample, name)}
        self.types: dict[str, np.dtype[Any]] = {name: dtype for name, dtype in found.items() if dtype is not None}
        self._main_column = next((name for name in _MAIN_COLUMNS if name in self.types), "input_ids")

    def __len__(self) -> int:
        return len(self._data)

    def unshuffled(self) -> Table:
        """The same rows in the order in which they are stored, which is many times as quick to read."""
        table = copy.copy(self)
        if self._order is not None:
            table._row_numbers = np.argsort(self._order)
            table._order = self._order[table._row_numbers]
        return table

    def share(self, rank: int, world: int) -> range:
        """The rows that this rank reads."""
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
            cells = (_fields(row).get(self._main_column) for row in self._data)
            with step_aside_on_error(f"some rows' {self._main_column} is no list"):
                return np.fromiter((0 if cell is None else len(cell) for cell in cells), np.int64, len(self))
        stored = _lengths(self._data.data.column(self._main_column))
        if self._order is None:
            return stored
        return stored[self._order]

    def blocks(
        self, names: Iterable[str], rows: range | None = None, task: str | None = None, cells: Iterable[str] = ()
    ) -> Iterator[Block]:
        """Yields blocks with `input_ids`, and those of `names` and `cells` that exist.

        With a `task` as its title, a long pass shows a progress bar.
        """
        if rows is None:
            rows = range(len(self))
        wanted = [name for name in dict.fromkeys(("input_ids", *names)) if name in self.types]
        others = [name for name in dict.fromkeys(cells) if name in self.names and name not in wanted]
        with tqdm(total=len(rows), desc=task, unit=" rows", delay=PROGRESS_DELAY, disable=task is None) as bar:
            for start, stop in self._spans(rows):
                for arrays in self._read(wanted + others, start, stop):
                    columns = {name: _as_column(arrays[name], self.types[name]) for name in wanted}
                    block = Block(first=start, columns=columns, cells={name: arrays[name] for name in others})
                    if self._row_numbers is not None:
                        block = replace(block, row_numbers=self._row_numbers[start : start + block.size])
                    yield block
                    start += block.size
                    bar.update(block.size)

    def block(self, names: Iterable[str], rows: range | None = None) -> Block:
        """A few rows in one block."""
        if rows is None:
            rows = range(len(self))
        wanted = [name for name in dict.fromkeys(("input_ids", *names)) if name in self.types]
        (arrays,) = self._read(wanted, rows.start, rows.stop, whole=True)
        return Block(first=rows.start, columns={name: _as_column(arrays[name], self.types[name]) for name in wanted})

    def _spans(self, rows: range) -> Iterator[tuple[int, int]]:
        """Divides `rows` into spans of at most `_BLOCK_ROWS` rows and about `BLOCK_TOKENS` tokens."""
        if not rows or self._main_column not in self.types:
            yield from pairwise([*rows[::_BLOCK_ROWS_WITHOUT_TOKENS], rows.stop])
            return
        ends = np.cumsum(self.lengths()[rows.start : rows.stop])
        by_tokens = np.searchsorted(ends, np.arange(BLOCK_TOKENS, ends[-1], BLOCK_TOKENS))
        del ends  # a generator would hold it for the whole pass
        edges = (np.unique([*by_tokens, *range(0, len(rows), _BLOCK_ROWS), len(rows)]) + rows.start).tolist()
        yield from pairwise(edges)

    def _read(self, names: list[str], start: int, stop: int, whole: bool = False) -> list[dict[str, Any]]:
        """The Arrow arrays of these rows, in one or more parts. With `whole`, in one."""
        if not isinstance(self._data, Dataset):
            return [{name: _gather(self._data[start:stop], name) for name in names}]
        stored = self._data.data
        if self._order is None:
            order = np.arange(start, stop)
        else:
            order = self._order[start:stop]
        low = int(order.min())
        span = int(np.ptp(order)) + 1
        if span > _WIDEST_SLICE * len(order):
            table = stored.fast_gather(order).select(names)
        else:
            table = stored.fast_slice(low, span).select(names)
            if (np.diff(order) != 1).any():
                table = table.take(order - low)
        # Chunks of a useful size are read in place; joining them would copy every token.
        if whole or table.column(0).num_chunks > _MOST_CHUNKS:
            table = table.combine_chunks()
        return [dict(zip(names, batch.columns, strict=True)) for batch in table.to_batches() if len(batch)]


def _fields(row: Any) -> Mapping[str, Any]:
    if isinstance(row, Mapping):
        return row
    if isinstance(row, list | tuple) or hasattr(row, "__array__"):
        return {"input_ids": row}
    return {}


def _holds_integers(rows: list[Mapping[str, Any]], name: str) -> bool:
    cell: Any = next((row[name] for row in rows if row.get(name) is not None), None)
    if not isinstance(cell, list | tuple) and not getattr(cell, "ndim", 0):
        return False
    return _dtype(_gather([{name: cell[:_SAMPLED_VALUES]}], name).type) is not None


def _gather(rows: Any, name: str) -> Any:
    """One column of a list of rows, as an Arrow array."""
    cells = [_fields(row).get(name) for row in rows]
    with step_aside_on_error(f"the rows' values for {name} do not form a column"):
        return pa.array([_cell(cell) if hasattr(cell, "__array__") else cell for cell in cells])


def _cell(cell: Any) -> Any:
    if hasattr(cell, "cpu"):
        cell = cell.cpu()
    array = np.asarray(cell)
    if array.ndim == 1 and (array.dtype.kind in "iub" or not array.size):
        return array.astype(np.int64, copy=False)
    return array.tolist()


def _dtype(kind: Any) -> np.dtype[Any] | None:
    """The dtype in which an Arrow type of flat integer lists is read; `None` for any other type."""
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)):
        return None
    if pa.types.is_signed_integer(kind.value_type):
        return np.dtype(f"i{kind.value_type.byte_width}")
    widened = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_null)
    if not any(test(kind.value_type) for test in widened):
        return None
    return np.dtype(np.int64)


def _lengths(array: Any) -> Array:
    lengths = pc.list_value_length(array)
    if lengths.null_count:
        lengths = lengths.fill_null(0)
    return np.asarray(lengths, dtype=np.int64)


def _as_column(array: Any, dtype: np.dtype[Any]) -> Column:
    """Converts an Arrow array of lists, without a copy if it has that dtype and no `None`."""
    is_list = isinstance(array, pa.ListArray | pa.LargeListArray)
    if is_list and array.type.value_type == pa.from_numpy_dtype(dtype) and not array.null_count:
        edges = array.offsets.to_numpy().astype(np.int64)
        values = array.values[edges[0] : edges[-1]]
        if not values.null_count:
            return Column(values=values.to_numpy(), offsets=edges - edges[0])
    if pa.types.is_null(array.type):
        array = array.cast(pa.list_(pa.int64()))
    offsets = np.concatenate(([0], np.cumsum(_lengths(array))))
    flat = array.flatten().cast(pa.from_numpy_dtype(dtype))
    null_rows = np.empty(0, np.int64)
    if array.null_count or flat.null_count:
        inside = np.searchsorted(offsets, np.flatnonzero(np.asarray(flat.is_null())), side="right") - 1
        null_rows = np.union1d(np.flatnonzero(np.asarray(array.is_null())), inside)
        flat = flat.fill_null(-1)
    return Column(values=flat.to_numpy(), offsets=offsets, null_rows=null_rows)
