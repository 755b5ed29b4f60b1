"""Looks for one label to learn from in the training set of a causal model, and says why there is none."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from datasets import Dataset

from ...data import origins
from ...data.counts import Counts, count_tokens, length_that_keeps, total
from ...data.expectations import expectations, is_stored
from ...data.table import MASKS, Block, Table
from ...incidents import TRAINING_SET, Incident, defaults, finding
from ...upstream import datasets
from ...upstream.kinds import is_sft
from ...upstream.transformers import collation
from ...upstream.trl.preparing import Preparation
from ..base import Check, Run
from ..surveys import BlockReader, Survey

_FIRST_ROWS = 64


class Supervision(Check):
    name = "The search for labels"
    codes = defaults("no_supervised_tokens")

    def before_training(self, run: Run) -> Iterator[Survey]:
        dataset, expected = run.trainer.train_dataset, expectations(run.trainer)
        if not is_stored(dataset):
            return
        record = origins.record_of(run.trainer, run.preparations, TRAINING_SET)
        record = (record or Preparation(TRAINING_SET, dataset, None, None, prepared=dataset)).cut_later(expected.cut)
        uncut = record if is_sft(run.trainer) and isinstance(record.source, Dataset) else None
        table, emptied = Table(dataset), not len(dataset)
        present = table.types.keys() & expected.reaching(dataset)
        labelled = "labels" in present or (expected.collation is not None and expected.collation.labels_from_ids)
        columns = [name for name in ("labels", *MASKS) if name in present]
        if not emptied and not (expected.causal and labelled and "input_ids" in present):
            return

        def as_trained(block: Block) -> Counts:
            return count_tokens(block.cut(expected.cut))

        if not emptied and as_trained(table.block(columns, range(min(len(table), _FIRST_ROWS)))).predicted_tokens:
            return

        def conclude(now: list[Counts], earlier: list[Counts] | None = None) -> Iterator[Incident]:
            before = total(earlier or now, Counts)
            if before.rows and not total(now, Counts).predicted_tokens:
                found = _no_labels(before, uncut, emptied)
                yield found if expected.certain or emptied else replace(found, severity="warning")

        readers = [BlockReader(dataset, columns, as_trained)]
        if uncut:
            readers.append(BlockReader(uncut.source, ("labels", *collation.loss_masks(run.trainer)), count_tokens))
        yield Survey(
            f"{self.name} of {TRAINING_SET}",
            datasets.identity(dataset, columns, expected.certain, expected.cut),
            readers,
            conclude,
        )


def _no_labels(before: Counts, uncut: Preparation | None, emptied: bool) -> Incident:
    """`before` counts the rows of `uncut` where those are known, and else the rows as they are trained on."""
    details: dict[str, Any] = {"cause": "masked", "rows": before.rows, "emptied": emptied}
    if uncut and before.predicted_tokens:
        enough, dropped = length_that_keeps(before.lengths, 0.99), ", and all the rows were dropped" * emptied
        why = (
            f"in each of its {before.rows:,} rows the prompt, or other masked text, fills "
            f"max_length={uncut.max_length}, so every supervised token was cut off{dropped}.\n"
            f"max_length={enough} would keep 99% of the rows whole."
        )
        details |= {"cause": "truncation", "max_length": uncut.max_length, "suggested_max_length": enough}
    else:
        only_first = "only first tokens are labelled, and nothing predicts those"
        why = (
            f"in its {before.rows:,} rows, {only_first if before.supervised_tokens else 'every token is masked'}.\n"
            "A label of -100, or a 0 in completion_mask or assistant_masks, takes a token out of the loss. "
            "Check the code that builds them, and that the texts are not empty."
        )
    return finding("no_supervised_tokens", f"{TRAINING_SET} has no label to learn from: {why}", **details)
