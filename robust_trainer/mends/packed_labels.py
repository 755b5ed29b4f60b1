"""Keeps a `labels` column that older releases of TRL leave out when they pack, so that masked tokens stay masked."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from datasets import Dataset

from ..data.packing import first_row_with_own_labels
from ..data.table import Table
from ..messages.check_skipped import CannotCheck
from ..upstream import unsloth
from ..upstream.kinds import Trainer, is_sft
from ..upstream.transformers.seams import Seams
from ..upstream.trl import preparing


def prepare(
    trainer: Trainer, records: list[preparing.Preparation], call: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Like `preparing.prepare`, whose record says whether the labels had to be kept."""
    is_trls = is_sft(trainer) and not preparing.has_own_preparation(trainer)
    if not is_trls or unsloth.has_rewritten(trainer) or not preparing.packs(call, args, kwargs):
        return preparing.prepare(trainer, records, call, *args, **kwargs)
    has_kept = False

    def select(select_columns: Callable[..., Any], dataset: Dataset, column_names: Iterable[str]) -> Any:
        nonlocal has_kept
        if "input_ids" in column_names and "labels" not in column_names and _has_own_labels(dataset):
            has_kept = True
            return select_columns(dataset, [*column_names, "labels"])
        return select_columns(dataset, column_names)

    known = len(records)
    with Seams(trainer) as seams:
        seams.wrap_shared(Dataset, "select_columns", select)
        prepared = preparing.prepare(trainer, records, call, *args, **kwargs)
    for record in records[known:]:
        record.kept_labels = has_kept
    return prepared


def _has_own_labels(dataset: Dataset) -> bool:
    """Whether each token has a label, and some label is not its token."""
    with suppress(CannotCheck):
        table = Table(dataset)
        if first_row_with_own_labels(table) is not None:
            return all(block.per_token("labels") is not None for block in table.blocks(["labels"]))
    return False
