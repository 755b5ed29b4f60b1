"""Checks the rows of DPO, KTO and reward models: what `max_length` took, and whether they state a preference."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from datasets import Dataset

from ...data import origins, summaries
from ...data.counts import PairCounts, count_pairs, distinct_rows, total
from ...data.expectations import as_info_if_unused, datasets_of, expectations, is_stored, is_used
from ...data.flaws import Flaw, malformed_row, merged, outside_the_vocabulary
from ...data.table import Block, Table
from ...incidents import TRAINING_SET, Incident, defaults
from ...messages import data as data_messages
from ...messages.check_skipped import check_skipped
from ...upstream import datasets, user_code
from ...upstream.kinds import is_preference
from ...upstream.trl.preferences import Pairing, pairing
from ...upstream.trl.preparing import Preparation
from ..base import Check, Run
from ..surveys import BlockReader, Survey

_TOLERATED_IDENTICAL = 0.1  # of the rows
_FEWEST_IDENTICAL = 3


class PreferenceRows(Check):
    """Counts the rows as they were before truncation, and validates them as they are trained on."""

    name = "The audit of the preferences"
    codes = defaults("data_summary", "data_truncated", "nothing_to_learn", "malformed_row")

    def before_training(self, run: Run) -> Iterator[Incident | Survey]:
        if is_preference(run.trainer):
            for name, dataset in datasets_of(run.trainer).items():
                yield self._survey(run, name, dataset)

    def _survey(self, run: Run, name: str, dataset: Any) -> Incident | Survey:
        title = f"{self.name} of {name}"
        record = origins.record_of(run.trainer, run.preparations, name)
        layout = pairing(run.trainer, Table(dataset).types) if isinstance(dataset, Dataset) else None
        if layout is None or not is_stored(dataset):
            return check_skipped(title, "its tokens are only made as it is read")
        if user_code.is_users(run.trainer.data_collator):
            return check_skipped(title, "a custom collator may rewrite the rows")
        vocabulary = expectations(run.trainer).vocabulary
        return Survey(
            title=title,
            identity=datasets.identity(dataset, layout, vocabulary, is_used(run.trainer, name)),
            readers=[
                BlockReader(origins.source_of(record, dataset), layout.columns, partial(count_pairs, pairing=layout)),
                BlockReader(dataset, layout.columns, partial(_flaws, layout, vocabulary)),
            ],
            conclude=partial(_conclude, run, name, record, layout, len(dataset)),
        )


def _flaws(layout: Pairing, vocabulary: int | None, block: Block) -> list[Flaw]:
    """Tokens that the model lacks. None is provable: the cut may take it away, or the loss may be of any kind."""
    names = [name for name in layout.columns if name != layout.kept]
    flaws = (outside_the_vocabulary(name, block.columns[name], vocabulary) for name in names)
    return [flaw._replace(rows=block.numbered(flaw.rows), provable=False) for flaw in flaws if flaw]


def _conclude(
    run: Run,
    name: str,
    record: Preparation | None,
    layout: Pairing,
    rows_left: int,
    counts_by_block: list[PairCounts],
    flaws_by_block: list[list[Flaw]],
) -> Iterator[Incident]:
    counts = total(counts_by_block, PairCounts)
    yield run.finding_from(summaries.summary_of_pairs(name, layout, counts, rows_left))

    found = summaries.truncation_of_pairs(name, record, layout, counts)
    if name == TRAINING_SET:
        found += _identical_answers(record, layout, counts, rows_left)
    for flaw in merged(chain.from_iterable(flaws_by_block)):
        found.append(malformed_row(flaw, name, origins.of_rows(record, flaw.rows)))
    yield from map(run.finding_from, as_info_if_unused(run.trainer, name, found))


def _identical_answers(
    record: Preparation | None, layout: Pairing, counts: PairCounts, rows_left: int
) -> Iterator[Incident]:
    rows = distinct_rows(counts.identical)
    if len(rows) < _FEWEST_IDENTICAL or len(rows) <= _TOLERATED_IDENTICAL * rows_left:
        return
    truncated = np.isin(rows, distinct_rows(counts.answer_cut)).sum()
    found = data_messages.identical_answers(
        identical=len(rows), pairs=rows_left, max_length=layout.limit, by_truncation=bool(2 * truncated > len(rows))
    )
    yield origins.with_rows(found, TRAINING_SET, origins.of_source(record, rows))
