"""Traces a row that the trainer holds back to its index in the dataset that the user passed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset

from ..incidents import TRAINING_SET, Incident
from ..upstream import datasets, unsloth
from ..upstream.kinds import Trainer, is_preference, is_sft, keeps_order
from ..upstream.trl.preparing import Preparation
from .documents import Content, fingerprints, marked_pieces
from .expectations import datasets_of, evaluation_name, preparations_of
from .table import Array, Table

LOST = "its preparation could not be followed"
_MOST_LISTED = 10_000  # rows, in `details`
_MOST_SHOWN = 5  # rows, in a message


class Fingerprinted(NamedTuple):
    """The pieces that the source rows of a `bfd` packing were cut into: a fingerprint of each, and its row."""

    content: Content
    prints: Array
    rows: Array


def complete_records(trainer: Trainer, records: list[Preparation], passed: dict[str, Any]) -> None:
    """Adds what the constructor did to the datasets outside `_prepare_dataset`. `passed` holds its arguments."""
    by_name = preparations_of(trainer, records)
    keys = {TRAINING_SET: "train", evaluation_name(None): "eval"}
    for name, dataset in datasets_of(trainer).items():
        if not isinstance(dataset, Dataset):
            continue
        record = by_name.get(name)
        before = None
        if name in keys:
            before = passed.get(f"{keys[name]}_dataset")
        if is_sft(trainer):
            if record is not None and unsloth.has_rewritten(trainer):
                original = record.given if before is None else before
                _complete_for_unsloth(record, original, unsloth.length_limit(trainer.args))
                is_formatted = passed.get("formatting_func") and not unsloth.text_column(trainer, original)
                if record.unseen_cut and not is_formatted:
                    record.unseen_cut = record.unseen_cut._replace(uncut=original)
        elif record is not None and is_preference(trainer):  # it may have added the reference model's scores
            record.prepared = dataset
        elif record is None and isinstance(before, Dataset) and before is not dataset:
            origins = None
            if keeps_order(trainer) and len(before) == len(dataset):
                origins = np.arange(len(dataset))
            records.append(Preparation(key=keys[name], prepared=dataset, origins=origins))


def _complete_for_unsloth(record: Preparation, passed: Any, limit: int | None) -> None:
    """Unsloth's constructor cuts and filters tokenized rows before the preparation sees them."""
    kept = source_of(record, record.prepared)
    if not all(isinstance(dataset, Dataset) for dataset in (passed, record.given, kept)):
        return
    if len(passed) != len(record.given):
        record.origins = record.source_origins = None
    is_tokenized = "input_ids" in passed.column_names
    cuts = record.strategy is None or (record.strategy == "bfd" and record.source is not None)
    if limit and cuts and (passed is not record.given or not is_tokenized):
        if is_tokenized:
            filled = Table(passed).lengths() > limit
        else:
            filled = Table(kept).lengths() == limit
        record.unseen_cut = unsloth.UnseenCut(
            limit=limit, rows=len(passed), filled=int(filled.sum()), dropped=len(passed) - len(kept)
        )


def record_of(trainer: Trainer, records: Sequence[Preparation], name: str) -> Preparation | None:
    """How this dataset was prepared; `None` if the trainer holds it as the user made it."""
    record = preparations_of(trainer, records).get(name)
    dataset = datasets_of(trainer).get(name)
    if record is None or record.prepared is dataset:
        return record
    if not unsloth.has_rewritten(trainer) or not isinstance(dataset, Dataset):
        return None
    # `train_on_responses_only` makes a new dataset of the prepared one, and may leave rows out.
    is_aligned = is_sft(trainer) and not record.strategy and datasets.same_column(record.prepared, dataset, "input_ids")
    if not is_aligned:
        return Preparation(key=record.key, prepared=dataset)
    return Preparation(key=record.key, prepared=dataset, origins=record.origins)


def source_of(record: Preparation | None, dataset: Any) -> Any:
    """The rows of `dataset` before TRL packed, truncated or filtered them; `dataset` if it was not seen to."""
    if record is None or record.source is None:
        return dataset
    return record.source


def of_rows(record: Preparation | None, rows: Any) -> Array | None:
    """The user's indices of rows that the trainer holds. For packed rows, those of all their documents."""
    if record is None:
        return np.asarray(rows, np.int64)
    if not record.strategy:
        return _picked(record.origins, rows)
    found = [np.empty(0, np.int64)]
    for row in rows[:_MOST_LISTED]:
        indices = of_tokens(record, int(row), None)
        if indices is None:
            return None
        found.append(indices)
    return np.concatenate(found)


def of_source(record: Preparation | None, rows: Any) -> Array | None:
    """The user's indices of rows of the dataset that `source_of` gives."""
    if record is None or record.source is None:
        return of_rows(record, rows)
    return _picked(record.source_origins, rows)


def of_tokens(record: Preparation | None, row: int, positions: Any) -> Array | None:
    """The user's indices of the rows from which these tokens of a row came; with `None`, all of its tokens."""
    if record is None or not record.strategy:
        return of_rows(record, [row])
    if record.pieces is None:
        return None
    if isinstance(record.pieces, Fingerprinted):
        rows = _source_rows_by_fingerprint(record.prepared, record.pieces, row, positions)
    else:
        rows = _source_rows_by_offset(record.prepared, record.pieces, row, positions)
    if not len(rows):
        return None
    return _picked(record.source_origins, rows)


def _source_rows_by_fingerprint(packed: Any, known: Fingerprinted, row: int, positions: Any) -> Array:
    block = Table(packed).block([*known.content, "seq_lengths"], range(row, row + 1))
    pieces = marked_pieces(block)
    if positions is not None:
        pieces = pieces.where(np.unique(np.searchsorted(pieces.ends, positions, side="right")))
    rows: Array = known.rows[np.isin(known.prints, fingerprints(block, pieces, known.content))]
    return rows


def _source_rows_by_offset(packed: Any, source_ends: Array, row: int, positions: Any) -> Array:
    """For `wrapped` packing, which joins the source rows end to end."""
    order = datasets.row_order(packed)
    lengths = Table(packed).unshuffled().lengths()
    place = row
    if order is not None:
        place = int(order[row])
    if positions is None:
        tokens = np.arange(lengths[place])
    else:
        tokens = np.asarray(positions)
    return np.unique(np.searchsorted(source_ends, lengths[:place].sum() + tokens, side="right"))


def _picked(origins: Array | None, rows: Any) -> Array | None:
    if origins is None:
        return None
    return origins[np.asarray(rows, np.int64)]


def row_words(rows: Sequence[int]) -> str:
    """Row numbers in words, such as "row 37", or "rows 3, 8, 9, 12, 40 and 7 more"."""
    noun = "rows" if len(rows) > 1 else "row"
    words = f"{noun} {', '.join(map(str, rows[:_MOST_SHOWN]))}"
    if len(rows) > _MOST_SHOWN:
        words += f" and {len(rows) - _MOST_SHOWN:,} more"
    return words


def with_rows(
    incident: Incident,
    name: str,
    rows: Any,
    unknown: str = LOST,
    *,
    is_sample: bool = False,
    which: str = "",
    named: int = 0,
) -> Incident:
    """`incident`, with the user's indices of its rows before its last line.

    Args:
        rows: `None` if they are not known, for the reason `unknown`.
        which: What these rows have in common, where the message has counted others. It follows "158 rows".
        named: How many of them the message names itself. If those are all, it gets no line.
    """
    details: dict[str, Any] = {"dataset": name, "dataset_rows": None}
    if rows is None:
        line = f"The index in {name} is not known, because {unknown}."
    else:
        listed = np.unique(rows).tolist()
        line = f"In {name} as you passed it: {row_words(listed)}."
        if which and len(listed) > 1:
            line = f"{len(listed):,} rows {which}. {line}"
        details["dataset_rows"] = listed[:_MOST_LISTED]
        if listed and (is_sample or len(listed) > _MOST_LISTED):
            details["dataset_rows_complete"] = False
    lines = incident.message.split("\n")
    if rows is None or len(listed) > named:
        lines.insert(max(len(lines) - 1, 1), line)  # before the remedy, if there is one
    return replace(incident, message="\n".join(lines), details=incident.details | details)
