"""Looks for one label to learn from in the training set, and says why there is none."""

from collections.abc import Iterator

from datasets import Dataset

from ...data import dropped_columns, origins
from ...data.counts import Counts, count_tokens, length_that_keeps_most, total
from ...data.expectations import Expectations, expectations, is_stored
from ...data.table import MASKS, Block, Table
from ...incidents import TRAINING_SET, Incident, defaults
from ...messages import data as data_messages
from ...upstream import datasets
from ...upstream.kinds import is_sft
from ...upstream.transformers import collation
from ...upstream.trl.preparing import Preparation
from ..base import Check, Run
from ..surveys import BlockReader, Survey

_FIRST_ROWS = 64


class Supervision(Check):
    """Reads the first rows, and all the others only if those have no label."""

    name = "The search for labels"
    codes = defaults("no_supervised_tokens")

    def before_training(self, run: Run) -> Iterator[Incident | Survey]:
        dataset = run.trainer.train_dataset
        expected = expectations(run.trainer)
        if not is_stored(dataset):
            return
        if dropped_columns.has_no_labels(run.trainer):
            yield run.finding_from(data_messages.no_label_column(dropped_columns.advice_on_labels(run.trainer)))
            return
        table = Table(dataset)
        present = table.types.keys() & expected.model_columns(dataset)
        columns = [name for name in ("labels", *MASKS) if name in present]

        def count_as_trained(block: Block) -> Counts:
            return count_tokens(block.cut(expected.cut))

        emptied = not len(dataset)  # TRL drops the rows that have no label
        if not emptied:
            has_labels = "labels" in present or (expected.collation is not None and expected.collation.labels_from_ids)
            if not (expected.causal and has_labels and "input_ids" in present):
                return
            first_rows = table.block(columns, range(min(len(table), _FIRST_ROWS)))
            if count_as_trained(first_rows).predicted_tokens:
                return

        uncut = _record_with_uncut_rows(run, expected)

        def conclude(as_trained: list[Counts], before_cut: list[Counts] | None = None) -> Iterator[Incident]:
            before = total(before_cut or as_trained, Counts)
            if before.rows and not total(as_trained, Counts).predicted_tokens:
                found = run.finding_from(_no_labels(before, uncut, emptied))
                yield found if expected.certain or emptied else found.with_severity("warning")

        readers = [BlockReader(dataset, columns, count_as_trained)]
        if uncut:
            readers.append(BlockReader(uncut.source, ("labels", *collation.loss_masks(run.trainer)), count_tokens))
        yield Survey(
            title=f"{self.name} of {TRAINING_SET}",
            identity=datasets.identity(dataset, columns, expected.certain, expected.cut),
            readers=readers,
            conclude=conclude,
        )


def _record_with_uncut_rows(run: Run, expected: Expectations) -> Preparation | None:
    """The record of SFT's training set, if its `source` holds the rows as they are before truncation."""
    if not is_sft(run.trainer):
        return None
    dataset = run.trainer.train_dataset
    record = origins.record_of(run.trainer, run.preparations, TRAINING_SET)
    if record is None:
        record = Preparation(key=TRAINING_SET, given=dataset, prepared=dataset)
    record = record.cut_later(expected.cut)
    if not isinstance(record.source, Dataset):
        return None
    return record


def _no_labels(before: Counts, uncut: Preparation | None, emptied: bool) -> Incident:
    """`before` counts the rows of `uncut` where those are known, and else the rows as they are trained on."""
    if uncut and before.predicted_tokens:
        return data_messages.all_labels_cut_off(
            rows=before.rows,
            emptied=emptied,
            max_length=uncut.max_length,
            suggested_max_length=length_that_keeps_most(before.lengths),
        )
    return data_messages.all_labels_masked(
        rows=before.rows, emptied=emptied, labels_first_tokens=before.supervised_tokens > 0
    )
