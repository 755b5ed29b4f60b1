"""Reads the rows of a collated batch onto the host. These are what the model really sees."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from .table import Array


@dataclass(frozen=True)
class BatchRow:
    """One row of a batch, on the host. `mask` and `positions` are `None` where the batch has no plain ones."""

    ids: Array
    labels: Array
    mask: Array | None
    positions: Array | None

    def documents(self) -> Iterator[tuple[Array, Array]]:
        """The ids and labels of each document, without masked padding."""
        breaks = np.zeros(len(self.ids), bool)
        if self.positions is not None:
            breaks[1:] |= np.diff(self.positions) < 0
        if self.mask is not None:
            breaks[1:] |= np.diff(self.mask) != 0
        for start, end in pairwise([0, *np.flatnonzero(breaks), len(self.ids)]):
            if end > start and (self.mask is None or self.mask[start]):
                stop = end + 1 if self._is_hidden_but_learnt(end) else end
                yield self.ids[start:stop], self.labels[start:stop]

    def _is_hidden_but_learnt(self, place: int) -> bool:
        """A mask made from the ids hides an EOS that is also the pad token. With a label, it is still learnt."""
        if self.mask is None or place >= len(self.ids):
            return False
        return bool(not self.mask[place] and self.labels[place] >= 0)


def rows_of(batch: Any) -> list[BatchRow] | None:
    """The rows of `batch`; `None` unless it has integer `input_ids` and `labels` of one two-dimensional shape."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.is_floating_point():
        return None

    def column(name: str) -> list[Any]:
        value = batch.get(name)
        absent = [None] * len(ids)
        if not isinstance(value, torch.Tensor) or value.shape != ids.shape:
            return absent
        if value.is_floating_point() and name != "attention_mask":
            return absent
        values = value.detach().cpu().long().numpy()
        if name == "attention_mask" and values.min(initial=0) < 0:  # an additive mask
            return absent
        return list(values)

    columns = [column(name) for name in ("input_ids", "labels", "attention_mask", "position_ids")]
    rows = [
        BatchRow(ids=tokens, labels=labels, mask=mask, positions=positions)
        for tokens, labels, mask, positions in zip(*columns, strict=True)
    ]
    if rows and rows[0].labels is not None:
        return rows
    return None


def targets_of(batch: Any) -> Array | None:
    """The `labels` of `batch`, if they are a row of integers for each of its rows."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not isinstance(labels, torch.Tensor) or labels.ndim != 2 or labels.is_floating_point():
        return None
    return labels.cpu().long().numpy()
