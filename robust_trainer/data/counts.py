"""Counts of rows, tokens and labels, which add up over blocks and over ranks.

Counts of what is left of preference rows after `max_length`, which add up over blocks and over ranks.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from ..upstream.trl.preferences import Pairing
from .documents import Pieces, fingerprints, marked
from .table import IGNORED, Array, Block, Column, sums

TOLERATED_LOSS = 0.05
_T = TypeVar("_T")


@dataclass
class Counts:
    """The counts of one dataset.

    Attributes:
        predicted_tokens: Supervised tokens other than the first of a row, which nothing predicts.
        supervised_documents: Rows, or packed documents, that have a supervised token.
        orphaned_tokens: Supervised tokens that a split at the limit parts from their prompt.
        lengths: How many rows have each length.
        classes: How many rows have each class label.
        idle, long: The rows that have nothing supervised, and those over the limit, as an array for each block.
    """

    rows: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    eos_tokens: int = 0
    predicted_tokens: int = 0
    supervised_documents: int = 0
    orphaned_tokens: int = 0
    lengths: Counter[int] = field(default_factory=Counter)
    classes: Counter[int] = field(default_factory=Counter)
    idle: list[Array] = field(default_factory=list)
    long: list[Array] = field(default_factory=list)

    def summary(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("rows", "tokens", "supervised_tokens", "eos_tokens")}


def length_that_keeps(lengths: Counter[int], share: float) -> int:
    """The least `max_length` that leaves this share of the rows whole."""
    kept, rows = 0, lengths.total()
    for length in sorted(lengths):
        kept += lengths[length]
        if kept >= share * rows:
            return length
    return 0


def total(parts: Iterable[_T], kind: Callable[[], _T]) -> _T:
    """Adds up each field of these dataclasses."""
    result = kind()
    for each in parts:
        for name, value in vars(each).items():
            vars(result)[name] += value
    return result


def supervised(block: Block) -> Array:
    """Whether each token is in the loss, by the labels and loss masks that the block holds."""
    flags = np.ones(len(block.ids.values), bool)
    for name in block.columns.keys() - {"input_ids", "seq_lengths"}:
        if (values := block.beside(name)) is not None:
            flags &= values != (IGNORED if name == "labels" else 0)
    return flags


def count_tokens(block: Block, eos_token_id: int | None = None, limit: int | None = None) -> Counts:
    """The counts of a block that holds the labels and masks that apply, and `seq_lengths` if that does."""
    ids, flags = block.ids, supervised(block)
    edges = np.append(0, np.cumsum(marked(block).lengths)) if "seq_lengths" in block.columns else ids.offsets
    if edges[-1] != len(flags) or (np.diff(edges) < 0).any():
        edges = ids.offsets
    labelled, by_document = int(np.count_nonzero(flags)), sums(flags, edges)
    by_row = by_document if edges is ids.offsets else sums(flags, ids.offsets)
    long = np.flatnonzero(ids.lengths > limit) if limit else ids.lengths[:0]
    ahead = np.append(0, np.cumsum(flags)) if len(long) else ids.offsets
    before_limit = ahead[ids.offsets[long] + (limit or 0)] - ahead[ids.offsets[long]]
    return Counts(
        rows=len(ids.lengths),
        tokens=len(flags),
        supervised_tokens=labelled,
        eos_tokens=0 if eos_token_id is None else int(np.count_nonzero(ids.values == eos_token_id)),
        predicted_tokens=labelled - int(np.count_nonzero(flags[ids.offsets[:-1][ids.lengths > 0]])),
        supervised_documents=int(np.count_nonzero(by_document)),
        orphaned_tokens=int((by_row[long] - before_limit)[before_limit < (limit or 0) - 1].sum()),
        lengths=Counter(ids.lengths.tolist()),
        idle=[block.numbered(np.flatnonzero(by_row == 0))],
        long=[block.numbered(long)],
    )


def count_targets(block: Block, column: str) -> Counts:
    """The counts for a model that is not causal, whose labels are a sequence of their own or one class a row."""
    lengths = block.ids.lengths if "input_ids" in block.columns else np.zeros(block.size, np.int64)
    labels, classes = block.columns.get(column), block.numbers(column)
    if labels is not None:
        by_row = sums(labels.values != IGNORED, labels.offsets)
    else:
        by_row = np.ones(block.size, bool) if classes is None else classes != IGNORED
    return Counts(
        rows=block.size,
        tokens=int(lengths.sum()),
        supervised_tokens=int(by_row.sum()),
        predicted_tokens=int(by_row.sum()),
        supervised_documents=int(np.count_nonzero(by_row)),
        classes=Counter(classes.tolist() if classes is not None and classes.dtype.kind == "i" else ()),
        idle=[block.numbered(np.flatnonzero(by_row == 0))],
    )


_IDS = {"input_ids": np.dtype(np.int64)}


@dataclass
class PairCounts:
    """The lists hold row numbers, an array for each block.

    Attributes:
        supervised: Tokens of the answers; `kept` are those that reach the loss.
        lengths: How many rows need each `max_length` to stay whole.
        lost: Rows of which no answer token is left.
        cut: Rows that have lost a part of an answer.
        beheaded: Rows that have lost a part of the prompt.
        capped: Rows that were cut while they were tokenized, by the argument that did it.
        identical: Rows whose two answers are the same, as far as they are left.
    """

    rows: int = 0
    tokens: int = 0
    supervised: int = 0
    kept_tokens: int = 0
    kept: int = 0
    lengths: Counter[int] = field(default_factory=Counter)
    lost: list[Array] = field(default_factory=list)
    cut: list[Array] = field(default_factory=list)
    beheaded: list[Array] = field(default_factory=list)
    capped: list[tuple[str, Array]] = field(default_factory=list)
    identical: list[Array] = field(default_factory=list)


def count_pairs(block: Block, pairing: Pairing) -> PairCounts:
    answers = [block.columns[name] for name in pairing.answers]
    whole = np.stack([each.lengths for each in answers])
    prompt = block.columns[pairing.prompt].lengths if pairing.prompt else np.zeros(block.size, np.int64)
    needed = prompt + whole.max(0)
    limit, kept_prompt = pairing.limit or int(needed.max()), prompt + 0 * whole
    if pairing.kept:
        labels = block.columns[pairing.kept]
        kept = np.minimum(whole, sums(labels.values != IGNORED, labels.offsets))
    elif pairing.drops:
        kept = whole * (needed <= limit)
    elif pairing.keeps_end:
        kept = np.minimum(whole, limit)
        kept_prompt = np.minimum(prompt, limit - kept)
    else:
        kept = np.clip(limit - prompt, 0, whole)
    is_lost = (kept == 0).all(0) & (whole > 0).any(0)

    def rows(flags: Array) -> Array:
        return block.numbered(np.flatnonzero(flags))

    def at_limit(name: str, length: int) -> Array:
        return np.isin(block.columns[name].lengths, (length, length + 1))  # a start token may be added after the cut

    return PairCounts(
        rows=block.size,
        tokens=int((prompt + whole).sum()),
        supervised=int(whole.sum()),
        kept_tokens=int(((kept_prompt + kept) * ~is_lost).sum()),
        kept=int(kept.sum()),
        lengths=Counter(needed.tolist()),
        lost=[rows(is_lost)],
        cut=[rows((kept < whole).any(0) & ~is_lost)],
        beheaded=[rows((kept_prompt < prompt).any(0))],
        capped=[(argument, rows(at_limit(name, at))) for (argument, name), at in pairing.earlier_limits.items()],
        identical=[block.numbered(_identical(answers, kept, ~is_lost, pairing.keeps_end))] if answers[1:] else [],
    )


def _identical(answers: list[Column], kept: Array, among: Array, keeps_end: bool) -> Array:
    rows = np.flatnonzero(among & (kept[0] == kept[1]))
    starts = [(each.lengths[rows] - kept[0][rows]) * keeps_end for each in answers]
    chosen, rejected = (
        fingerprints(Block(0, {"input_ids": each}), Pieces(rows, start, start + kept[0][rows]), _IDS)
        for each, start in zip(answers, starts, strict=True)
    )
    same: Array = rows[chosen == rejected]
    return same
