"""Digests of tensors, datasets and settings. Each is the same in any process that holds the same values."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash
from datasets import Dataset

from ..upstream import datasets
from ..upstream.torch.tensors import local

MOST_BYTES = 2 << 30  # that are read of a dataset or of a file
_CHUNK_VALUES = 1 << 24
_CHUNK_ROWS = 1000
_SPARSE = 10  # a selection of less than a tenth of its table is read row by row


class Unknown(Exception):
    """Something cannot be compared between two attempts. The text says what, and quotes no data."""


def of_settings(value: Any) -> str:
    """For arguments and configs. An object that is not plain data counts by its name."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=_as_setting).encode())


def of_values(value: Any, other: Callable[[Any], Any]) -> str:
    """For nested rows, arrays and tensors. `other` turns any other object into such values."""

    def convert(each: Any) -> Any:
        if isinstance(each, torch.Tensor):
            return of_tensor(each)
        if isinstance(each, np.ndarray) and each.dtype != object:
            return [str(each.dtype), each.shape, xxhash.xxh3_64_hexdigest(_bytes_of(each))]
        if isinstance(each, np.ndarray | np.generic):
            return each.tolist()
        if isinstance(each, Mapping):
            return dict(each)
        return other(each)

    return xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(value, enc_hook=convert))


def of_tensor(tensor: torch.Tensor) -> str:
    """Of this rank's values, which come to the host a piece at a time."""
    values = local(tensor).data
    digest = xxhash.xxh3_64(f"{values.dtype} {tuple(values.shape)}".encode())
    for chunk in values.reshape(-1).split(_CHUNK_VALUES):
        if chunk.numel():
            digest.update(chunk.cpu().contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()


def of_table(dataset: Dataset) -> str:
    """Of every cell of a `Dataset`, and of the order of its rows. A huge one goes by the times of its files."""
    digest = xxhash.xxh3_64(json.dumps(dataset.column_names).encode())
    order = datasets.row_order(dataset)
    is_selection = order is not None and len(order) * _SPARSE < len(dataset.data)
    size = dataset.data.nbytes
    if is_selection:
        size = size * len(dataset) // len(dataset.data)

    if size > MOST_BYTES and dataset.cache_files:
        stats = [Path(each["filename"]).stat() for each in dataset.cache_files]
        return of_settings([datasets.identity(dataset), [(each.st_size, each.st_mtime_ns) for each in stats]])
    tables = [dataset.data.table]
    if is_selection:
        tables = dataset.with_format("arrow").iter(_CHUNK_ROWS)
    elif order is not None:
        digest.update(_bytes_of(order))
    for table in tables:
        for batch in table.to_batches(_CHUNK_ROWS):
            digest.update(memoryview(batch.serialize()))
    return digest.hexdigest()


def _bytes_of(array: Any) -> memoryview:
    return np.ascontiguousarray(array).view(np.uint8).data


def _as_setting(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    if " at 0x" in repr(value):  # an address, which changes with each launch
        return type(value).__qualname__
    return repr(value)
