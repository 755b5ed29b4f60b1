"""From a row that the trainer holds back to its index in the dataset that the user passed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset

from ..incidents import TRAINING_SET, Incident
from ..upstream import datasets, unsloth
from ..upstream.kinds import Trainer, is_preference, is_sft, keeps_order
from ..upstream.trl.preparing import Preparation
from .documents import Content, fingerprints, marked
from .expectations import datasets_of, evaluation_name, preparations_of
from .table import Array, Table

LOST = "its preparation could not be followed"
_MOST_LISTED, _MOST_SHOWN = 10_000, 5


class Fingerprinted(NamedTuple):
    """The pieces that the source rows of a `bfd` packing were cut into: a fingerprint of each, and its row."""

    content: Content
    prints: Array
    rows: Array


def complete_records(trainer: Trainer, records: list[Preparation], passed: dict[str, Any]) -> None:
    """Call after the constructor, which may have changed the datasets outside `_prepare_dataset` too."""
    known, given = preparations_of(trainer, records), {TRAINING_SET: "train", evaluation_name(None): "eval"}
    for name, dataset in datasets_of(trainer).items():
        record, before = known.get(name), passed.get(f"{given.get(name)}_dataset")
        if not isinstance(dataset, Dataset):
            continue
        if is_sft(trainer):
            if record is not None and unsloth.has_rewritten(trainer):
                _settle_unsloths(record, record.given if before is None else before, unsloth.length_limit(trainer.args))
        elif record is not None and is_preference(trainer):  # it may have added the reference model's scores
            record.prepared = dataset
        elif record is None and isinstance(before, Dataset) and before is not dataset:
            origins = np.arange(len(dataset)) if keeps_order(trainer) and len(before) == len(dataset) else None
            records.append(Preparation(given[name], None, None, None, prepared=dataset, origins=origins))


def _settle_unsloths(record: Preparation, passed: Any, limit: int | None) -> None:
    """Its constructor cuts and filters tokenized rows before the preparation sees them."""
    kept = record.prepared if record.source is None else record.source
    if not all(isinstance(each, Dataset) for each in (passed, record.given, kept)):
        return
    if len(passed) != len(record.given):
        record.origins = record.source_origins = None
    is_tokenized = "input_ids" in passed.column_names
    cuts = record.strategy is None or (record.strategy == "bfd" and record.source is not None)
    if limit and cuts and (passed is not record.given or not is_tokenized):
        filled = Table(passed).lengths() > limit if is_tokenized else Table(kept).lengths() == limit
        record.unseen_cut = unsloth.UnseenCut(limit, len(passed), int(filled.sum()), len(passed) - len(kept))


def record_of(trainer: Trainer, records: Sequence[Preparation], name: str) -> Preparation | None:
    """How this dataset was prepared; `None` if the trainer holds it as the user made it."""
    record, dataset = preparations_of(trainer, records).get(name), datasets_of(trainer).get(name)
    if record is None or record.prepared is dataset:
        return record
    if not unsloth.has_rewritten(trainer) or not isinstance(dataset, Dataset):
        return None
    # `train_on_responses_only` makes a new dataset of the prepared one, and may leave rows out.
    is_aligned = is_sft(trainer) and not record.strategy and datasets.same_column(record.prepared, dataset, "input_ids")
    return Preparation(record.key, None, None, None, prepared=dataset, origins=record.origins if is_aligned else None)


def of_rows(record: Preparation | None, rows: Any) -> Array | None:
    """The user's indices of rows that the trainer holds. For packed rows, those of all their documents."""
    if record is None or not record.strategy:
        return _picked(np.arange(max(rows, default=0) + 1) if record is None else record.origins, rows)
    found = [of_tokens(record, int(row), None) for row in rows[:_MOST_LISTED]]
    return None if any(each is None for each in found) else np.concatenate([np.empty(0, np.int64), *found])


def of_source(record: Preparation | None, rows: Any) -> Array | None:
    """The same for rows of `source`, or of the prepared dataset where there is none."""
    return of_rows(record, rows) if record is None or record.source is None else _picked(record.source_origins, rows)


def of_tokens(record: Preparation | None, row: int, positions: Any) -> Array | None:
    """The user's indices of the rows from which these tokens of a row came; with `None`, all of its tokens."""
    if record is None or not record.strategy:
        return of_rows(record, [row])
    if record.pieces is None:
        return None
    table = Table(record.prepared)
    if isinstance(known := record.pieces, Fingerprinted):
        block = table.block([*known.content, "seq_lengths"], range(row, row + 1))
        pieces = marked(block)
        if positions is not None:
            pieces = pieces.where(np.unique(np.searchsorted(pieces.ends, positions, side="right")))
        rows = known.rows[np.isin(known.prints, fingerprints(block, pieces, known.content))]
    else:  # the rows were joined end to end, and `known` has where each one ends
        order, lengths = datasets.row_order(record.prepared), table.unshuffled().lengths()
        place = row if order is None else int(order[row])
        tokens = np.arange(lengths[place]) if positions is None else np.asarray(positions)
        rows = np.unique(np.searchsorted(known, lengths[:place].sum() + tokens, side="right"))
    return _picked(record.source_origins, rows) if len(rows) else None


def _picked(origins: Array | None, rows: Any) -> Array | None:
    return None if origins is None else origins[np.asarray(rows, np.int64)]


def row_words(rows: Sequence[int]) -> str:
    """Such as "row 37", or "rows 3, 8, 9, 12, 40 and 7 more"."""
    more = f" and {len(rows) - _MOST_SHOWN:,} more" * (len(rows) > _MOST_SHOWN)
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:_MOST_SHOWN]))}{more}"


def with_rows(incident: Incident, name: str, rows: Any, unknown: str = LOST, is_sample: bool = False) -> Incident:
    """`incident`, with the user's indices of its rows before its last line. `rows` is `None` if unknown."""
    listed = None if rows is None else np.unique(rows).tolist()
    if listed is None:
        line = f"The index in {name} is not known, because {unknown}."
    else:
        line = f"In {name} as you passed it: {row_words(listed)}."
    details: dict[str, Any] = {"dataset": name, "dataset_rows": listed and listed[:_MOST_LISTED]}
    if listed and (is_sample or len(listed) > _MOST_LISTED):
        details["dataset_rows_complete"] = False
    *lines, last = incident.message.split("\n")
    message = "\n".join([*lines, line, last] if lines else [last, line])
    return replace(incident, message=message, details=incident.details | details)
