"""Validates every row of the datasets that can be read without running a user's code."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...data import origins
from ...data.expectations import datasets_of, expectations, if_used, is_stored, is_stream, is_used
from ...data.flaws import Flaw, RowRules, merged
from ...data.table import Array, Block, Table
from ...incidents import Incident, check_skipped, defaults
from ...upstream import datasets
from ...upstream.transformers import collation
from ...upstream.trl.preparing import Preparation
from ..base import Run
from ..row_errors import AwaitsRows
from ..surveys import BlockReader, Survey


class Rows(AwaitsRows):
    name = "Row validation"
    codes = defaults("malformed_row")

    def before_training(self, run: Run) -> Iterator[Incident | Survey]:
        expected = expectations(run.trainer)
        for name, dataset in datasets_of(run.trainer).items():
            if is_stored(dataset):
                if "input_ids" not in Table(dataset).types or not len(dataset):
                    continue
            elif expected.vocabulary is None or not collation.collates_labels(run.trainer):
                continue
            title, reaching = f"{self.name} of {name}", expected.reaching(dataset)
            if expected.collation is None:
                yield check_skipped(title, "a custom collator or dataloader may rewrite the rows")
            elif is_stream(dataset):
                yield check_skipped(
                    f"{title}, before training,", "it is a stream, so its rows are checked as they pass"
                )
            elif not is_stored(dataset):
                yield check_skipped(title, "its rows are only made as they are read")
            elif "input_ids" in reaching:
                yield self._survey(run, title, name, dataset, RowRules(expected, reaching))

    def _survey(self, run: Run, title: str, name: str, dataset: Any, rules: RowRules) -> Survey:
        def conclude(blocks: list[list[Flaw]]) -> list[Incident]:
            flaws = merged(flaw for block in blocks for flaw in block)
            record = origins.record_of(run.trainer, run.preparations, name)
            return if_used(run.trainer, name, (self.verdict(run, name, each, _indices(record, each)) for each in flaws))

        def read(block: Block) -> list[Flaw]:
            return list(rules.flaws(block.cut(rules.expected.cut)))

        facts = replace(rules.expected, kept=None, named=frozenset())
        identity = datasets.identity(dataset, sorted(rules.reaching), facts, is_used(run.trainer, name))
        return Survey(title, identity, [BlockReader(dataset, sorted(rules.columns), read)], conclude)


def _indices(record: Preparation | None, flaw: Flaw) -> Array | None:
    """A packed row holds several of the user's, and only those with the bad value are to blame."""
    if record is None or record.packed is None or flaw.values is None:
        return origins.of_rows(record, flaw.rows)
    table = Table(record.source)
    columns = ((block.first, block.columns[flaw.column]) for block in table.blocks([flaw.column]))
    rows = [first + column.row_of(np.flatnonzero(np.isin(column.values, flaw.values))) for first, column in columns]
    return origins.of_source(record, np.unique(np.concatenate(rows)))
