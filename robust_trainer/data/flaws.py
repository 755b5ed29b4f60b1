"""Finds rows that the model cannot train on as they are stored, a block at a time, and builds `malformed_row`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..incidents import Incident, finding
from . import origins
from .documents import marked_pieces
from .expectations import Expectations
from .table import IGNORED, MASKS, PER_TOKEN, Array, Block, Column, span_sums

_ALIGN = "Give it one value for each token."
_CUT = "If max_length cut a row that was packed already, raise it or set it to None."


class Flaw(NamedTuple):
    """One kind of fault in one column.

    Attributes:
        rows: The rows that have it.
        problem: What is wrong with the first of them, as a phrase that follows the column's name.
        provable: Whether such a row is certain to break the run. If not, it draws only a warning.
        values: Those that are out of range.
    """

    column: str
    kind: str
    rows: Array
    problem: str
    remedy: str
    provable: bool = True
    values: Array | None = None


@dataclass(frozen=True)
class RowRules:
    """What the rows of one dataset are held to. `model_columns` names the columns that the model sees."""

    expected: Expectations
    model_columns: frozenset[str]

    @property
    def columns(self) -> frozenset[str]:
        """The columns to read. Boundaries that the collator drops are still a claim about the row."""
        if self.expected.causal:
            return self.model_columns | {"seq_lengths", "position_ids"}
        return self.model_columns

    def flaws(self, block: Block) -> Iterator[Flaw]:
        """The flaws in a block, with the numbers that its rows have in their dataset."""
        for flaw in (*self._shapes(block), *self._ranges(block), *self._boundaries(block)):
            provable = (
                flaw.provable and self.expected.certain and flaw.column in self.model_columns & self.expected.named
            )
            yield flaw._replace(rows=block.numbered(flaw.rows), provable=provable)

    def _shapes(self, block: Block) -> Iterator[Flaw]:
        tokens = block.ids.lengths
        labels_are_tokens = self.expected.causal and self.expected.upstream_loss
        for name, column in block.columns.items():
            if name not in self.model_columns or (name == "labels" and not labels_are_tokens):
                continue
            if len(column.null_rows):
                yield _flaw(
                    name, "none", column.null_rows, "is None, or holds None", "Fill it in, or filter the row out."
                )
            elif name in PER_TOKEN and len(rows := np.flatnonzero(column.lengths != tokens)):
                problem = f"has {column.lengths[rows[0]]} values for {tokens[rows[0]]} tokens"
                yield _flaw(name, "length", rows, problem, _ALIGN)

    def _ranges(self, block: Block) -> Iterator[Flaw]:
        expected = self.expected
        labels = block.columns.get("labels")
        if flaw := outside_the_vocabulary("input_ids", block.ids, expected.vocabulary):
            yield flaw
        if labels is None or expected.classes is None or expected.target == "class" or len(labels.null_rows):
            return
        outside = out_of_range("labels", labels.values, expected.classes)
        if len(outside) and expected.causal:
            outside = outside[self._in_the_loss(block, labels)[outside]]
        if len(outside):
            yield _range_flaw("labels", labels, outside, expected.classes, expected.labels_are_classes)

    def _in_the_loss(self, block: Block, labels: Column) -> Array:
        """Which labels the loss reads: not the first of a row or a packed document, nor those under a mask."""
        read = np.ones(len(labels.values) + 1, bool)
        read[labels.offsets] = False
        if block.per_token("labels") is not None:
            for name in self.model_columns & set(MASKS):
                if (mask := block.per_token(name)) is not None:
                    read[:-1] &= mask != 0
            if "seq_lengths" in self.model_columns & block.columns.keys():
                read[np.cumsum(marked_pieces(block).lengths).clip(0, len(labels.values))] = False
        return read

    def _boundaries(self, block: Block) -> Iterator[Flaw]:
        if not self.expected.causal:
            return
        sizes = block.columns.get("seq_lengths")
        if sizes is None:
            flaw = self._flaw_of_positions(block)
        elif len(sizes.null_rows):
            return
        else:
            flaw = _flaw_of_lengths(block, sizes) or self._positions_against_lengths(block)
        if flaw:
            yield flaw

    def _positions_against_lengths(self, block: Block) -> Flaw | None:
        positions = block.per_token("position_ids")
        if positions is None:
            if "position_ids" not in block.columns or "position_ids" in self.model_columns:  # then `_shapes` reports it
                return None
            rows = np.flatnonzero(block.columns["position_ids"].lengths != block.ids.lengths)
            return _flaw("position_ids", "length", rows, "is not as long as the row", _ALIGN)
        lengths = marked_pieces(block).lengths
        implied = np.arange(len(positions)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        bad = np.flatnonzero((positions != implied) & _attended(block))
        if not len(bad):
            return None
        problem = f"holds {positions[bad[0]]} where seq_lengths implies {implied[bad[0]]}"
        remedy = "Count from 0 within each document of seq_lengths."
        return _flaw("position_ids", "disagree", block.ids.row_of(bad), problem, remedy)

    def _flaw_of_positions(self, block: Block) -> Flaw | None:
        """Positions may skip ahead, as long-context recipes make them. A step back must begin a document."""
        positions = block.per_token("position_ids")
        if positions is None or "position_ids" not in self.model_columns or not len(positions):
            return None
        ids = block.ids
        attended = _attended(block)
        bad = np.flatnonzero((positions < 0) & attended)
        if len(bad):
            remedy = "Count from 0 within each document."
            return _flaw("position_ids", "sign", ids.row_of(bad), f"holds {positions[bad[0]]}", remedy)

        back = 1 + np.flatnonzero((np.diff(positions) <= 0) & (positions[1:] != 0) & attended[1:] & attended[:-1])
        if (labels := block.per_token("labels")) is not None:
            back = back[labels[back] != IGNORED]
        row_starts = ids.offsets[ids.row_of(back)]
        bad = back[(back != row_starts) & (positions[back] != positions[row_starts])]
        if not len(bad):
            return None
        problem = f"goes from {positions[bad[0] - 1]} to {positions[bad[0]]}"
        remedy = "Count up within a document, and restart at 0 with the next."
        return _flaw("position_ids", "step", ids.row_of(bad), problem, remedy)._replace(provable=False)


def _flaw_of_lengths(block: Block, sizes: Column) -> Flaw | None:
    bad = np.flatnonzero(sizes.values <= 0)
    if len(bad):
        problem = f"holds {sizes.values[bad[0]]}, but each length must be 1 or more"
        return _flaw("seq_lengths", "sign", sizes.row_of(bad), problem, "Drop empty documents before packing.")
    tokens = block.ids.lengths
    totals = span_sums(sizes.values, sizes.offsets)
    rows = np.flatnonzero(totals != tokens)
    if not len(rows):
        return None
    problem = f"adds up to {totals[rows[0]]}, but the row has {tokens[rows[0]]} tokens"
    remedy = "It must cover the row, padding included."
    if totals[rows[0]] > tokens[rows[0]]:
        remedy = _CUT
    return _flaw("seq_lengths", "sum", rows, problem, remedy)


def _attended(block: Block) -> Array:
    mask = block.per_token("attention_mask")
    if mask is None:
        return np.ones(len(block.ids.values), bool)
    return np.not_equal(mask, 0)


def _flaw(column: str, kind: str, rows: Array, problem: str, remedy: str) -> Flaw:
    return Flaw(column=column, kind=kind, rows=np.unique(rows), problem=problem, remedy=remedy)


def _range_flaw(name: str, column: Column, outside: Array, limit: int, is_class: bool = False) -> Flaw:
    values = column.values[outside]
    flaw = _flaw(name, "range", column.row_of(outside), *range_problem(int(values[0]), limit, is_class))
    return flaw._replace(values=np.unique(values))


def out_of_range(name: str, values: Array, limit: int) -> Array:
    """The indices of the token ids or labels that a model with `limit` tokens does not have."""
    outside = (values < 0) | (values >= limit)
    if name == "labels":
        outside &= values != IGNORED
    return np.flatnonzero(outside)


def range_problem(value: int, limit: int, is_class: bool = False) -> tuple[str, str]:
    """What is wrong with this token or class, and the remedy."""
    kind = "classes" if is_class else "tokens"
    problem = f"holds {value}, but the model's {kind} are 0 to {limit - 1}"
    if is_class and value < 0:
        return problem, (
            f"Filter out rows that have no label, or give them {IGNORED}, which takes them out of the loss. "
            "If no row has one, as in many test splits, use another split."
        )
    if is_class:
        return problem, f"Number the classes from 0, or load the model with num_labels={value + 1} or more."
    if value < 0:
        return problem, f"Only labels may be negative, and only {IGNORED}, which takes a token out of the loss."
    return (
        problem,
        "Use the model's own tokenizer. If you added tokens, call model.resize_token_embeddings(len(tokenizer)).",
    )


def outside_the_vocabulary(name: str, column: Column, limit: int | None) -> Flaw | None:
    """The flaw of a column of token ids that a model with `limit` tokens does not all have."""
    if limit is None or len(column.null_rows):
        return None
    outside = out_of_range(name, column.values, limit)
    if not len(outside):
        return None
    return _range_flaw(name, column, outside, limit)


def merged(flaws: Iterable[Flaw]) -> list[Flaw]:
    """One flaw for each column and kind. The first of its rows is the one that it describes."""
    kinds: dict[tuple[str, str], list[Flaw]] = {}
    for flaw in flaws:
        kinds.setdefault((flaw.column, flaw.kind), []).append(flaw)
    result = []
    for same in kinds.values():
        joined = same[0]._replace(rows=np.concatenate([flaw.rows for flaw in same]))
        if joined.values is not None:
            joined = joined._replace(values=np.concatenate([flaw.values for flaw in same]))
        result.append(joined)
    return result


def malformed_row(flaw: Flaw, name: str, indices: Array | None, why_unknown: str = origins.LOST) -> Incident:
    """The finding for a flaw of the dataset of this name.

    `indices` are the user's for the rows of `flaw`. Without them, the rows are numbered as the trainer has them.
    """
    row = int(flaw.rows[0])
    if indices is not None:
        row = int(indices[0])
    others = ""
    if len(flaw.rows) > 1:
        others = f" {len(flaw.rows):,} rows have this fault."
    found = finding(
        "malformed_row",
        f"row {row} of {name} is malformed: {flaw.column} {flaw.problem}.{others}\n{flaw.remedy}",
        severity="error" if flaw.provable else "warning",
        row=row,
        column=flaw.column,
        rows=len(flaw.rows),
    )
    return origins.with_rows(found, name, indices, f"{why_unknown}; that number counts the prepared rows", named=1)


def malformed_batch(batch: Any, expected: Expectations, *names: str) -> Iterator[Incident]:
    """The findings for values of a batch's `input_ids` or `labels`, as named, that the model reads and lacks."""
    if not isinstance(batch, Mapping):
        return
    for name in names:
        limit = expected.classes if name == "labels" else expected.vocabulary
        tensor = batch.get(name)
        if limit is None or not isinstance(tensor, torch.Tensor) or tensor.is_floating_point():
            continue
        if name == "labels" and expected.causal:
            if "shift_labels" in batch:  # the loss takes those instead
                continue
            tensor = tensor[..., 1:]
        values = tensor.cpu().long().numpy().ravel()
        outside = values[out_of_range(name, values, limit)]
        if len(outside):
            value = int(outside[0])
            problem, remedy = range_problem(value, limit, is_class=name == "labels" and expected.labels_are_classes)
            message = f"a training batch is malformed: {name} {problem}.\n{remedy}"
            yield finding("malformed_row", message, severity="warning", column=name, value=value)
