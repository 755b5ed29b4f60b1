"""Summarises each dataset of rows with labels, and says what `max_length` or the masks have left nothing of."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from datasets import Dataset

from ...data import origins, packing, summaries
from ...data.counts import Counts, count_targets, count_tokens, total
from ...data.delivered import rows_show_labels
from ...data.expectations import (
    Expectations,
    as_info_if_unused,
    datasets_of,
    expectations,
    is_stored,
    is_stream,
    is_used,
    preparations_of,
)
from ...data.table import Table
from ...data.uncut import uncut_sample
from ...incidents import TRAINING_SET, Incident, defaults
from ...messages.check_skipped import check_skipped
from ...upstream import datasets
from ...upstream.kinds import is_sft
from ...upstream.transformers import collation, masking
from ...upstream.trl.preparing import Preparation
from ..base import Check, Run
from ..surveys import BlockReader, Survey


class Summary(Check):
    """Counts the tokens of each dataset, as it is trained on and as it was before TRL truncated or packed it."""

    name = "The audit"
    codes = defaults("data_summary", "data_truncated")

    def before_training(self, run: Run) -> Iterator[Incident | Survey]:
        trainer = run.trainer
        if not collation.collates_labels(trainer):
            return
        records: dict[str, Preparation] = {}
        for name, dataset in datasets_of(trainer).items():
            record = origins.record_of(trainer, run.preparations, name)
            if record is not None and isinstance(dataset, Dataset):
                records[name] = record
            elif _can_be_counted(dataset):
                records[name] = Preparation(key=name, given=dataset, prepared=dataset, origins=np.arange(len(dataset)))
            elif is_sft(trainer):
                yield check_skipped(f"{self.name} of {name}", _why_not_counted(dataset, record))
        if records:
            yield self._survey(run, records)

    def _survey(self, run: Run, records: dict[str, Preparation]) -> Survey:
        trainer = run.trainer
        masks = collation.loss_masks(trainer)
        eos = getattr(run.tokenizer, "eos_token_id", None)
        expected = expectations(trainer)
        records = {name: record.cut_later(expected.cut) for name, record in records.items()}
        collator = (
            type(trainer.data_collator).__name__,
            masking.masked_token(trainer.data_collator),
            masking.draws_labels(trainer.data_collator),
        )
        identity = [
            datasets.identity(record.prepared, masks, eos, expected.cut, is_used(trainer, name), collator)
            for name, record in records.items()
        ]
        return Survey(
            title=f"{self.name} of the datasets",
            identity=identity if all(identity) else None,
            readers=[reader for record in records.values() for reader in _readers(run, expected, record, masks, eos)],
            conclude=partial(self._conclude, run, expected, records),
        )

    def _conclude(
        self, run: Run, expected: Expectations, records: dict[str, Preparation], *by_reader: list[Counts]
    ) -> list[Incident]:
        totals = (total(blocks, Counts) for blocks in by_reader)  # in the order of `_readers`
        parts = []
        found = []
        for name, record in records.items():
            record.require_sources()
            after = next(totals)
            before = after if record.source is None else next(totals)
            knows_labels = _knows_labels(run, expected, record.prepared)
            parts.append(
                summaries.summary(
                    name, record, before=before, after=after, is_prepared=is_sft(run.trainer), knows_labels=knows_labels
                )
            )
            if reason := _why_loss_is_unknown(record):
                found.append(check_skipped(f"{self.name} of {name}", reason))
            if name == TRAINING_SET and expected.causal and not after.predicted_tokens:
                continue  # that is `no_supervised_tokens`
            if _shows_what_is_supervised(record, expected):
                found += as_info_if_unused(
                    run.trainer, name, summaries.truncation(name, record, before=before, after=after)
                )
        return [run.finding_from(verdict) for verdict in (summaries.joined_summaries(parts), *found)]


def _label_column(table: Table) -> str | None:
    return next((name for name in ("labels", "label") if name in table.names), None)


def _knows_labels(run: Run, expected: Expectations, dataset: Any) -> bool:
    """Whether the stored rows show what is supervised. Those for question answering have no labels at all."""
    if rows_show_labels(run.trainer, expected, dataset):
        return True
    return expected.target in (None, "class") and _label_column(Table(dataset)) is not None


def _can_be_counted(dataset: Any) -> bool:
    if not is_stored(dataset):
        return False
    table = Table(dataset)
    return "input_ids" in table.types or _label_column(table) is not None


def _why_not_counted(dataset: Any, record: Preparation | None) -> str:
    if not is_stream(dataset):
        return "its tokens are only made as it is read"
    unprovable = "token counts, what truncation cuts"
    if record is not None and record.strategy:
        unprovable = f"conservation under packing, {unprovable}"
    return f"it is a stream, which is read only once. Not provable: {unprovable}"


def _why_loss_is_unknown(record: Preparation) -> str | None:
    if record.source is None and record.max_length is not None:
        verb = "truncate" if record.strategy is None else "pack"
        return f"TRL's own code was not seen to {verb} it"
    if record.strategy not in (None, *packing.STRATEGIES):
        return f"it does not know {record.strategy!r}"
    return None


def _shows_what_is_supervised(record: Preparation, expected: Expectations) -> bool:
    """Whether the rows were seen before they were cut, or else their stored labels go to the loss as they are."""
    if record.source is not None:
        return True
    if record.strategy or not expected.upstream_loss or not expected.target:
        return False
    return "labels" in expected.model_columns(record.prepared)


def _readers(
    run: Run, expected: Expectations, record: Preparation, masks: tuple[str, ...], eos_token_id: int | None
) -> Iterator[BlockReader]:
    """One reader for the rows after preparation and, if it was seen to change them, one for the rows before."""
    table = Table(record.prepared)
    column = _label_column(table)
    labels_are_tokens = "input_ids" in table.types and (expected.causal or is_sft(run.trainer))
    known = expected.collation
    padding = ["attention_mask"] if known is None or "attention_mask" in known.reads else []
    if column and not labels_are_tokens:
        yield BlockReader(record.prepared, [column, *padding], partial(count_targets, column=column), cells=[column])
        return
    labels = ["labels"] if known is None or "labels" in known.reads else []
    columns = (*labels, *masks, *padding)
    masked_token = masking.masked_token(run.trainer.data_collator) if known else None
    read = partial(count_tokens, eos_token_id=eos_token_id, masked_token=masked_token)
    as_trained = (*columns, "seq_lengths") if record.strategy == "bfd" else columns
    yield BlockReader(record.prepared, as_trained, lambda block: read(block.cut(expected.cut)))
    if record.source is not None:
        yield BlockReader(record.source, columns, partial(read, limit=record.max_length))


class UnslothTruncation(Check):
    """Judges truncation under Unsloth, which cuts each row as it tokenizes it, by tokenizing a sample again."""

    name = "The count of truncated tokens"
    codes = defaults("data_truncated")

    def before_training(self, run: Run) -> Iterator[Incident]:
        for name, record in preparations_of(run.trainer, run.preparations).items():
            cut = record.unseen_cut
            if cut is None or not (cut.filled or cut.dropped):
                continue
            if sample := uncut_sample(run.trainer, cut):
                found = summaries.sampled_truncation(name, cut, sample)
                yield from map(run.finding_from, as_info_if_unused(run.trainer, name, found))
            elif found := summaries.truncation_by_unsloth(name, cut):
                yield from map(run.finding_from, as_info_if_unused(run.trainer, name, found))
            else:
                lines = [
                    "Unsloth cuts the rows as it tokenizes them, and their texts cannot be read again.",
                    *summaries.unsloth_cut_lines(name, cut),
                ]
                yield check_skipped(f"{self.name} of {name}", " ".join(lines).removesuffix("."))
