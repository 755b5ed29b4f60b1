"""Proves that SFT's packing conserved the data, and names what upstream discards before it packs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from datasets import Dataset

from ...data import matching, origins, packing, wrapped_packing
from ...data.documents import BOUNDARIES, packed_rows, shared_content
from ...data.expectations import datasets_of, if_used, is_used, preparations_of
from ...data.table import Table
from ...incidents import Incident, check_skipped, defaults, finding
from ...upstream import datasets
from ...upstream.kinds import is_sft
from ...upstream.transformers import collation
from ...upstream.trl.preparing import Preparation
from ..base import Check, Run
from ..surveys import BlockReader, Survey


class Conservation(Check):
    name = packing.CHECK
    codes = defaults("packing_corrupt", "packing_dropped_input")

    def before_training(self, run: Run) -> Iterator[Incident | Survey]:
        trainer, records = run.trainer, preparations_of(run.trainer, run.preparations)
        for name, dataset in datasets_of(trainer).items():
            title, record = f"{self.name} of {name}", records.get(name)
            if not is_sft(trainer) or not isinstance(dataset, Dataset):
                continue
            if record is None and "input_ids" in dataset.column_names:
                if "seq_lengths" in dataset.column_names or collation.packing_strategy(trainer):
                    yield check_skipped(title, "it was packed elsewhere; call audit_packing on it")
            elif record is not None and record.strategy and isinstance(record.prepared, Dataset):
                proves = run.wants("packing_corrupt") and record.strategy in packing.STRATEGIES
                identity = datasets.identity(record.prepared, proves, is_used(trainer, name))
                readers = checksums(record) if proves else []
                yield Survey(title, identity, readers, partial(_conclude, run, name, record))


def checksums(record: Preparation) -> Sequence[BlockReader | Callable[[int, int], int]]:
    """Readers for `is_conserved`."""
    if record.packed is None:
        return []
    source, packed = Table(record.source), Table(record.packed)
    if record.strategy == "wrapped":
        return [partial(wrapped_packing.mismatch, source, packed)]
    content, strategy, limit = shared_content(source, packed), str(record.strategy), record.max_length or 0
    return [
        BlockReader(record.source, [*content], lambda block: matching.source_prints(block, content, strategy, limit)),
        BlockReader(record.packed, [*content, "seq_lengths"], lambda block: matching.packed_checksum(block, content)),
    ]


def is_conserved(*results: list[Any]) -> bool:
    return not sum(int(each[0].sum()) if isinstance(each, tuple) else each for each in chain(*results)) % 2**64


def _conclude(run: Run, name: str, record: Preparation, *results: list[Any]) -> list[Incident]:
    record.require_sources()
    found = []
    if not is_conserved(*results):  # that only says that something is wrong; naming it takes a pass over all the data
        source, packed = Table(record.source), Table(record.packed)
        for each in packing.audit(source, packed, record.strategy, record.max_length, name=name).incidents:
            rows = each.details.get("source_rows")
            found.append(origins.with_rows(each, name, origins.of_source(record, rows)) if rows else each)
    elif results and record.strategy == "wrapped":
        record.pieces = np.cumsum(Table(record.source).lengths())
    elif results and results[0]:
        content = shared_content(Table(record.source), Table(record.packed))
        record.pieces = origins.Fingerprinted(content, *map(np.concatenate, zip(*results[0], strict=True)))
    if record.packed is not None:
        found += _dropped(name, record, collation.loss_masks(run.trainer))
    return if_used(run.trainer, name, found)


def _dropped(name: str, record: Preparation, masks: tuple[str, ...]) -> list[Incident]:
    given, found = Table(record.given), []
    if "input_ids" not in given.types:
        return []
    if "labels" not in Table(record.packed).types:
        row = packing.first_row_with_own_labels(given, masks)
        remedy = "Mark the supervised tokens in completion_mask and set completion_only_loss=True, or upgrade trl."
        found += [] if row is None else [origins.with_rows(packing.labels_dropped(name, row, remedy), name, [row])]
    for block in given.blocks(BOUNDARIES) if given.types.keys() & set(BOUNDARIES) else ():
        if len(rows := packed_rows(block)):
            row = block.first + int(rows[0])
            column = next(each for each in BOUNDARIES if each in given.types)
            message = (
                f"{name} was packed already (row {row} holds several documents), and packing it again erased "
                "those boundaries, so its documents attend to each other.\n"
                "Set packing=False and padding_free=True, with the boundaries in seq_lengths."
            )
            erased = finding("packing_dropped_input", message, column=column, row=row)
            return [*found, origins.with_rows(erased, name, [row])]
    return found
