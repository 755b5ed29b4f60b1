"""Reads a saved model back, one tensor at a time, and compares it with the live weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..upstream import peft
from ..upstream.torch.tensors import as_real, identity, leading_values, readable
from ..upstream.transformers import layout, loading
from .tensor_files import DamagedFile, readers

Weights = Mapping[str, torch.Tensor]


@dataclass
class Comparison:
    """What some files give back, by the `identity` of the live weights.

    Attributes:
        names: The model's names for which they have a tensor.
        strays: Stored names for which no load looks.
        files: Those that were read.
        tensors: How many they hold.
    """

    given: set[Any] = field(default_factory=set)
    altered: set[Any] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    strays: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    tensors: int = 0


class UnreadableFile(Exception):
    """A load would fail on a file. The message says which, and how."""


class Comparer:
    """Compares files with `live`. Where that holds shards, `whole` has the weights as an engine has gathered them."""

    def __init__(self, live: Weights, whole: Weights, in_shards: bool) -> None:
        self._live, self._whole, self._in_shards = live, {**live, **whole}, in_shards
        self._result = Comparison()

    def model(self, model: nn.Module, folder: Path) -> Comparison:
        try:
            files = layout.pretrained_files(folder)
        except ValueError as error:
            raise UnreadableFile(error) from None
        for name, read in loading.as_loaded(model, self._open(files), self._whole):
            self._compare(name, read)
        return self._result

    def adapters(self, model: nn.Module, folder: Path) -> Comparison:
        names = {id(each): name for name, each in self._whole.items()}
        loaded = peft.base_names(model, self._whole)
        for adapter, place in peft.folders(model, folder).items():
            stored, expected = self._open(layout.adapter_file(place)), peft.as_saved(model, adapter, self._whole)
            # PEFT saves most weights as they are. Others it saves in another form, or makes anew from a seed.
            derived = {name: each for name, each in expected.items() if id(each) not in names}
            own = [each for name, each in self._live.items() if peft.owns(name, adapter)]
            made = {identity(each) for each in own if derived or not each.requires_grad}
            made -= {identity(self._live[names[id(each)]]) for each in expected.values() if id(each) in names}
            if stored and derived.keys() <= stored.keys():
                intact = all(equal(stored[name](), each) for name, each in derived.items())
                (self._result.given if intact else self._result.altered).update(made)
            for name in [name for name in stored if name not in derived]:
                live = names[id(expected[name])] if name in expected else loaded.get(name)
                self._compare(live, stored[name], stored_as=name)
        return self._result

    def _open(self, files: list[Path]) -> loading.Readers:
        found: dict[str, Any] = {}
        for file in files:
            try:
                found |= dict(readers(file))
            except DamagedFile as error:
                how = f"does not load ({error})" if file.exists() else "is missing"
                raise UnreadableFile(f"{file.name} {how}") from None
        self._result.files += files
        self._result.tensors += len(found)
        return found

    def _compare(self, name: str | None, read: Any, stored_as: str | None = None) -> None:
        if name is None or name not in self._whole:
            self._result.strays.append(stored_as or str(name))
            return
        self._result.names.add(name)
        saved, live, whole = read(), self._live[name], self._whole[name]
        is_same = (whole is live and self._in_shards) or equal(saved, whole)
        is_same = is_same and (not self._in_shards or _begins_with(saved, live))
        (self._result.given if is_same else self._result.altered).add(identity(live))


def _begins_with(saved: torch.Tensor, live: torch.Tensor) -> bool:
    if readable(live) is not None and saved.numel() < getattr(live, "ds_numel", live.numel()):
        return False
    shard = leading_values(live)
    return shard is None or equal(as_real(saved).flatten()[: len(shard)], shard[: as_real(saved).numel()])


def equal(saved: torch.Tensor, live: torch.Tensor) -> bool:
    """Whether the values are the same, but for a cast. Quantized and offloaded weights cannot be compared."""
    if (values := readable(live)) is None:
        return True
    saved, values = as_real(saved), values.detach().cpu()
    if saved.shape != values.shape or not saved.is_floating_point():
        return False
    if saved.dtype == values.dtype:
        return torch.equal(*_as_words(saved, values)) or _close(saved, values)
    if saved.isinf().count_nonzero() > values.isinf().count_nonzero():  # the cast has overflowed
        return False
    return _close(saved.to(values.dtype), values.to(saved.dtype).to(values.dtype)) or (
        saved.element_size() > values.element_size() and _close(saved.to(values.dtype), values)
    )


def _close(left: torch.Tensor, right: torch.Tensor) -> bool:
    return torch.equal(left, right) or bool((left.eq(right) | (left.isnan() & right.isnan())).all())


def _as_words(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Eight bytes at a time compare about twice as fast as two."""
    flat = [each.reshape(-1) for each in tensors]
    fits = all(
        each.nbytes % 8 == each.data_ptr() % 8 == each.storage_offset() * each.itemsize % 8 == 0 for each in flat
    )
    return [each.view(torch.int64) for each in flat] if fits else flat
