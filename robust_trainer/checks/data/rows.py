"""Validates every row of the datasets that can be read without running a user's code.

Only values that the model or the loss would read are judged. A bad one is an error only where it provably cannot train:
with upstream's collator and loss, and a text model without a hook on the way to its embeddings. The labels of a
regression and the ids of a multimodal model are held to no range.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...data import origins
from ...data.expectations import (
    Expectations,
    as_info_if_unused,
    datasets_of,
    expectations,
    is_stored,
    is_stream,
    is_used,
)
from ...data.flaws import Flaw, RowRules, merged
from ...data.table import Array, Block, Table
from ...incidents import Incident, defaults
from ...messages.check_skipped import check_skipped
from ...upstream import datasets
from ...upstream.transformers import collation
from ...upstream.trl.preparing import Preparation
from ..base import Run
from ..row_errors import RowCheck
from ..surveys import BlockReader, Survey


class Rows(RowCheck):
    """Holds each stored row to `RowRules`, and says of any other dataset why it cannot."""

    name = "Row validation"
    codes = defaults("malformed_row")

    def before_training(self, run: Run) -> Iterator[Incident | Survey]:
        expected = expectations(run.trainer)
        for name, dataset in datasets_of(run.trainer).items():
            if not _may_hold_tokens(run, expected, dataset):
                continue
            title = f"{self.name} of {name}"
            model_columns = expected.model_columns(dataset)
            if expected.collation is None:
                yield check_skipped(title, "a custom collator or dataloader may rewrite the rows")
            elif is_stream(dataset):
                reason = "it is a stream, so its rows are checked as they pass"
                yield check_skipped(f"{title}, before training,", reason)
            elif not is_stored(dataset):
                yield check_skipped(title, "its rows are only made as they are read")
            elif "input_ids" in model_columns:
                yield self._survey(run, title, name, dataset, RowRules(expected, model_columns))

    def _survey(self, run: Run, title: str, name: str, dataset: Any, rules: RowRules) -> Survey:
        def conclude(blocks: list[list[Flaw]]) -> list[Incident]:
            flaws = merged(flaw for block in blocks for flaw in block)
            record = origins.record_of(run.trainer, run.preparations, name)
            found = [self.judge(run, name, flaw, _indices(record, flaw)) for flaw in flaws]
            return as_info_if_unused(run.trainer, name, found)

        def read(block: Block) -> list[Flaw]:
            return list(rules.flaws(block.cut(rules.expected.cut)))

        facts = replace(rules.expected, kept=None, named=frozenset())
        identity = datasets.identity(dataset, sorted(rules.model_columns), facts, is_used(run.trainer, name))
        reader = BlockReader(dataset, sorted(rules.columns), read)
        return Survey(title=title, identity=identity, readers=[reader], conclude=conclude)


def _may_hold_tokens(run: Run, expected: Expectations, dataset: Any) -> bool:
    if is_stored(dataset):
        return "input_ids" in Table(dataset).types and len(dataset) > 0
    return expected.vocabulary is not None and collation.collates_labels(run.trainer)


def _indices(record: Preparation | None, flaw: Flaw) -> Array | None:
    """The user's indices of the flawed rows. Of those in one packed row, only the ones with the bad value count."""
    if record is None or record.packed is None or flaw.values is None:
        return origins.of_rows(record, flaw.rows)
    rows = []
    for block in Table(record.source).blocks([flaw.column]):
        column = block.columns[flaw.column]
        rows.append(block.first + column.row_of(np.flatnonzero(np.isin(column.values, flaw.values))))
    return origins.of_source(record, np.unique(np.concatenate(rows)))
