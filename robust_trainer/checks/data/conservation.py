"""Proves that SFT's packing conserved the data, and names what upstream discards before it packs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from datasets import Dataset

from ...data import matching, origins, packing, wrapped_packing
from ...data.documents import BOUNDARIES, packed_rows, shared_content
from ...data.expectations import as_info_if_unused, datasets_of, is_used, preparations_of
from ...data.table import Table
from ...incidents import Incident, defaults
from ...messages.check_skipped import check_skipped
from ...upstream import datasets
from ...upstream.kinds import is_sft
from ...upstream.transformers import collation
from ...upstream.trl.preparing import Preparation
from ..base import Check, Run
from ..surveys import BlockReader, Survey


class Conservation(Check):
    """Compares checksums of what went into the packer and what came out. Only a mismatch costs a full audit."""

    name = packing.CHECK
    codes = defaults("packing_corrupt", "packing_dropped_input")

    def before_training(self, run: Run) -> Iterator[Incident | Survey]:
        trainer = run.trainer
        records = preparations_of(trainer, run.preparations)
        for name, dataset in datasets_of(trainer).items():
            if not is_sft(trainer) or not isinstance(dataset, Dataset):
                continue
            title = f"{self.name} of {name}"
            record = records.get(name)
            if record is None and "input_ids" in dataset.column_names:
                if "seq_lengths" in dataset.column_names or collation.packing_strategy(trainer):
                    yield check_skipped(title, "it was packed elsewhere; call audit_packing on it")
            elif record is not None and record.strategy and isinstance(record.prepared, Dataset):
                proves = run.wants("packing_corrupt") and record.strategy in packing.STRATEGIES
                yield Survey(
                    title=title,
                    identity=datasets.identity(record.prepared, proves, is_used(trainer, name)),
                    readers=checksums(record) if proves else [],
                    conclude=partial(_conclude, run, name, record),
                )


def checksums(record: Preparation) -> Sequence[BlockReader | Callable[[int, int], int]]:
    """The readers whose results `is_conserved` takes."""
    if record.packed is None:
        return []
    source = Table(record.source)
    packed = Table(record.packed)
    if record.strategy == "wrapped":
        return [partial(wrapped_packing.mismatch, source, packed)]
    content = shared_content(source, packed)
    read_source = partial(
        matching.source_prints, content=content, strategy=str(record.strategy), max_length=record.max_length or 0
    )
    return [
        BlockReader(record.source, [*content], read_source),
        BlockReader(record.packed, [*content, "seq_lengths"], partial(matching.packed_checksum, content=content)),
    ]


def is_conserved(*results: list[Any]) -> bool:
    """Whether the results of `checksums` cancel out, modulo 2**64."""
    balance = 0
    for result in chain(*results):
        if isinstance(result, tuple):
            prints, _ = result
            balance += int(prints.sum())
        else:
            balance += result
    return balance % 2**64 == 0


def _conclude(run: Run, name: str, record: Preparation, *results: list[Any]) -> list[Incident]:
    record.require_sources()
    found: list[Incident] = []
    if not is_conserved(*results):
        found += _audit(name, record)
    elif results:
        _remember_pieces(record, results[0])
    if record.packed is not None:
        found += _dropped_input(name, record, collation.loss_masks(run.trainer))
    return as_info_if_unused(run.trainer, name, [run.finding_from(verdict) for verdict in found])


def _audit(name: str, record: Preparation) -> Iterator[Incident]:
    """A checksum only says that something is wrong. Naming it takes a pass over all the data."""
    audit = packing.audit(Table(record.source), Table(record.packed), record.strategy, record.max_length, name=name)
    for found in audit.incidents:
        rows = found.details.get("source_rows")
        yield origins.with_rows(found, name, origins.of_source(record, rows)) if rows else found


def _remember_pieces(record: Preparation, source_blocks: list[Any]) -> None:
    """Keeps what `origins` needs to trace a packed token back to its source row."""
    if record.strategy == "wrapped":
        record.pieces = np.cumsum(Table(record.source).lengths())
    elif source_blocks:
        record.pieces = origins.Fingerprinted(
            content=shared_content(Table(record.source), Table(record.packed)),
            prints=np.concatenate([prints for prints, _ in source_blocks]),
            rows=np.concatenate([rows for _, rows in source_blocks]),
        )


def _dropped_input(name: str, record: Preparation, masks: tuple[str, ...]) -> Iterator[Incident]:
    """Finds labels and document boundaries of the user's that the packer was never shown."""
    given = Table(record.given)
    if "input_ids" not in given.types:
        return
    if record.kept_labels or "labels" not in Table(record.packed).types:
        row = packing.first_row_with_own_labels(given, masks)
        if row is not None:
            remedy = "Mark the supervised tokens in completion_mask and set completion_only_loss=True, or upgrade trl."
            dropped = origins.with_rows(packing.labels_dropped(name, row, remedy), name, [row])
            if record.kept_labels:
                dropped = dropped.as_mended("the labels are packed with their tokens. Nothing to do.")
            yield dropped
    column = next((column for column in BOUNDARIES if column in given.types), None)
    if column is None:
        return
    for block in given.blocks(BOUNDARIES):
        rows = packed_rows(block)
        if len(rows):
            row = block.first + int(rows[0])
            yield origins.with_rows(packing.boundaries_erased(name, row, column), name, [row])
            return
