"""Proves, by content, that a packer's output holds what it was given."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import Dataset

from ..incidents import Incident, finding
from ..messages.check_skipped import check_skipped
from . import wrapped_packing
from .matching import Difference, Matcher
from .table import Table

STRATEGIES = ("bfd", "bfd_split", "wrapped")
CHECK = "The packing audit"
_TOKENS_SHOWN = 8


@dataclass(frozen=True)
class PackingAudit:
    """What `audit_packing` found. It prints as a table.

    Attributes:
        ok: Whether conservation is proved. If not, `incidents` holds `packing_corrupt` for a packing that is wrong,
            or `check_skipped` for one that cannot be judged.
        tokens_in: Tokens in the source.
        tokens_out: Tokens in the packed rows, without padding.
        tokens_truncated: Tokens that the declared strategy cuts off.
        documents_lost: Source documents that are missing or altered.
        documents_duplicated: Surplus copies of source documents.
        incidents: The findings, with examples.
    """

    ok: bool
    tokens_in: int
    tokens_out: int
    tokens_truncated: int
    documents_lost: int
    documents_duplicated: int
    incidents: list[Incident]

    def __str__(self) -> str:
        if self.ok:
            verdict = "conserved"
        elif any(incident.is_a("packing_corrupt") for incident in self.incidents):
            verdict = "CORRUPT"
        else:
            verdict = "not proved"
        counts = ("tokens_in", "tokens_out", "tokens_truncated", "documents_lost", "documents_duplicated")
        cells = {"packing": verdict}
        cells |= {name.replace("_", " "): f"{getattr(self, name):,}" for name in counts}
        lines = [f"{name:<20} {value:>14}" for name, value in cells.items()]
        return "\n".join([*lines, *map(str, self.incidents)])


def audit_packing(
    source: Any,
    packed: Any,
    *,
    strategy: str | None = None,
    max_length: int | None = None,
    eos_token_id: int | None = None,
    pad_token_id: int | None = None,
) -> PackingAudit:
    """Compares a packer's output with its input: `input_ids`, and the labels and loss masks that both have.

    Boundaries are read from `seq_lengths`, from restarting `position_ids`, or from a numbered `attention_mask`
    (1, 1, 2, 2, 0). Trailing padding is allowed. Rows that carry no boundaries are never called corrupt, unless the
    strategy is `"wrapped"`, which needs none.

    Args:
        source (`Dataset` or `list`):
            The tokenized documents, one a row. A row of a list is a mapping of columns, or just the token ids.
        packed (`Dataset` or `list`):
            What the packer made of them.
        strategy (`str`, *optional*):
            `"bfd"` cuts a document at `max_length`, `"bfd_split"` splits it every `max_length` tokens, and
            `"wrapped"` joins all documents in order and cuts anywhere. With none, documents must stay whole.
        max_length (`int`, *optional*):
            The length that the strategy packs to. Defaults to that of the longest packed row.
        eos_token_id (`int`, *optional*):
            Where to split rows that carry no boundaries.
        pad_token_id (`int`, *optional*):
            The token that pads a row, for padding that neither the mask nor the labels reveal.

    Raises:
        `TypeError` for a stream, which an audit would consume, and `ValueError` for rows without token ids.
    """
    if strategy is not None and strategy not in STRATEGIES:
        raise ValueError(f"strategy is {strategy!r}, but must be None or one of {', '.join(map(repr, STRATEGIES))}.")
    if max_length is not None and max_length < 1:
        raise ValueError(f"max_length is {max_length}, but must be 1 or more.")
    source_table = _table(source, "source")
    packed_table = _table(packed, "packed")
    result = audit(source_table, packed_table, strategy, max_length, eos_token_id, pad_token_id)
    if "labels" not in packed_table.types and (row := first_row_with_own_labels(source_table)) is not None:
        result.incidents.append(labels_dropped("the source", row, "Make the packer carry that column."))
    return result


def _table(data: Any, role: str) -> Table:
    if not isinstance(data, Dataset | list | tuple):
        raise TypeError(
            f"{role} must be a Dataset or a list of rows, not {type(data).__name__}. "
            "Pick a split of a DatasetDict, or read a part of a stream into a list."
        )
    table = Table(data if len(data) else [])
    if "input_ids" not in table.types:
        raise ValueError(f"{role} has no column input_ids of integer lists. Tokenize it first.")
    return table


def audit(
    source: Table,
    packed: Table,
    strategy: str | None,
    max_length: int | None,
    eos_token_id: int | None = None,
    pad_token_id: int | None = None,
    name: str = "the source",
) -> PackingAudit:
    """`audit_packing` for tables. `name` is what messages call the source."""
    max_length = max_length or int(packed.lengths().max(initial=1))
    lengths = source.lengths()
    tokens_in = int(lengths.sum())
    truncated = 0
    if strategy == "bfd":
        truncated = int(np.maximum(lengths - max_length, 0).sum())
    del lengths  # the comparison needs the memory
    if strategy == "wrapped":
        difference = wrapped_packing.compare(source, packed, pad_token_id)
        provable = True
    else:
        matcher = Matcher(
            source=source, packed=packed, strategy=strategy, max_length=max_length, pad_token_id=pad_token_id
        )
        difference, provable = _match(matcher, eos_token_id)
    incidents = []
    if difference.size and provable:
        incidents.append(_corrupt(difference, source, strategy, name))
    elif difference.size:
        incidents.append(_unproved(difference, eos_token_id))
        if eos_token_id is None:
            difference = replace(difference, lost=0, duplicated=0)
    return PackingAudit(
        ok=not incidents,
        tokens_in=tokens_in,
        tokens_out=difference.tokens_out,
        tokens_truncated=truncated,
        documents_lost=difference.lost,
        documents_duplicated=difference.duplicated,
        incidents=incidents,
    )


def _match(matcher: Matcher, eos_token_id: int | None) -> tuple[Difference, bool]:
    """The difference under the reading that fits best, and whether the rows mark boundaries to hold them to."""
    difference = matcher.compare()
    bounded = matcher.bounded or not len(matcher.packed)
    if difference.size and not bounded and eos_token_id is not None:
        matcher = replace(matcher, eos_token_id=eos_token_id)
        difference = matcher.compare()
    # Nothing predicts a document's first token, and many packers mask its label throughout.
    if difference.size and matcher.strategy is None and matcher.bounded and "labels" in matcher.packed.types:
        lenient = replace(matcher, first_label=False).compare()
        masks_on_purpose = matcher.masks_first_labels and difference.lost > 1
        if lenient.size or masks_on_purpose:
            difference = lenient
    return difference, bounded


def _corrupt(difference: Difference, source: Table, strategy: str | None, name: str) -> Incident:
    subject = "packing"
    if strategy:
        subject = f"packing with {strategy!r}"
    lines = [
        f"{subject} did not conserve {name}. Documents lost or altered: "
        f"{difference.lost:,}; duplicated: {difference.duplicated:,}; in no source row: {difference.foreign:,}."
    ]
    if rows := difference.source_rows:
        start = source.block((), range(rows[0], rows[0] + 1)).ids.values[:_TOKENS_SHOWN].tolist()
        lines.append(f"Source rows that did not arrive intact include {rows}; row {rows[0]} starts with {start}.")
    if difference.packed_rows:
        lines.append(f"Packed rows that hold the wrong content include {difference.packed_rows}.")
    if strategy == "wrapped":
        lines.append(
            "Do not train on these rows. The wrapped packer of trl 1.0.0 to 1.13.0 has such a bug: upgrade trl and "
            "clear the dataset's cache, or use another packing_strategy."
        )
    elif strategy:
        lines.append("Do not train on these rows. Clear the dataset's cache and pack again, or set packing=False.")
    else:
        lines.append("If the packer cuts, splits or pads on purpose, give strategy and max_length, or pad_token_id.")
    return finding(
        "packing_corrupt",
        "\n".join(lines),
        dataset=name,
        strategy=strategy,
        documents_lost=difference.lost,
        documents_duplicated=difference.duplicated,
        documents_foreign=difference.foreign,
        source_rows=difference.source_rows,
        packed_rows=difference.packed_rows,
    )


def _unproved(difference: Difference, eos_token_id: int | None) -> Incident:
    reason = "it cannot prove conservation, since the packed rows carry no boundaries"
    if eos_token_id is None:
        return check_skipped(CHECK, f"{reason}. Give eos_token_id and pad_token_id, or strategy='wrapped'")
    return check_skipped(
        CHECK,
        f"{reason} and splitting at token {eos_token_id} does not give the source back (documents not found: "
        f"{difference.lost}, source rows {difference.source_rows}; left over: "
        f"{difference.duplicated + difference.foreign}, packed rows {difference.packed_rows})",
    )


def first_row_with_own_labels(table: Table, masks: tuple[str, ...] = ()) -> int | None:
    """The first row whose `labels` say more than its tokens and its loss `masks` do."""
    if "labels" not in table.types:
        return None
    for block in table.blocks(("labels", *masks)):
        if (labels := block.per_token("labels")) is None:
            return block.first + int(np.argmax(block.columns["labels"].lengths != block.ids.lengths))
        differs = (labels != block.ids.values) & (block.ids.positions() > 0)
        for name in masks:
            if (mask := block.per_token(name)) is not None:
                differs &= mask != 0
        if differs.any():
            return block.first + int(block.ids.row_of(np.argmax(differs)))
    return None


def labels_dropped(name: str, row: int, remedy: str) -> Incident:
    """The finding that the packer left out a `labels` column that mattered, first in this row."""
    return finding(
        "packing_dropped_input",
        f"TRL's packing discards the labels column of {name}, so the loss covers tokens that it masked or relabelled "
        f"(first in row {row}).\n{remedy}",
        dataset=name,
        column="labels",
        row=row,
    )


def boundaries_erased(name: str, row: int, column: str) -> Incident:
    """The finding that rows were packed again, without the boundaries in `column` that this row had."""
    return finding(
        "packing_dropped_input",
        f"{name} was packed already (row {row} holds several documents), and packing it again erased "
        "those boundaries, so its documents attend to each other.\n"
        "Set packing=False and padding_free=True, with the boundaries in seq_lengths.",
        column=column,
        row=row,
    )
