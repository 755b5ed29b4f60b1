"""A collated batch as text, for `run --check`."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch

from ..incidents import printable, shorten
from .batches import rows_of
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
    lines = []
    for number, row in enumerate(rows):
        supervised = row.labels >= 0
        kinds = np.where(
            supervised, "supervised", "text" if row.mask is None else np.where(row.mask, "text", "padding")
        )
        parts = []
        for kind, indices in groupby(range(len(kinds)), kinds.__getitem__):
            tokens = row.ids[list(indices)].tolist()
            text = f"({len(tokens)} padding)" if kind == "padding" else printable(decode(tokens, tokenizer))
            parts.append(f"[[{text}]]" if kind == "supervised" else text)
        lines.append(f"row {number} ({supervised.sum()} of {len(kinds)} tokens supervised): {' '.join(parts)}")
    return "\n".join(lines)


def render_targets(batch: Mapping[str, Any], tokenizer: Any, as_text: bool) -> str:
    """The same for a model that is not causal: each row's input, and then its labels between `[[` and `]]`."""
    lines, ids, mask = [], batch.get("input_ids"), batch.get("attention_mask")
    shapes = (f"{name} {list(value.shape[1:])}" for name, value in batch.items() if getattr(value, "ndim", 0) > 1)
    inputs = ", ".join(shapes)
    for number, cell in enumerate(batch["labels"]):
        if ids is not None:
            tokens = ids[number] if mask is None else ids[number][mask[number] != 0]
            inputs = printable(decode(tokens.flatten().tolist(), tokenizer))
        labels = cell[cell != IGNORED].tolist()
        target = printable(decode(labels, tokenizer)) if as_text else shorten(" ".join(f"{each:g}" for each in labels))
        lines.append(f"row {number}: {inputs} -> [[{target}]]")
    return "\n".join(lines)


def decode(tokens: list[int], tokenizer: Any) -> str:
    """The text of any ids, also of those that the tokenizer does not have."""
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    size = len(tokenizer) if hasattr(tokenizer, "decode") else 0
    runs = groupby(tokens, lambda token: 0 <= token < size)
    return " ".join(
        tokenizer.decode(list(run)) if known else " ".join(f"<{id_}>" for id_ in run) for known, run in runs
    )
