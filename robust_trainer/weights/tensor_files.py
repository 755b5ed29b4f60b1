"""Reads and writes the tensors of a file one at a time, and tells a damaged file from a read that failed.

A read raises `DamagedFile` for the first and `OSError` for the second. A safetensors file is never mapped:
some mounts refuse that, and on others a passing error in a mapped file kills the process.
"""

import errno
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import safe_open

from ..runtime.files import with_retry
from ..upstream.transformers import layout

T = TypeVar("T")
_FLOAT_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.complex64: "C64",
}


class DamagedFile(Exception):
    """A file was read, and a load would fail on it."""


def readers(file: Path) -> Iterator[tuple[str, Callable[[], torch.Tensor]]]:
    """For each tensor of a safetensors or torch file, a function that reads it."""
    if file.suffix != ".safetensors":
        for name, tensor in flattened(reading(file, partial(_load_torch, file))):
            yield name, tensor.detach
        return
    opened = reading(file, partial(safe_open, file, framework="pt", backend="pread"))
    for name in opened.keys():  # noqa: SIM118
        yield name, partial(reading, file, partial(opened.get_tensor, name))


def tensors_in(file: Path) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, read()) for name, read in readers(file))


def write_tensors(tensors: Mapping[str, torch.Tensor], file: Path) -> None:
    """Writes floats as a safetensors file. The library's own writer needs all of them in the host's memory at once."""
    widest_first = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # so that each one lies aligned
    header = {}
    start = 0
    for name in widest_first:
        tensor = tensors[name]
        offsets = [start, start + tensor.nbytes]
        header[name] = {"dtype": _FLOAT_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        start += tensor.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with file.open("wb") as stream:
        stream.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in widest_first:
            stream.write(tensors[name].detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)


def flattened(value: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested mappings, under dotted names."""
    if isinstance(value, torch.Tensor):
        yield prefix, value
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from flattened(each, f"{prefix}.{key}".lstrip("."))


def reading(file: Path, load: Callable[[], T]) -> T:
    """Calls a library's loader for `file`, and sorts what it raises into `DamagedFile` and `OSError`."""

    def attempt() -> T:
        try:
            return load()
        except Exception as error:
            if not file.exists():
                raise DamagedFile("it is missing") from None
            has_failed = isinstance(error, OSError) and error.errno != errno.EINVAL  # torch seeks outside a cut file
            if has_failed or isinstance(error, MemoryError):
                raise OSError(f"{file.name}: {error}") from None
            raise _Suspect(str(error).strip() or repr(error)) from None

    try:
        return with_retry(attempt)
    except _Suspect as error:
        _read_through(file)
        raise DamagedFile(error) from None


class _Suspect(OSError):
    """A loader's own error. Loaders also wrap a failed read in one, so it is tried again, and then without them."""


def _read_through(file: Path) -> None:
    with file.open("rb") as stream:
        while stream.read(1 << 24):
            pass


def _load_torch(file: Path) -> Any:
    """Maps the file, because an optimizer's state may not fit in memory a second time."""
    load = partial(torch.load, file, weights_only=True)
    if not layout.is_zip(file):
        return load(map_location="cpu")
    try:
        return load(map_location="cpu", mmap=True)
    except RuntimeError as error:
        load(map_location="meta")  # this raises too if the file is at fault, and not the mapping
        raise OSError(str(error)) from None
