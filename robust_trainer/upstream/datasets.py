"""Reads how a `Dataset` is stored. Its public readers build Python objects for every row of a shuffled set."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def row_order(dataset: Any) -> NDArray[np.int64] | None:
    """Where each row is in `dataset.data`, after `select`, `filter` or `shuffle`; `None` if nothing moved."""
    indices = dataset._indices
    if indices is None:
        return None
    return np.asarray(indices.column(0).to_numpy(), dtype=np.int64)


def stored_places(dataset: Any) -> NDArray[np.int64]:
    """Where each row is in `dataset.data`, also if nothing moved."""
    order = row_order(dataset)
    if order is None:
        return np.arange(len(dataset))
    return order


def identity(dataset: Any, *settings: object) -> object:
    """The name that the datasets cache has for this content, with `settings`; `None` for data that has no such name."""
    if not hasattr(dataset, "_fingerprint"):
        return None
    return (dataset._fingerprint, *settings)


def same_column(left: Any, right: Any, name: str) -> bool:
    """Whether two datasets are known to have the same cells under this name, row by row."""
    if not all(hasattr(dataset, "data") and name in dataset.column_names for dataset in (left, right)):
        return False
    if not np.array_equal(stored_places(left), stored_places(right)):
        return False
    return bool(left.data.column(name).equals(right.data.column(name)))
