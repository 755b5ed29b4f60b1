"""A digest of every row of a training set, for which no row is fetched through the script's code."""

import os
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ..checkpoints.state_file import Digest
from ..data.expectations import is_stream
from ..upstream import user_code
from . import digests, variables
from .digests import Unknown

_WRAPPERS = (torch.utils.data.Subset, torch.utils.data.ConcatDataset, torch.utils.data.TensorDataset)
_LONGEST_PATH = 1024


def digest(dataset: Any) -> str:
    """Raises `Unknown` for rows that are not in memory or in files that the dataset names."""
    if is_stream(dataset):
        raise Unknown("the training set is a stream, whose rows cannot be compared without reading it")
    return digests.of_values(dataset, _contents)


def _contents(value: Any) -> Any:
    """What stands for an object that is not plain data."""
    if isinstance(value, Dataset):
        transform = value.format["format_kwargs"].get("transform")
        return [digests.of_table(value), _read_by(transform) if transform else None]
    if type(value) in _WRAPPERS:
        return vars(value)
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, range):
        return list(value)
    if isinstance(value, PreTrainedTokenizerBase):  # the first batch shows what it does
        return len(value)
    if type(value).__module__.partition(".")[0] == "pandas":
        return value.to_numpy()
    if hasattr(value, "__len__") and user_code.overrides(value, "__getitem__"):
        fetchers = [getattr(value, name) for name in ("__getitem__", "__getitems__") if hasattr(value, name)]
        if all(hasattr(each, "__code__") for each in fetchers):
            return [len(value), *map(_read_by, fetchers)]
    raise Unknown(f"the training set reads its rows through a {type(value).__name__}, which cannot be compared")


def _read_by(function: Any) -> list[Any]:
    """The variables from which a function makes its rows, and the contents of the files that they name."""
    values = variables.read_by(function, "rows")
    named = [*values.values(), *variables.literals(function)]
    return [values, [_contents_of_file(each) for each in named if _names_a_file(each)]]


def _names_a_file(value: Any) -> bool:
    """Whether it is a path, or a list that begins with one."""
    if isinstance(value, list | tuple) and value:
        value = value[0]
    if not isinstance(value, str | Path) or not str(value).strip("./") or len(str(value)) > _LONGEST_PATH:
        return False
    return os.path.exists(value)


def _contents_of_file(path: Any) -> str:
    if isinstance(path, list | tuple) or not os.path.isfile(path) or os.path.getsize(path) > digests.MOST_BYTES:
        raise Unknown("the training set reads its rows from files that are too many or too large to compare")
    return Digest.of(Path(path)).xxh3
