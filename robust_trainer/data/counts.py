"""Counts of rows, tokens and labels, and of what `max_length` leaves of them. They add up over blocks and ranks."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ..upstream.trl.preferences import Pairing
from .documents import Pieces, fingerprints, marked_pieces
from .table import IGNORED, Array, Block, Column, span_sums

_MOST_ROWS = 0.99  # messages give this as 99%
_ADDED_BY_OLD_KTO = 2  # a start and an end token, for which it keeps room under max_length
_IDS = {"input_ids": np.dtype(np.int64)}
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
        unsupervised_rows: The rows that have nothing supervised, as an array for each block.
        long_rows: The rows that are over the limit, likewise.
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
    unsupervised_rows: list[Array] = field(default_factory=list)
    long_rows: list[Array] = field(default_factory=list)

    def summary(self) -> dict[str, int]:
        """The counts that `data_summary` shows."""
        return {name: getattr(self, name) for name in ("rows", "tokens", "supervised_tokens", "eos_tokens")}


def length_that_keeps_most(lengths: Counter[int]) -> int:
    """The least `max_length` that leaves 99% of the rows whole."""
    needed = _MOST_ROWS * lengths.total()
    kept = 0
    for length in sorted(lengths):
        kept += lengths[length]
        if kept >= needed:
            return length
    return 0


def distinct_rows(by_block: list[Array]) -> Array:
    """The row numbers in these arrays, sorted, and each one once."""
    return np.unique(np.concatenate([np.empty(0, np.int64), *by_block]))


def total(parts: Iterable[_T], kind: Callable[[], _T]) -> _T:
    """Adds up each field of these dataclasses."""
    result = kind()
    for part in parts:
        for name, value in vars(part).items():
            vars(result)[name] += value
    return result


def supervised(block: Block) -> Array:
    """Whether each token is in the loss, by the labels and loss masks that the block holds."""
    flags = np.ones(len(block.ids.values), bool)
    for name in block.columns.keys() - {"input_ids", "seq_lengths"}:
        if (values := block.per_token(name)) is not None:
            flags &= values != (IGNORED if name == "labels" else 0)
    return flags


def _attended(block: Block) -> Array:
    """Whether each token is other than padding, by the `attention_mask` that the block may hold."""
    mask = block.per_token("attention_mask")
    if mask is None:
        return np.ones(len(block.ids.values), bool)
    return np.not_equal(mask, 0)


def count_tokens(
    block: Block, eos_token_id: int | None = None, limit: int | None = None, masked_token: int | None = None
) -> Counts:
    """Counts a block that holds the labels and masks that apply, and `seq_lengths` if that does.

    `masked_token` is one that the collator takes for padding, and never labels.
    """
    ids = block.ids
    attended = _attended(block)
    in_loss = supervised(block.only(block.columns.keys() - {"attention_mask"}))
    if masked_token is not None:
        in_loss &= ids.values != masked_token
        if masked_token != eos_token_id:
            attended &= ids.values != masked_token
    labelled = int(np.count_nonzero(in_loss))
    first_tokens = ids.offsets[:-1][ids.lengths > 0]
    by_row = span_sums(in_loss, ids.offsets)
    edges = _document_edges(block)
    by_document = by_row if edges is None else span_sums(in_loss, edges)

    long_rows = np.empty(0, np.int64)
    orphaned = 0
    if limit:
        long_rows = np.flatnonzero(ids.lengths > limit)
        orphaned = _orphaned_tokens(in_loss, ids.offsets[long_rows], by_row[long_rows], limit)
    return Counts(
        rows=len(ids.lengths),
        tokens=int(np.count_nonzero(attended)),
        supervised_tokens=labelled,
        eos_tokens=0 if eos_token_id is None else int(np.count_nonzero((ids.values == eos_token_id) & attended)),
        predicted_tokens=labelled - int(np.count_nonzero(in_loss[first_tokens])),
        supervised_documents=int(np.count_nonzero(by_document)),
        orphaned_tokens=orphaned,
        lengths=Counter(ids.lengths.tolist()),
        unsupervised_rows=[block.numbered(np.flatnonzero(by_row == 0))],
        long_rows=[block.numbered(long_rows)],
    )


def _document_edges(block: Block) -> Array | None:
    """The offsets between packed documents; `None` unless `seq_lengths` is there and fits the tokens."""
    if "seq_lengths" not in block.columns:
        return None
    edges = np.append(0, np.cumsum(marked_pieces(block).lengths))
    if edges[-1] != len(block.ids.values) or (np.diff(edges) < 0).any():
        return None
    return edges


def _orphaned_tokens(in_loss: Array, starts: Array, labelled: Array, limit: int) -> int:
    """The supervised tokens past `limit` in the long rows that begin at `starts`, where those have a prompt."""
    if not len(starts):
        return 0
    running = np.append(0, np.cumsum(in_loss))
    before_limit = running[starts + limit] - running[starts]
    has_prompt = before_limit < limit - 1
    return int((labelled - before_limit)[has_prompt].sum())


def count_targets(block: Block, column: str) -> Counts:
    """Counts a block for a model that is not causal, whose labels are a sequence of their own or one class a row."""
    labels = block.columns.get(column)
    classes = block.scalars(column)
    if labels is not None:
        by_row = span_sums(labels.values != IGNORED, labels.offsets)
    elif classes is not None:
        by_row = classes != IGNORED
    else:
        by_row = np.ones(block.size, bool)
    counts = Counts(
        rows=block.size,
        supervised_tokens=int(by_row.sum()),
        predicted_tokens=int(by_row.sum()),
        supervised_documents=int(np.count_nonzero(by_row)),
        unsupervised_rows=[block.numbered(np.flatnonzero(by_row == 0))],
    )
    if "input_ids" in block.columns:
        counts.tokens = int(np.count_nonzero(_attended(block)))
    if classes is not None and classes.dtype.kind == "i":
        counts.classes = Counter(classes.tolist())
    return counts


@dataclass
class PairCounts:
    """The counts of one dataset of preferences. The lists hold row numbers, an array for each block.

    Attributes:
        supervised: Tokens of the answers; `kept` are those that reach the loss.
        lengths: How many rows need each `max_length` to stay whole.
        answer_lost: Rows of which no answer token is left.
        answer_cut: Rows that have lost a part of an answer.
        prompt_cut: Rows that have lost a part of the prompt.
        capped: Rows that were cut while they were tokenized, by the argument that did it.
        identical: Rows whose two answers are the same, as far as they are left.
    """

    rows: int = 0
    tokens: int = 0
    supervised: int = 0
    kept_tokens: int = 0
    kept: int = 0
    lengths: Counter[int] = field(default_factory=Counter)
    answer_lost: list[Array] = field(default_factory=list)
    answer_cut: list[Array] = field(default_factory=list)
    prompt_cut: list[Array] = field(default_factory=list)
    capped: list[tuple[str, Array]] = field(default_factory=list)
    identical: list[Array] = field(default_factory=list)


def count_pairs(block: Block, pairing: Pairing) -> PairCounts:
    """Counts a block of preference rows, as they are before `max_length` is applied."""
    answers = [block.columns[name] for name in pairing.answers]
    whole = np.stack([answer.lengths for answer in answers])  # a line for each answer, a column for each row
    prompt = block.columns[pairing.prompt].lengths if pairing.prompt else np.zeros(block.size, np.int64)
    needed = prompt + whole.max(0)
    limit = pairing.limit or int(needed.max())
    kept_prompt = np.broadcast_to(prompt, whole.shape)
    if pairing.kept:
        labels = block.columns[pairing.kept]
        kept = np.minimum(whole, span_sums(labels.values != IGNORED, labels.offsets))
        needed = needed + _ADDED_BY_OLD_KTO
    elif pairing.drops:
        kept = np.where(needed <= limit, whole, 0)
    elif pairing.keeps_end:
        kept = np.minimum(whole, limit)
        kept_prompt = np.minimum(prompt, limit - kept)
    else:
        kept = np.clip(limit - prompt, 0, whole)
    is_lost = (kept == 0).all(0) & (whole > 0).any(0)

    def rows(flags: Any) -> Array:
        return block.numbered(np.flatnonzero(flags))

    counts = PairCounts(
        rows=block.size,
        tokens=int((prompt + whole).sum()),
        supervised=int(whole.sum()),
        kept_tokens=int((kept_prompt + kept)[:, ~is_lost].sum()),
        kept=int(kept.sum()),
        lengths=Counter(needed.tolist()),
        answer_lost=[rows(is_lost)],
        answer_cut=[rows((kept < whole).any(0) & ~is_lost)],
        prompt_cut=[rows((kept_prompt < prompt).any(0))],
    )
    for (argument, name), length in pairing.earlier_limits.items():
        at_limit = np.isin(block.columns[name].lengths, (length, length + 1))  # a start token may follow the cut
        counts.capped.append((argument, rows(at_limit)))
    if len(answers) > 1:
        counts.identical.append(block.numbered(_identical(answers, kept, ~is_lost, pairing.keeps_end)))
    return counts


def _identical(answers: list[Column], kept: Array, among: Array, keeps_end: bool) -> Array:
    """The rows, `among` these, in which the tokens that are `kept` of the two answers are the same."""
    rows = np.flatnonzero(among & (kept[0] == kept[1]))
    lengths = kept[0][rows]

    def prints(answer: Column) -> Array:
        starts = answer.lengths[rows] - lengths if keeps_end else np.zeros_like(lengths)
        pieces = Pieces(rows=rows, starts=starts, ends=starts + lengths)
        return fingerprints(Block(first=0, columns={"input_ids": answer}), pieces, _IDS)

    chosen, rejected = answers
    same: Array = rows[prints(chosen) == prints(rejected)]
    return same
