"""Keeps a skipped step out of the statistics that a forward pass updates, such as BatchNorm's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from ..upstream.torch.tensors import ModelStructure, buffer_of, copy_all, edit_counts, saved_buffers

_LARGEST = 1 << 20  # elements; larger buffers are tables and quantized weights, not statistics


class _Place(NamedTuple):
    """Where a buffer is registered. A forward pass may put another tensor there."""

    module: nn.Module
    name: str


_Buffers = dict[_Place, torch.Tensor]


class RunningBuffers:
    """A copy of the model's running buffers, from the start of the step.

    All small buffers are copied for the first step. After it, those that did not change are left alone, so a model
    without running statistics pays nothing. When a callback adds or removes a module or a tensor, this starts over.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._start_over()

    def _start_over(self) -> None:
        self._structure = ModelStructure(self._model)
        self._places = [
            _Place(module, name)
            for module, name in saved_buffers(self._model)
            if _keeps_statistics(module) or _is_small_float(getattr(module, name))
        ]
        self._copies: _Buffers = {}
        self._saves = 0
        self._at_first_save: dict[_Place, tuple[torch.Tensor, list[int]]] = {}  # each tensor, and its edit count

    def save(self) -> None:
        """Copies the buffers. Call it before a step's first forward pass."""
        if not self._structure.is_current():
            self._start_over()
        if not self._places:
            return
        live = _buffers_at(self._places)
        if self._saves == 0:
            self._at_first_save = {place: (buffer, edit_counts([buffer])) for place, buffer in live.items()}
        elif self._saves == 1:
            live = {place: buffer for place, buffer in live.items() if self._is_running(place, buffer)}
            self._places = list(live)
            self._copies = {}
            self._at_first_save = {}
        self._saves += 1

        if _formats(live) == _formats(self._copies):
            copy_all(sources=list(live.values()), targets=list(self._copies.values()))
        else:
            self._copies = _cloned(live)

    @torch.no_grad()
    def restore(self) -> None:
        """Undoes what the step's forward passes wrote."""
        for place, live in _buffers_at(list(self._copies)).items():
            copy = self._copies[place]
            if _format(live) == _format(copy):
                live.copy_(copy)
            else:
                setattr(place.module, place.name, copy.clone())

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Undoes it for the length of the block."""
        present = _cloned(_buffers_at(list(self._copies)))
        self.restore()
        try:
            yield
        finally:
            self._copies = present
            self.restore()

    def _is_running(self, place: _Place, buffer: torch.Tensor) -> bool:
        """Whether the first step has changed this buffer, or a later one may."""
        if _keeps_statistics(place.module) or place not in self._at_first_save or place not in self._copies:
            return True
        first, edits = self._at_first_save[place]
        if buffer is not first or edit_counts([buffer]) != edits:
            return True
        copy = self._copies[place]
        return _format(buffer) != _format(copy) or not buffer.equal(copy)


def _buffers_at(places: list[_Place]) -> _Buffers:
    found = {place: buffer_of(place.module, place.name) for place in places}
    return {place: buffer for place, buffer in found.items() if buffer is not None}


def _cloned(buffers: _Buffers) -> _Buffers:
    return {place: buffer.detach().clone() for place, buffer in buffers.items()}


def _format(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _formats(buffers: _Buffers) -> list[tuple[_Place, tuple[Any, ...]]]:
    return [(place, _format(buffer)) for place, buffer in buffers.items()]


def _keeps_statistics(module: nn.Module) -> bool:
    """Whether it is a norm layer, or an observer of quantization-aware training, which any step may switch on."""
    return bool(getattr(module, "track_running_stats", False)) or type(module).__module__.startswith("torch.ao.")


def _is_small_float(buffer: torch.Tensor) -> bool:
    is_plain = type(buffer) is torch.Tensor and not buffer.is_meta and not buffer.is_sparse
    return is_plain and (buffer.is_floating_point() or buffer.is_complex()) and buffer.numel() <= _LARGEST
