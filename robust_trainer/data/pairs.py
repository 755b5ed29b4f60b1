"""Counts of what is left of preference rows after `max_length`, which add up over blocks and over ranks."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ..upstream.trl.preferences import Pairing
from .documents import Pieces, fingerprints
from .table import IGNORED, Array, Block, Column, sums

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
