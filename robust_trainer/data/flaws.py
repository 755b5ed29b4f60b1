"""Finds rows that the model cannot train on as they are stored, a block at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..incidents import Incident, finding
from . import origins
from .documents import marked
from .expectations import Expectations
from .table import IGNORED, MASKS, PER_TOKEN, Array, Block, Column, sums

_ALIGN = "Give it one value for each token."
_CUT = "If max_length cut a row that was packed already, raise it or set it to None."


class Flaw(NamedTuple):
    """One kind of fault in one column: the rows that have it, and the problem of the first."""

    column: str
    kind: str
    rows: Array
    problem: str
    remedy: str
    provable: bool = True
    values: Array | None = None  # those that are out of range


@dataclass(frozen=True)
class RowRules:
    """What the rows of one dataset are held to. `reaching` names the columns that the model sees."""

    expected: Expectations
    reaching: frozenset[str]

    @property
    def columns(self) -> frozenset[str]:
        # Boundaries that the collator drops are still a claim about the row.
        return self.reaching | {"seq_lengths", "position_ids"} if self.expected.causal else self.reaching

    def flaws(self, block: Block) -> Iterator[Flaw]:
        for flaw in (*self._shapes(block), *self._ranges(block), *self._boundaries(block)):
            provable = flaw.provable and self.expected.certain and flaw.column in self.reaching & self.expected.named
            yield flaw._replace(rows=block.numbered(flaw.rows), provable=provable)

    def _shapes(self, block: Block) -> Iterator[Flaw]:
        tokens, labels_are_tokens = block.ids.lengths, self.expected.causal and self.expected.upstream_loss
        for name, column in block.columns.items():
            if name not in self.reaching or (name == "labels" and not labels_are_tokens):
                continue
            if len(column.holes):
                yield _flaw(name, "none", column.holes, "is None, or holds None", "Fill it in, or filter the row out.")
            elif name in PER_TOKEN and len(rows := np.flatnonzero(column.lengths != tokens)):
                problem = f"has {column.lengths[rows[0]]} values for {tokens[rows[0]]} tokens"
                yield _flaw(name, "length", rows, problem, _ALIGN)

    def _ranges(self, block: Block) -> Iterator[Flaw]:
        expected, labels = self.expected, block.columns.get("labels")
        if flaw := outside_the_vocabulary("input_ids", block.ids, expected.vocabulary):
            yield flaw
        if labels is None or expected.classes is None or expected.target == "class" or len(labels.holes):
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
        if block.beside("labels") is not None:
            for name in self.reaching & set(MASKS):
                if (mask := block.beside(name)) is not None:
                    read[:-1] &= mask != 0
            if "seq_lengths" in self.reaching & block.columns.keys():
                read[np.cumsum(marked(block).lengths).clip(0, len(labels.values))] = False
        return read

    def _boundaries(self, block: Block) -> Iterator[Flaw]:
        if not self.expected.causal:
            return
        tokens, sizes = block.ids.lengths, block.columns.get("seq_lengths")
        if sizes is not None and len(sizes.holes):
            return
        if sizes is None:
            yield from self._steps(block)
        elif len(bad := np.flatnonzero(sizes.values <= 0)):
            problem = f"holds {sizes.values[bad[0]]}, but each length must be 1 or more"
            yield _flaw("seq_lengths", "sign", sizes.row_of(bad), problem, "Drop empty documents before packing.")
        elif len(rows := np.flatnonzero((totals := sums(sizes.values, sizes.offsets)) != tokens)):
            problem = f"adds up to {totals[rows[0]]}, but the row has {tokens[rows[0]]} tokens"
            remedy = _CUT if totals[rows[0]] > tokens[rows[0]] else "It must cover the row, padding included."
            yield _flaw("seq_lengths", "sum", rows, problem, remedy)
        elif (positions := block.beside("position_ids")) is not None:
            lengths = marked(block).lengths
            counted = np.arange(len(positions)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
            if len(bad := np.flatnonzero((positions != counted) & _attended(block))):
                problem = f"holds {positions[bad[0]]} where seq_lengths implies {counted[bad[0]]}"
                remedy = "Count from 0 within each document of seq_lengths."
                yield _flaw("position_ids", "disagree", block.ids.row_of(bad), problem, remedy)
        elif "position_ids" in block.columns and "position_ids" not in self.reaching:
            rows = np.flatnonzero(block.columns["position_ids"].lengths != tokens)
            yield _flaw("position_ids", "length", rows, "is not as long as the row", _ALIGN)

    def _steps(self, block: Block) -> Iterator[Flaw]:
        """Positions may skip ahead, as long-context recipes make them. A step back must begin a document."""
        positions = block.beside("position_ids")
        if positions is None or "position_ids" not in self.reaching or not len(positions):
            return
        ids, attended = block.ids, _attended(block)
        if len(bad := np.flatnonzero((positions < 0) & attended)):
            remedy = "Count from 0 within each document."
            yield _flaw("position_ids", "sign", ids.row_of(bad), f"holds {positions[bad[0]]}", remedy)
            return
        back = 1 + np.flatnonzero((np.diff(positions) <= 0) & (positions[1:] != 0) & attended[1:] & attended[:-1])
        firsts = ids.offsets[ids.row_of(back)]
        if (labels := block.beside("labels")) is not None:
            back, firsts = back[labels[back] != IGNORED], firsts[labels[back] != IGNORED]
        if len(bad := back[(back != firsts) & (positions[back] != positions[firsts])]):
            problem = f"goes from {positions[bad[0] - 1]} to {positions[bad[0]]}"
            remedy = "Count up within a document, and restart at 0 with the next."
            yield _flaw("position_ids", "step", ids.row_of(bad), problem, remedy)._replace(provable=False)


def _attended(block: Block) -> Array:
    mask = block.beside("attention_mask")
    return np.ones(len(block.ids.values), bool) if mask is None else np.not_equal(mask, 0)


def _flaw(column: str, kind: str, rows: Array, problem: str, remedy: str) -> Flaw:
    return Flaw(column, kind, np.unique(rows), problem, remedy)


def _range_flaw(name: str, column: Column, outside: Array, limit: int, is_class: bool = False) -> Flaw:
    values = column.values[outside]
    flaw = _flaw(name, "range", column.row_of(outside), *range_problem(int(values[0]), limit, is_class))
    return flaw._replace(values=np.unique(values))


def out_of_range(name: str, values: Array, limit: int) -> Array:
    """The indices of the token ids or labels that a model with `limit` tokens does not have."""
    outside = (values < 0) | (values >= limit)
    return np.flatnonzero(outside & (values != IGNORED) if name == "labels" else outside)


def range_problem(value: int, limit: int, is_class: bool = False) -> tuple[str, str]:
    """What is wrong with this token or class, and the remedy."""
    problem = f"holds {value}, but the model's {'classes' if is_class else 'tokens'} are 0 to {limit - 1}"
    if is_class and value < 0:
        return problem, f"Filter out rows that have no label, or give them {IGNORED}, which takes them out of the loss."
    if is_class:
        return problem, f"Number the classes from 0, or load the model with num_labels={value + 1} or more."
    if value < 0:
        return problem, f"Only labels may be negative, and only {IGNORED}, which takes a token out of the loss."
    return problem, "Use the model's own tokenizer, or call model.resize_token_embeddings(len(tokenizer))."


def outside_the_vocabulary(name: str, column: Column, limit: int | None) -> Flaw | None:
    if limit is None or len(column.holes) or not len(outside := out_of_range(name, column.values, limit)):
        return None
    return _range_flaw(name, column, outside, limit)


def merged(flaws: Iterable[Flaw]) -> list[Flaw]:
    """One flaw for each column and kind. The first of its rows is the one that it describes."""
    kinds: dict[tuple[str, str], list[Flaw]] = {}
    for flaw in flaws:
        kinds.setdefault((flaw.column, flaw.kind), []).append(flaw)
    return [
        same[0]._replace(
            rows=np.concatenate([each.rows for each in same]),
            values=None if same[0].values is None else np.concatenate([each.values for each in same]),
        )
        for same in kinds.values()
    ]


def malformed_row(flaw: Flaw, name: str, indices: Array | None, why_unknown: str = origins.LOST) -> Incident:
    """`indices` are the user's for the rows of `flaw`. Without them, the rows are numbered as the trainer has them."""
    row = int((flaw.rows if indices is None else indices)[0])
    others = f" {len(flaw.rows):,} rows have this fault." if len(flaw.rows) > 1 else ""
    found = finding(
        "malformed_row",
        f"row {row} of {name} is malformed: {flaw.column} {flaw.problem}.{others}\n{flaw.remedy}",
        severity="error" if flaw.provable else "warning",
        row=row,
        column=flaw.column,
        rows=len(flaw.rows),
    )
    return origins.with_rows(found, name, indices, f"{why_unknown}; that number counts the prepared rows")
