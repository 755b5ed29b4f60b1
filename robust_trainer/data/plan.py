"""Decides which checks a trainer's datasets get before the first step, and how their findings are reported."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from datasets import Dataset

from ..incidents import Incident, check_skipped
from ..upstream import collation
from ..upstream.sft import Preparation, is_sft
from . import preparation
from .expectations import TRAINING_SET, Expectations, datasets_of, evaluates, is_stored, is_stream, tokenizer_of
from .preparation import PreparationJob, SupervisionJob, one_summary
from .rows import RowRules, RowsJob
from .shares import Job
from .table import MASKS, Table


def plan(trainer: Any, expected: Expectations, records: Mapping[str, Preparation]) -> Iterator[Job | Incident]:
    """The jobs to run, and a `check_skipped` for each that the data rules out."""
    for name, dataset in datasets_of(trainer).items():
        try:
            if is_sft(trainer):
                yield from _preparation(trainer, expected, name, dataset, records.get(name))
            if trainer.guard.wants("malformed_row"):
                yield from _rows(trainer, expected, name, dataset)
            if name == TRAINING_SET and trainer.guard.wants("no_supervised_tokens"):
                yield from _supervision(expected, dataset)
        except Exception as error:
            yield check_skipped(f"The check of {name}", error)


def _preparation(
    trainer: Any, expected: Expectations, name: str, dataset: Any, record: Preparation | None
) -> Iterator[Job | Incident]:
    wanted = tuple(filter(trainer.guard.wants, preparation.CODES))
    if not wanted:
        return
    if is_stream(dataset):
        unprovable = "conservation under packing, " if record is not None and record.strategy else ""
        reason = (
            f"it is a stream, which is read only once. Not provable: {unprovable}token counts, what truncation cuts"
        )
        yield check_skipped(f"The audit of {name}", reason)
        return
    if record is None or not isinstance(record.prepared, Dataset):
        if not (isinstance(dataset, Dataset) and is_stored(dataset) and "input_ids" in Table(dataset).types):
            yield check_skipped(f"The audit of {name}", "its tokens are only made as it is read")
            return
        packed = "seq_lengths" in dataset.column_names or collation.packing_strategy(trainer)
        if packed and "packing_corrupt" in wanted:
            yield check_skipped(f"The packing audit of {name}", "it was packed elsewhere; call audit_packing on it")
        record = Preparation(name, dataset, None, None, prepared=dataset)
    masks = () if expected.collation is None else expected.collation.masks
    yield PreparationJob(name, record, masks, getattr(tokenizer_of(trainer), "eos_token_id", None), wanted)


def _rows(trainer: Any, expected: Expectations, name: str, dataset: Any) -> Iterator[Job | Incident]:
    if is_stored(dataset):
        if "input_ids" not in Table(dataset).types or not len(dataset):
            return
    elif expected.vocabulary is None or not collation.collates_labels(trainer):
        return
    check, reaching = f"{RowsJob.check} of {name}", expected.reaching(dataset)
    if expected.collation is None:
        yield check_skipped(check, "a custom collator or dataloader may rewrite the rows")
    elif is_stream(dataset):
        yield check_skipped(f"{check}, before training,", "it is a stream, so its rows are checked as they pass")
    elif not is_stored(dataset):
        yield check_skipped(check, "its rows are only made as they are read")
    elif "input_ids" in reaching:
        yield RowsJob(name, dataset, RowRules(expected, reaching))


def _supervision(expected: Expectations, dataset: Any) -> Iterator[Job]:
    if expected.collation is None or not (expected.causal and is_stored(dataset)):
        return
    present = Table(dataset).types.keys() & expected.reaching(dataset)
    if "input_ids" in present and ("labels" in present or expected.collation.labels_from_ids):
        yield SupervisionJob(dataset, tuple(name for name in ("labels", *MASKS) if name in present), expected.certain)


def report(trainer: Any, verdicts: Mapping[tuple[str, str], list[Incident]]) -> list[Incident]:
    """The incidents of all jobs: one summary, one word on missing labels, and nothing loud about unused data."""
    found = []
    for (_, name), incidents in verdicts.items():
        unused = name != TRAINING_SET and not evaluates(trainer.args)
        found += [replace(each, severity="info") if unused else each for each in incidents]
    summaries = [each for each in found if each.code == "data_summary"]
    unlabelled = [each for each in found if each.code == "no_supervised_tokens"]
    rest = [each for each in found if each.code not in ("data_summary", "no_supervised_tokens")]
    # Preparation knows why the labels are gone. Only the search knows that no collator will bring them back.
    if confirmed := verdicts.get((SupervisionJob.check, TRAINING_SET)):
        rest += [replace(each, severity=confirmed[0].severity) for each in unlabelled[:1]]
    elif unlabelled and unlabelled[0].details["emptied"] and not len(trainer.train_dataset):
        rest += unlabelled[:1]
    return [one_summary(summaries), *rest] if summaries else rest
