"""Spares the proof of a saved model most of its time, by hashing the live weights while upstream writes them.

Comparing two copies is bound by the speed of memory, and the writer leaves most of that idle. A hash can only show
that a stored tensor is intact. Whatever it leaves open, or fails on, is compared value by value.
"""

import mmap
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from xxhash import xxh3_128_intdigest

from ..upstream import layout
from ..upstream.tensors import identity
from .tensor_files import MOST_RESIDENT

_THREADS = 2
_TYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}  # as safetensors names them
Fingerprint = tuple[str, tuple[int, ...], int]  # the type, the shape, and the hash of the bytes
_Place = tuple[str, str, tuple[int, ...], int, int]  # the name, the type, the shape, and where the bytes begin and end


class Fingerprints(ThreadPoolExecutor):
    """The hashes of one save. Leaving the `with` block waits for its threads."""

    def __init__(self) -> None:
        super().__init__(_THREADS)
        self._live: dict[Hashable, Fingerprint] = {}
        self._stored: dict[str, Fingerprint] = {}
        self._work: list[Future[None]] = []
        self.has_begun = False

    def take_live(self, weights: Iterable[torch.Tensor]) -> None:
        """Begins to hash these weights. Nothing may edit them before the last `match`."""
        self._work.append(self.submit(self._hash_live, weights))
        self.has_begun = True

    def take_stored(self, folder: Path) -> None:
        """Begins to hash the tensors of the model in this folder, if there will be weights to match them."""
        with suppress(Exception):
            for file in layout.pretrained_files(folder) if self.has_begun else ():
                if file.suffix == ".safetensors":
                    places = iter(_places(file))  # each thread takes the next
                    self._work += [self.submit(self._hash_stored, file, places) for _ in range(_THREADS)]

    def match(self, name: str, weight: Hashable) -> bool:
        """Whether the tensor under this `name` in the files is known to equal the weight with this `identity`."""
        while self._work:
            self._work.pop().exception()
        return name in self._stored and self._stored[name] == self._live.get(weight)

    def _hash_live(self, weights: Iterable[torch.Tensor]) -> None:
        for each in filter(_is_plain, weights):
            # `Tensor.numpy` would forbid any later resizing of the weight's storage.
            data = np.from_dlpack(each.detach().cpu().reshape(-1).view(torch.uint8))
            self._live[identity(each)] = _TYPES[each.dtype], tuple(each.shape), xxh3_128_intdigest(data.data)

    def _hash_stored(self, file: Path, places: Iterator[_Place]) -> None:
        pages, touched = _mapped(file), 0
        for name, dtype, shape, first, end in places:
            self._stored[name] = dtype, shape, xxh3_128_intdigest(pages[first:end])
            if (touched := touched + end - first) > MOST_RESIDENT:
                pages, touched = _mapped(file), 0


def _mapped(file: Path) -> memoryview:
    with file.open("rb") as stream:
        return memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))


def _places(file: Path) -> list[_Place]:
    """From the file's header. Through safetensors' own reader, the hashing takes nearly twice as long."""
    start, header = layout.safetensors_header(file)
    return [
        (name, each["dtype"], tuple(each["shape"]), start + each["data_offsets"][0], start + each["data_offsets"][1])
        for name, each in header.items()
    ]


def _is_plain(weight: torch.Tensor) -> bool:
    is_local = type(weight) in (torch.nn.Parameter, torch.Tensor) and (weight.is_cpu or weight.is_cuda)
    return is_local and weight.dtype in _TYPES and weight.layout is torch.strided
