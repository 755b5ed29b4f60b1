"""Reads the tensors of a file one at a time."""

import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

MOST_RESIDENT = 32 << 20  # bytes that are read through one mapping of a file, so that little of it stays resident


def readers(file: Path) -> Iterator[tuple[str, Callable[[], torch.Tensor]]]:
    """For each tensor of a safetensors or torch file, a function that reads it, mapped where the format allows."""
    if file.suffix != ".safetensors":
        loaded = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        yield from ((name, each.detach) for name, each in flattened(loaded))
        return
    opened, mapped = safe_open(file, framework="pt"), 0

    def read(name: str) -> torch.Tensor:
        nonlocal opened, mapped
        if mapped > MOST_RESIDENT:
            opened, mapped = safe_open(file, framework="pt"), 0
        tensor: torch.Tensor = opened.get_tensor(name)
        mapped += tensor.nbytes
        return tensor

    yield from ((name, partial(read, name)) for name in opened.keys())  # noqa: SIM118


def tensors_in(file: Path) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, read()) for name, read in readers(file))


def flattened(value: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested mappings, under dotted names."""
    if isinstance(value, torch.Tensor):
        yield prefix, value
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from flattened(each, f"{prefix}.{key}".lstrip("."))
