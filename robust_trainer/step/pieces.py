"""Cuts a batch between its rows, or a packed row between its documents, and joins the pieces' outputs again."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..upstream.transformers import additive
from ..upstream.trl import batch_formats

Batch = Mapping[str, Any]


def size(batch: Any) -> int:
    """The number of elements in a batch's main input, padding included, by which memory grows."""
    if not isinstance(batch, Mapping):
        return 0
    if "completion_ids" in batch and "prompt_ids" in batch:
        return int(batch["prompt_ids"].numel() + batch["completion_ids"].numel())
    tensors = {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}
    if "input_ids" in tensors:
        return tensors["input_ids"].numel()
    return max((tensor.numel() for tensor in tensors.values()), default=0)


def halves(batch: Batch, at_documents: bool) -> list[Batch]:
    """Two parts of about the same size; none if it cannot be cut. A single row is cut only `at_documents`."""
    if additive.has_media(batch):
        return []
    rows, width = batch_formats.shape(batch)
    if rows > 1:
        if not _is_by_row(batch, rows):
            return []
        middle = math.ceil(rows / 2)
        return [_row_span(batch, 0, middle), _row_span(batch, middle, rows)]
    if not at_documents:
        return []
    starts = additive.document_starts(batch)
    if not starts:
        return []
    middle = min(starts, key=lambda start: abs(2 * start - width))
    return [_token_span(batch, 0, middle), _token_span(batch, middle, width)]


def smaller_than(batch: Batch, limit: float, at_documents: bool) -> list[Batch]:
    """The batch in pieces whose `size` is below `limit`, or as small as it can be."""
    if size(batch) < limit:
        return [batch]
    parts = halves(batch, at_documents)
    if not parts:
        return [batch]
    return [piece for part in parts for piece in smaller_than(part, limit, at_documents)]


def joined(outputs: Sequence[Any], pieces: list[Batch], whole: Batch) -> Any:
    """The outputs of the `pieces` as one. What is not a tensor with rows, such as a cache, is the last piece's."""
    _, width = batch_formats.shape(whole)
    rows = []
    parts_of_row = []
    tokens_in_row = 0
    for output, piece in zip(outputs, pieces, strict=True):
        parts_of_row.append(output)
        tokens_in_row += batch_formats.shape(piece)[1]
        if tokens_in_row >= width:
            rows.append(_concatenated(parts_of_row, dim=1))
            parts_of_row = []
            tokens_in_row = 0
    return _concatenated(rows, dim=0)


def _concatenated(outputs: list[Any], dim: int) -> Any:
    last = outputs[-1]
    if isinstance(last, Mapping):
        return type(last)(**{name: _concatenated([output[name] for output in outputs], dim) for name in last})
    if isinstance(last, tuple | list):
        return type(last)(_concatenated(list(parts), dim) for parts in zip(*outputs, strict=True))
    if isinstance(last, torch.Tensor) and last.dim() > dim:
        return torch.cat(outputs, dim)
    return last


def _is_by_row(batch: Batch, rows: int) -> bool:
    """Whether the first dimension of each tensor is the rows. The lists of document bounds are cut in their own way."""
    values = [batch[name] for name in batch.keys() - additive.bounds_within(batch, 0, 0)]
    return all(len(value) == rows for value in values if isinstance(value, torch.Tensor) and value.dim())


def _row_span(batch: Batch, start: int, end: int) -> Batch:
    rows, width = batch_formats.shape(batch)
    piece = dict(batch)
    for name, value in batch.items():
        is_sequence = isinstance(value, list) or getattr(value, "ndim", 0) > 0
        if is_sequence and len(value) == rows:
            piece[name] = value[start:end]
    return piece | additive.bounds_within(batch, start * width, end * width)


def _token_span(batch: Batch, start: int, end: int) -> Batch:
    _, width = batch_formats.shape(batch)
    piece = dict(batch)
    for name, value in batch.items():
        if isinstance(value, torch.Tensor) and value.shape[:2] == (1, width):
            piece[name] = value[:, start:end]
    return piece | additive.bounds_within(batch, start, end)
