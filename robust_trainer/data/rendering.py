"""Renders tokens and collated batches as text, for messages and for `run --check`."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch

from ..runtime.text import printable, shorten
from .batches import BatchRow, rows_of
from .table import IGNORED


def render_batch(batch: Any, tokenizer: Any) -> str:
    """The rows of a collated batch as text, one a line, with the supervised tokens between `[[` and `]]`.

    Masked padding is counted, not shown, unless it is supervised. Without a tokenizer, the ids stand for the text.
    """
    rows = rows_of(batch)
    if rows is None and isinstance(batch, Mapping) and torch.is_tensor(ids := batch.get("input_ids")):
        rows = rows_of({**batch, "labels": torch.full_like(ids, IGNORED)})
    if rows is None:
        return "This batch has no rows of input_ids to show."
    return "\n".join(_render_row(number, row, tokenizer) for number, row in enumerate(rows))


def _render_row(number: int, row: BatchRow, tokenizer: Any) -> str:
    def kind_at(place: int) -> str:
        if row.labels[place] >= 0:
            return "supervised"
        if row.mask is None or row.mask[place]:
            return "text"
        return "padding"

    parts = []
    for kind, places in groupby(range(len(row.ids)), kind_at):
        tokens = row.ids[list(places)].tolist()
        if kind == "padding":
            parts.append(f"({len(tokens)} padding)")
        elif kind == "supervised":
            parts.append(f"[[{printable(decode(tokens, tokenizer))}]]")
        else:
            parts.append(printable(decode(tokens, tokenizer)))
    return f"row {number} ({(row.labels >= 0).sum()} of {len(row.ids)} tokens supervised): {' '.join(parts)}"


def render_targets(batch: Mapping[str, Any], tokenizer: Any, as_text: bool) -> str:
    """The rows of a batch for a model that is not causal: the input, then the labels between `[[` and `]]`."""
    lines = []
    ids = batch.get("input_ids")
    mask = batch.get("attention_mask")
    shapes = (f"{name} {list(value.shape[1:])}" for name, value in batch.items() if getattr(value, "ndim", 0) > 1)
    inputs = ", ".join(shapes)
    for number, cell in enumerate(batch["labels"]):
        if ids is not None:
            tokens = ids[number]
            if mask is not None:
                tokens = tokens[mask[number] != 0]
            inputs = printable(decode(tokens.flatten().tolist(), tokenizer))
        labels = cell[cell != IGNORED].tolist()
        if as_text:
            target = printable(decode(labels, tokenizer))
        else:
            target = shorten(" ".join(f"{label:g}" for label in labels))
        lines.append(f"row {number}: {inputs} -> [[{target}]]")
    return "\n".join(lines)


def decode(tokens: list[int], tokenizer: Any) -> str:
    """The text of any ids, also of those that the tokenizer does not have."""
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    size = 0
    if hasattr(tokenizer, "decode"):
        size = len(tokenizer)
    parts = []
    for is_known, run in groupby(tokens, lambda token: 0 <= token < size):
        if is_known:
            parts.append(tokenizer.decode(list(run)))
        else:
            parts += [f"<{token}>" for token in run]
    return " ".join(parts)
