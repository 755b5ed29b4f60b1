"""The rows of DPO, KTO and reward models: a summary, what `max_length` took, and whether they state a preference."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from datasets import Dataset

from ...data import origins
from ...data.counts import TOLERATED_LOSS, PairCounts, count_pairs, length_that_keeps, total
from ...data.expectations import datasets_of, expectations, if_used, is_stored, is_used
from ...data.flaws import Flaw, malformed_row, merged, outside_the_vocabulary
from ...data.table import Array, Block, Table
from ...incidents import TRAINING_SET, Incident, check_skipped, defaults, finding
from ...upstream import datasets, user_code
from ...upstream.kinds import is_preference
from ...upstream.trl.preferences import Pairing, pairing
from ...upstream.trl.preparing import Preparation
from ..base import Check, Run
from ..surveys import BlockReader, Survey

_SHORTENED_ROWS = 0.2  # a prompt that has lost its beginning may still make sense
_IDENTICAL_ROWS, _FEWEST_IDENTICAL = 0.1, 3


class PreferenceRows(Check):
    name = "The audit of the preferences"
    codes = defaults("data_summary", "data_truncated", "nothing_to_learn", "malformed_row")

    def before_training(self, run: Run) -> Iterator[Incident | Survey]:
        for name, dataset in datasets_of(run.trainer).items() if is_preference(run.trainer) else ():
            title, record = f"{self.name} of {name}", origins.record_of(run.trainer, run.preparations, name)
            layout = pairing(run.trainer, Table(dataset).types) if isinstance(dataset, Dataset) else None
            if layout is None or not is_stored(dataset):
                yield check_skipped(title, "its tokens are only made as it is read")
            elif user_code.is_users(run.trainer.data_collator):
                yield check_skipped(title, "a custom collator may rewrite the rows")
            else:
                uncut = dataset if record is None or record.source is None else record.source
                vocabulary = expectations(run.trainer).vocabulary
                readers = [
                    BlockReader(uncut, layout.columns, partial(count_pairs, pairing=layout)),
                    BlockReader(dataset, layout.columns, partial(_flaws, layout, vocabulary)),
                ]
                identity = datasets.identity(dataset, layout, vocabulary, is_used(run.trainer, name))
                yield Survey(title, identity, readers, partial(_conclude, run, name, record, layout, len(dataset)))


def _flaws(layout: Pairing, vocabulary: int | None, block: Block) -> list[Flaw]:
    """None is provable: the cut may take the token away, or the loss may be of any kind."""
    names = [name for name in layout.columns if name != layout.kept]
    found = (outside_the_vocabulary(name, block.columns[name], vocabulary) for name in names)
    return [each._replace(rows=block.numbered(each.rows), provable=False) for each in found if each]


def _conclude(
    run: Run,
    name: str,
    record: Preparation | None,
    layout: Pairing,
    rows_left: int,
    blocks: list[PairCounts],
    flaws: list[list[Flaw]],
) -> Iterator[Incident]:
    counts = total(blocks, PairCounts)
    before = {"rows": counts.rows, "tokens": counts.tokens, "supervised_tokens": counts.supervised}
    after = {"rows": rows_left, "tokens": counts.kept_tokens, "supervised_tokens": counts.kept}
    pairs = [f"{before[key]:,} -> {after[key]:,} {key.removesuffix('_tokens')}" for key in before]
    message = f"{name}, before and after max_length: {', '.join(pairs)}."
    yield finding("data_summary", message, dataset=name, before=before, after=after, max_length=layout.limit)

    about_rows = [*_truncated(name, layout, counts), *_identical(name, layout, counts, rows_left)]
    found = [origins.with_rows(each, name, origins.of_source(record, rows)) for each, rows in about_rows]
    for flaw in merged(each for block in flaws for each in block):
        found.append(malformed_row(flaw, name, origins.of_rows(record, flaw.rows)))
    yield from if_used(run.trainer, name, found)


def _joined(rows: list[Array]) -> Array:
    return np.unique(np.concatenate([np.empty(0, np.int64), *rows]))


def _truncated(name: str, layout: Pairing, counts: PairCounts) -> Iterator[tuple[Incident, Array]]:
    lost, cut, beheaded = map(_joined, (counts.lost, counts.cut, counts.beheaded))
    share, lines, rows = 1 - counts.kept / (counts.supervised or 1), [], []
    limit, of_all = f"max_length={layout.limit}", f"of {counts.rows:,} rows of {name}"
    if len(lost) > TOLERATED_LOSS * counts.rows or (counts.supervised and round(share, 12) > TOLERATED_LOSS):
        lines += [f"{limit} has dropped, or left without an answer, {len(lost):,} {of_all}."] if len(lost) else []
        lines += [f"{limit} takes away {share:.1%} of the answers' tokens in {name}."]
        rows += [lost, cut]
    if len(beheaded) > _SHORTENED_ROWS * counts.rows:
        lines.append(f"{limit} cuts off the beginning of the prompt in {len(beheaded):,} {of_all}.")
        rows.append(beheaded)
    enough = length_that_keeps(counts.lengths, 0.99)
    remedies = [f"max_length={enough} would keep 99% of the rows whole."] * bool(lines)
    for argument in dict.fromkeys(argument for argument, _ in counts.capped):
        capped = _joined([each for by, each in counts.capped if by == argument])
        if len(capped) > _SHORTENED_ROWS * counts.rows:
            lines.append(f"{len(capped):,} {of_all} are as long as {argument} allows, so it has cut them.")
            rows.append(capped)
            remedies.append(f"Raise {argument}.")
    if lines:
        details: dict[str, Any] = {"supervised_share_lost": share, "rows_share_lost": len(lost) / counts.rows}
        details |= {"max_length": layout.limit, "suggested_max_length": enough}
        yield finding("data_truncated", "\n".join([*lines, " ".join(remedies)]), **details), _joined(rows)


def _identical(name: str, layout: Pairing, counts: PairCounts, rows_left: int) -> Iterator[tuple[Incident, Array]]:
    same = _joined(counts.identical)
    if name != TRAINING_SET or len(same) < _FEWEST_IDENTICAL or len(same) <= _IDENTICAL_ROWS * rows_left:
        return
    by_the_cut = 2 * np.isin(same, _joined(counts.cut)).sum() > len(same)
    remedy = (
        f"They differ only past max_length={layout.limit}: raise it."
        if by_the_cut
        else "Check the code that fills the two columns, and that the chat template keeps the answers."
    )
    message = (
        f"in {len(same):,} of {rows_left:,} pairs of {name}, the chosen and the rejected answer reach the model as "
        f"identical tokens, so they teach nothing.\n{remedy}"
    )
    yield finding("nothing_to_learn", message, cause="identical", share=len(same) / rows_left), same
