"""Reads a saved model back, one tensor at a time, and compares it with the live weights."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from ..upstream import peft
from ..upstream.torch import sizes
from ..upstream.torch.tensors import as_real, identity, leading_values, readable
from ..upstream.transformers import layout, loading
from .tensor_files import DamagedFile, readers

Weights = Mapping[str, torch.Tensor]
_WORD = 8  # bytes


@dataclass
class Comparison:
    """What the files of a saved model give back.

    Attributes:
        intact: The `identity` of each live weight that they have with the same values.
        altered: That of each which they have with other values.
        names: The model's names for which they have a tensor.
        strays: Stored names for which no load looks.
        files: Those that were read.
        tensors: How many they hold.
    """

    intact: set[Hashable] = field(default_factory=set)
    altered: set[Hashable] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    strays: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    tensors: int = 0


class UnreadableFile(Exception):
    """A load would fail on a file. The message says which, and how."""


class Comparer:
    """Compares one save with `live`. Where that holds shards, `whole` has the weights that an engine has gathered."""

    def __init__(self, live: Weights, whole: Weights, is_sharded: bool) -> None:
        self._live = live
        self._whole = {**live, **whole}
        self._is_sharded = is_sharded
        self._result = Comparison()

    def compare_model(self, model: nn.Module, folder: Path) -> Comparison:
        """Reads the folder as `from_pretrained` would."""
        try:
            files = layout.pretrained_files(folder)
        except ValueError as error:
            raise UnreadableFile(error) from None
        for name, read in loading.as_loaded(model, self._open(files), self._whole):
            self._compare(name, read, stored_as=name)
        return self._result

    def compare_adapters(self, model: nn.Module, folder: Path) -> Comparison:
        """Reads each adapter that a save writes, as PEFT's loader would."""
        for adapter, adapter_folder in peft.folders(model, folder).items():
            self._compare_adapter(model, adapter, self._open(layout.adapter_file(adapter_folder)))
        return self._result

    def _compare_adapter(self, model: nn.Module, adapter: str, stored: loading.Readers) -> None:
        """PEFT saves most weights as they are. Others it saves in another form, or makes anew from a seed."""
        names_by_id = {id(weight): name for name, weight in self._whole.items()}
        expected = peft.as_saved(model, adapter, self._whole)
        live_names = {key: names_by_id[id(tensor)] for key, tensor in expected.items() if id(tensor) in names_by_id}
        derived = {key: tensor for key, tensor in expected.items() if key not in live_names}

        own = [weight for name, weight in self._live.items() if peft.owns(name, adapter)]
        rebuilt = {identity(weight) for weight in own if derived or not weight.requires_grad}
        rebuilt -= {identity(self._live[name]) for name in live_names.values()}
        if stored and derived.keys() <= stored.keys():
            self._note(rebuilt, is_intact=all(equal(stored[key](), tensor) for key, tensor in derived.items()))

        live_names = peft.base_names(model, self._whole) | live_names
        for key, read in stored.items():
            if key not in derived:
                self._compare(live_names.get(key), read, stored_as=key)

    def _open(self, files: list[Path]) -> loading.Readers:
        stored: dict[str, Callable[[], torch.Tensor]] = {}
        for file in files:
            try:
                stored.update(readers(file))
            except DamagedFile as error:
                how = f"does not load ({error})" if file.exists() else "is missing"
                raise UnreadableFile(f"{file.name} {how}") from None
        self._result.files += files
        self._result.tensors += len(stored)
        return stored

    def _compare(self, name: str | None, read: Callable[[], torch.Tensor], stored_as: str) -> None:
        if name is None or name not in self._whole:
            self._result.strays.append(stored_as)
            return
        self._result.names.add(name)
        saved = read()
        live = self._live[name]
        whole = self._whole[name]
        if self._is_sharded:
            was_gathered = whole is not live
            is_intact = (not was_gathered or equal(saved, whole)) and _begins_with(saved, live)
        else:
            is_intact = equal(saved, whole)
        self._note({identity(live)}, is_intact)

    def _note(self, identities: set[Hashable], is_intact: bool) -> None:
        if is_intact:
            self._result.intact |= identities
        else:
            self._result.altered |= identities


def _begins_with(saved: torch.Tensor, live: torch.Tensor) -> bool:
    """Whether `saved` is as large as the whole weight, and begins with this rank's shard where it should."""
    if readable(live) is not None and saved.numel() < sizes.element_count(live):
        return False
    shard = leading_values(live)
    if shard is None:
        return True
    values = as_real(saved).flatten()
    return equal(values[: len(shard)], shard[: len(values)])


def equal(saved: torch.Tensor, live: torch.Tensor) -> bool:
    """Whether the values are the same, but for a cast. Quantized and offloaded weights cannot be compared, and pass."""
    values = readable(live)
    if values is None:
        return True
    values = values.detach().cpu()
    saved = as_real(saved)
    if saved.shape != values.shape or not saved.is_floating_point():
        return False
    if saved.dtype == values.dtype:
        return torch.equal(*_as_words(saved, values)) or _same_values(saved, values)
    if saved.isinf().count_nonzero() > values.isinf().count_nonzero():  # the cast has overflowed
        return False
    loaded = saved.to(values.dtype)
    if _same_values(loaded, values.to(saved.dtype).to(values.dtype)):
        return True
    return saved.element_size() > values.element_size() and _same_values(loaded, values)


def _same_values(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Like `torch.equal`, but a NaN equals a NaN."""
    return torch.equal(left, right) or bool((left.eq(right) | (left.isnan() & right.isnan())).all())


def _as_words(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Eight bytes at a time compare about twice as fast as two."""
    flat = [tensor.reshape(-1) for tensor in tensors]
    if all(map(_is_word_aligned, flat)):
        return [tensor.view(torch.int64) for tensor in flat]
    return flat


def _is_word_aligned(tensor: torch.Tensor) -> bool:
    offset = tensor.storage_offset() * tensor.itemsize
    return all(number % _WORD == 0 for number in (tensor.nbytes, tensor.data_ptr(), offset))
